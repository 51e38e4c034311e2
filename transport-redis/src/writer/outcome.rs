//! Acting on what became of each entry of a round.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use postroad_core::{Error, ErrorKind, Result};
use redis::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    barrier::Scope,
    pipeline::{PackedEntry, RoundPipeline},
    round::{RETRY_PAUSE, Writer},
    write::{Content, Destination, Write},
};
use crate::{
    connection::{Fault, parse},
    wire::EntryId,
};

/// How long a subject that answered before may be missing, since Redis may just have lost its data.
const MISSING_SUBJECT_GRACE: Duration = Duration::from_secs(2);

impl Writer {
    /// Ends the pipeline's writes, or leaves them for the next round. Returns whether memory is full.
    pub fn conclude(
        &mut self,
        pipeline: &RoundPipeline,
        outcome: Result<Result<Vec<Value>, Fault>>,
    ) -> bool {
        let mut replies = match outcome {
            Ok(replies) => replies,
            Err(error) => {
                let all = pipeline.entries.iter().flat_map(|entry| &entry.writes);
                all.for_each(|&at| self.round[at].end(&self.shared, Err(error.clone().into())));
                return false;
            }
        };
        // All get one error, so that the breaker counts one failed write.
        let mut shared_error = None;
        let (mut confirmed, mut refused) = (Vec::new(), Vec::new());
        let mut is_memory_full = false;
        let mut overtaking = HashSet::default();
        // The newest comes first, so that a refused entry knows whether a later one was stored.
        for entry in pipeline.entries.iter().rev() {
            let reply = match &mut replies {
                Ok(replies) => {
                    parse(replies.get_mut(entry.command).map(std::mem::take).unwrap_or_default())
                }
                Err(fault) => Err(fault.clone()),
            };
            let destination = self.round[entry.writes[0]].destination.clone();
            let is_request = matches!(destination, Destination::Requests(..));
            let fault = match reply {
                Ok(Value::BulkString(id)) => {
                    overtaking.insert(entry.stream);
                    confirmed.push((entry, destination, EntryId::parse(&id).unwrap_or_default()));
                    continue;
                }
                // This is the answer to PUBLISH.
                Ok(Value::Int(_)) => {
                    confirmed.push((entry, destination, EntryId::default()));
                    continue;
                }
                Ok(_) if is_request => {
                    self.no_responder(entry, &destination);
                    continue;
                }
                Ok(_) => {
                    // `service remove` deletes a service's own topics on purpose.
                    if let Destination::Events(topic) = &destination
                        && self.topics.remove(topic).is_some()
                        && topic.owner().is_none()
                    {
                        self.upkeep
                            .losses
                            .report(format_args!("{} is gone", pipeline.streams[entry.stream]));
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
                matches!(destination, Destination::Events(_)) && overtaking.contains(&entry.stream);
            if is_overtaken || !(fault.is_transient() || may_find_room) {
                shared_error.get_or_insert_with(|| self.failed(&fault, &fault));
                refused.extend(&entry.writes);
            }
            self.last_fault = Some(fault);
        }
        // The oldest is confirmed first, since trimming counts the events up to each id.
        for (entry, destination, id) in confirmed.into_iter().rev() {
            self.confirm(entry, destination, &pipeline.streams[entry.stream], id);
        }
        if let Some(error) = shared_error
            && !refused.is_empty()
        {
            self.fail(&refused, Scope::Topic, error);
        }
        is_memory_full
    }

    fn confirm(
        &mut self,
        entry: &PackedEntry,
        destination: Destination,
        stream: &str,
        id: EntryId,
    ) {
        for &position in &entry.writes {
            self.round[position].end(&self.shared, Ok(id));
        }
        match destination {
            Destination::Events(topic) => {
                let (events, bytes) = (entry.writes.len() as u64, entry.bytes as u64);
                self.upkeep.trimmer.count_written(&topic, id, events, bytes);
                self.upkeep.losses.saw(&topic, stream, id);
            }
            Destination::Requests(..) => {
                self.served.insert(destination);
            }
            Destination::Replies(_) | Destination::Channel(_) => {}
        }
    }

    /// Takes the entry's requests out of the round, to be dealt with later by a task of their own.
    fn detach_requests(&mut self, entry: &PackedEntry) -> Vec<Write> {
        let mut requests = Vec::new();
        for &position in &entry.writes {
            let write = &mut self.round[position];
            if let Content::Request(request) = &write.content
                && !write.has_ended
            {
                requests.push(Write {
                    destination: write.destination.clone(),
                    content: Content::Request(request.clone()),
                    encoding: write.encoding.clone(),
                    expires: write.expires,
                    has_ended: false,
                });
            }
            write.has_ended = true;
        }
        requests
    }

    fn no_responder(&mut self, entry: &PackedEntry, destination: &Destination) {
        let Destination::Requests(subject, target) = destination else { return };
        let service =
            target.as_ref().map_or("no service".into(), |name| format!("no replica of {name}"));
        let error = Error::new(ErrorKind::NotFound, format_args!("{service} serves {subject}"));
        let (shared, was_served) = (Arc::clone(&self.shared), self.served.contains(destination));
        let limit = shared.identity.settings.publish_timeout;
        let mut requests = self.detach_requests(entry);
        for request in &mut requests {
            let waited =
                limit.saturating_sub(request.expires.saturating_duration_since(Instant::now()));
            if !was_served || waited + RETRY_PAUSE * 2 >= MISSING_SUBJECT_GRACE.min(limit) {
                request.end(&shared, Err(error.clone().into()));
            }
        }
        let queue = Arc::clone(&self.queue);
        self.shared.spawn("retrying a Redis call", async move {
            sleep(RETRY_PAUSE).await;
            for request in requests.into_iter().filter(|request| !request.is_abandoned(&shared)) {
                // Closing fails the waiting calls itself.
                let _ = queue.push(request);
            }
        });
    }

    /// If the requests did arrive their replies will too, so the callers wait out the publish timeout.
    fn await_replies(&mut self, entry: &PackedEntry, error: Error) {
        let (shared, requests) = (Arc::clone(&self.shared), self.detach_requests(entry));
        self.shared.spawn("timing out a Redis call", async move {
            for mut request in requests {
                sleep_until(request.expires).await;
                request.end(&shared, Err(error.clone().into()));
            }
        });
    }
}
