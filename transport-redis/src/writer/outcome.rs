//! Acting on what became of each entry of a round.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use postroad_core::{Error, ErrorKind, Result};
use redis::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Content, Place, Write,
    barrier::Reach,
    parcel::{Packed, Parcel},
    round::{RETRY_PAUSE, Writer},
};
use crate::{
    connection::{Fault, parse},
    dialect::System,
    wire::EntryId,
};

/// How long a subject that answered before may be missing, since Redis may just have lost its data.
const MISSING_SUBJECT_GRACE: Duration = Duration::from_secs(2);

impl Writer {
    /// Ends the parcel's writes, or leaves them for the next round. Returns whether memory is full.
    pub fn conclude(
        &mut self,
        parcel: &Parcel,
        outcome: Result<Result<Vec<Value>, Fault>>,
    ) -> bool {
        let mut replies = match outcome {
            Ok(replies) => replies,
            Err(error) => {
                let all = parcel.entries.iter().flat_map(|entry| &entry.writes);
                all.for_each(|&at| self.round[at].end(&self.hub, Err(error.clone().into())));
                return false;
            }
        };
        // One error for all, so that the breaker counts one failed write.
        let mut shared_error = None;
        let (mut confirmed, mut refused) = (Vec::new(), Vec::new());
        let mut is_memory_full = false;
        let mut overtaking = HashSet::default();
        for entry in parcel.entries.iter().rev() {
            let reply = match &mut replies {
                Ok(replies) => {
                    parse(replies.get_mut(entry.command).map(std::mem::take).unwrap_or_default())
                }
                Err(fault) => Err(fault.clone()),
            };
            let place = self.round[entry.writes[0]].place.clone();
            let is_request = matches!(place, Place::Requests(..));
            let fault = match reply {
                Ok(Value::BulkString(id)) => {
                    overtaking.insert(entry.stream);
                    confirmed.push((entry, place, EntryId::parse(&id).unwrap_or_default()));
                    continue;
                }
                // A reply that was published.
                Ok(Value::Int(_)) => {
                    confirmed.push((entry, place, EntryId::default()));
                    continue;
                }
                Ok(_) if is_request => {
                    self.no_responder(entry, &place);
                    continue;
                }
                Ok(_) => {
                    // `service remove` deletes a service's own families on purpose.
                    if let Place::Events(family) = &place
                        && self.families.remove(family).is_some()
                        && family.owner().is_none()
                    {
                        self.hub
                            .report_loss(format_args!("{} is gone", parcel.streams[entry.stream]));
                    }
                    Fault::NotSent("its stream was deleted".into())
                }
                Err(fault @ Fault::Ambiguous(_)) if is_request => {
                    let why = format_args!(
                        "{fault}; the request may have arrived, and is not sent again"
                    );
                    self.await_replies(
                        entry,
                        shared_error.get_or_insert_with(|| self.failed(&fault, why)).clone(),
                    );
                    continue;
                }
                Err(fault) => fault,
            };
            let may_find_room = fault.is_out_of_memory() && !self.has_made_room;
            is_memory_full |= may_find_room;
            // An event that was sent again behind a later one would be confirmed out of order.
            let is_overtaken =
                matches!(place, Place::Events(_)) && overtaking.contains(&entry.stream);
            if is_overtaken || !(fault.is_passing() || may_find_room) {
                shared_error.get_or_insert_with(|| self.failed(&fault, &fault));
                refused.extend(&entry.writes);
            }
            self.last_fault = Some(fault);
        }
        // Oldest first, since trimming counts the events up to each id.
        for (entry, place, id) in confirmed.into_iter().rev() {
            self.confirm(entry, place, &parcel.streams[entry.stream], id);
        }
        if let Some(error) = shared_error
            && !refused.is_empty()
        {
            self.fail(&refused, Reach::Family, error);
        }
        is_memory_full
    }

    fn confirm(&mut self, entry: &Packed, place: Place, stream: &str, id: EntryId) {
        for &position in &entry.writes {
            self.round[position].end(&self.hub, Ok(id));
        }
        match place {
            Place::Events(family) => {
                let (events, bytes) = (entry.writes.len() as u64, entry.bytes as u64);
                self.hub.trimmer.wrote(&family, id, events, bytes, &self.hub.config.history);
                self.hub.losses.saw(&self.hub, &family, stream, id);
            }
            Place::Requests(..) => {
                // Asena's responders leave trimming to their callers.
                if self.hub.system() == Some(System::Asena) {
                    self.hub.trimmer.answered(&stream.into());
                }
                self.served.insert(place);
            }
            Place::Replies(_) => {}
        }
    }

    /// Takes the entry's requests out of the round, to be dealt with later by a task of their own.
    fn detach_requests(&mut self, entry: &Packed) -> Vec<Write> {
        let mut requests = Vec::new();
        for &position in &entry.writes {
            let Write { place, content, expires, alone, has_ended } = &mut self.round[position];
            if let (Content::Request(request), false) =
                (&*content, std::mem::replace(has_ended, true))
            {
                let content = Content::Request(request.clone());
                requests.push(Write {
                    place: place.clone(),
                    content,
                    expires: *expires,
                    alone: alone.take(),
                    has_ended: false,
                });
            }
        }
        requests
    }

    fn no_responder(&mut self, entry: &Packed, place: &Place) {
        let Place::Requests(subject, target) = place else { return };
        let service =
            target.as_ref().map_or("no service".into(), |name| format!("no replica of {name}"));
        let error = Error::new(ErrorKind::NotFound, format_args!("{service} serves {subject}"));
        let (hub, was_served) = (Arc::clone(&self.hub), self.served.contains(place));
        let limit = hub.identity.settings.publish_timeout;
        let mut requests = self.detach_requests(entry);
        for request in &mut requests {
            let waited =
                limit.saturating_sub(request.expires.saturating_duration_since(Instant::now()));
            if !was_served || waited + RETRY_PAUSE * 2 >= MISSING_SUBJECT_GRACE.min(limit) {
                request.end(&hub, Err(error.clone().into()));
            }
        }
        self.hub.spawn("retrying a Redis call", async move {
            sleep(RETRY_PAUSE).await;
            for request in requests.into_iter().filter(|request| !request.is_abandoned(&hub)) {
                // Closing fails the waiting calls itself.
                let _ = hub.writers.push(&hub, request);
            }
        });
    }

    /// If the requests did arrive their replies will too, so the callers wait out the publish timeout.
    fn await_replies(&mut self, entry: &Packed, error: Error) {
        let (hub, requests) = (Arc::clone(&self.hub), self.detach_requests(entry));
        self.hub.spawn("timing out a Redis call", async move {
            for mut request in requests {
                sleep_until(request.expires).await;
                request.end(&hub, Err(error.clone().into()));
            }
        });
    }
}
