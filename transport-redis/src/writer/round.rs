//! One write to Redis: packing messages into entries, and acting on what became of each.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures::future::join_all;
use postroad_core::{Error, ErrorKind, Result};
use redis::{Cmd, Pipeline, Value};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Content, Place, Queue, Write, Writers};
use crate::{
    connection::{Fault, PATIENCE, Purpose, Slot, command, parse},
    dialect::System,
    hub::Hub,
    names::{Family, shard_of},
    registry,
    replies::REPLY_EXPIRY_MILLIS,
    script,
    wire::{self, Batch, EntryId},
};

const MOST_ENTRY_BYTES: usize = 64 * 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long a subject that answered before may be missing, since Redis may just have lost its data.
const MISSING_SUBJECT_GRACE: Duration = Duration::from_secs(2);

struct Writer {
    hub: Arc<Hub>,
    queue: fn(&Writers) -> &Queue,
    /// The writes under way, oldest first.
    round: Vec<Write>,
    /// The families that exist, with their shard counts, which are 0 until a key needs them.
    families: HashMap<Family, u16>,
    /// The request streams that have taken a write.
    served: HashSet<Place>,
    batch: Batch,
    last_fault: Option<String>,
    has_made_room: bool,
}

/// An entry of this round.
struct Packed {
    /// Tells the streams of a round apart.
    stream: usize,
    /// Positions in the round.
    writes: Vec<usize>,
    bytes: usize,
    /// The position of its `XADD` in the pipeline.
    command: usize,
}

/// What goes to one slot.
#[derive(Default)]
struct Parcel {
    pipeline: Pipeline,
    entries: Vec<Packed>,
}

pub(super) async fn keep_writing(hub: Arc<Hub>, queue: fn(&Writers) -> &Queue) {
    let (round, families, served, batch) = Default::default();
    let mut writer = Writer {
        hub: Arc::clone(&hub),
        queue,
        round,
        families,
        served,
        batch,
        last_fault: None,
        has_made_room: false,
    };
    let queue = queue(&hub.writers);
    loop {
        queue.fill(&mut writer.round);
        if writer.round.is_empty() {
            queue.arrival.notified().await;
            continue;
        }
        writer.write_round().await;
        if writer.round.len() > 1 && writer.is_for_events() {
            // Their senders are awake. Were the first to write alone, the rest would wait a round trip.
            tokio::task::yield_now().await;
        }
        writer.round.retain(|write| !write.has_ended);
        if writer.round.is_empty() {
            (writer.last_fault, writer.has_made_room) = (None, false);
        } else {
            writer.meanwhile_expire(sleep(RETRY_PAUSE)).await;
            writer.round.retain(|write| !write.has_ended && !write.is_abandoned(&hub));
        }
    }
}

impl Writer {
    async fn write_round(&mut self) {
        let hub = Arc::clone(&self.hub);
        self.create_missing_families(&hub).await;
        let parcels = self.pack();
        let sends =
            parcels.iter().map(|(&slot, parcel)| send(&hub, slot, parcel, self.replicas_needed()));
        let sends = join_all(sends);
        let outcomes = self.meanwhile_expire(sends).await;
        let mut is_memory_full = false;
        for (parcel, outcome) in parcels.values().zip(outcomes) {
            is_memory_full |= self.conclude(parcel, outcome);
        }
        if is_memory_full {
            self.has_made_room = true;
            self.meanwhile_expire(Box::pin(hub.trimmer.trim_everything(&hub))).await;
        }
    }

    fn is_for_events(&self) -> bool {
        matches!(self.round.first(), Some(Write { place: Place::Events(_), .. }))
    }

    fn replicas_needed(&self) -> u16 {
        if self.is_for_events() { self.hub.config.wait_for_replicas } else { 0 }
    }

    /// Awaits `work`, and fails each write whose publish timeout ends in that time.
    async fn meanwhile_expire<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let queue = (self.queue)(&self.hub.writers);
        loop {
            let oldest = self.round.iter().find(|write| !write.has_ended);
            let next = oldest.map_or_else(|| Instant::now() + RETRY_PAUSE, |write| write.expires);
            tokio::select! {
                biased;
                result = &mut work => return result,
                () = sleep_until(next) => {}
            }
            let (now, limit) = (Instant::now(), self.hub.identity.settings.publish_timeout);
            let cause = self.last_fault.as_deref().unwrap_or("it does not answer");
            let error =
                failed(format_args!("Redis did not confirm the write within {limit:?}: {cause}"));
            for write in self.round.iter_mut().chain(&mut queue.take_expired(now)) {
                if write.expires <= now {
                    write.end(&self.hub, Err(error.clone()));
                }
            }
        }
    }

    /// Entries are added with `NOMKSTREAM`, so that no stream exists without the registry knowing.
    async fn create_missing_families(&mut self, hub: &Hub) {
        let mut missing = HashMap::<Family, bool>::default();
        for write in &self.round {
            if let Place::Events(family) = &write.place
                && self.shard_of(family, write).is_none()
            {
                *missing.entry(family.clone()).or_default() |= write.key().is_some();
            }
        }
        if missing.is_empty() {
            return;
        }
        let creations =
            join_all(missing.iter().map(|(family, &is_keyed)| create(hub, family, is_keyed)));
        let created = self.meanwhile_expire(creations).await;
        for (family, shards) in missing.into_keys().zip(created) {
            match shards {
                Ok(shards) => drop(self.families.insert(family, shards)),
                Err(error) => {
                    // Its unkeyed events must not overtake the keyed ones that wait.
                    self.families.remove(&family);
                    self.last_fault = Some(error.message().into());
                }
            }
        }
    }

    /// The write's shard and the count, or `None` if its stream is not known to exist.
    fn shard_of(&self, family: &Family, write: &Write) -> Option<Option<(u16, u16)>> {
        match (*self.families.get(family)?, write.key()) {
            (_, None) => Some(None),
            (0, Some(_)) => None,
            (shards, Some(key)) => Some(Some((shard_of(key, shards), shards))),
        }
    }

    fn pack(&mut self) -> HashMap<Slot, Parcel> {
        let mut by_stream = HashMap::<_, Vec<usize>>::default();
        for (position, write) in self.round.iter().enumerate().filter(|(_, write)| !write.has_ended)
        {
            let shard = match &write.place {
                Place::Events(family) => self.shard_of(family, write),
                _ => Some(None),
            };
            if let Some(shard) = shard {
                by_stream.entry((&write.place, shard)).or_default().push(position);
            }
        }
        let mut parcels = HashMap::<Slot, Parcel>::default();
        for (stream, ((place, shard), positions)) in by_stream.into_iter().enumerate() {
            let key = key_of(&self.hub, place, shard);
            let parcel = parcels.entry(self.hub.servers.slot(&key)).or_default();
            let mut positions = positions.into_iter().peekable();
            while let Some(&first) = positions.peek() {
                if let Some(alone) = &self.round[first].alone {
                    let (bytes, command) = (self.round[first].size(), parcel.pipeline.len());
                    let writes = Vec::from_iter(positions.next());
                    parcel.entries.push(Packed { stream, writes, bytes, command });
                    parcel.pipeline.add_command(Cmd::clone(alone));
                    continue;
                }
                self.batch.clear();
                let mut writes = Vec::with_capacity(positions.len().min(self.hub.config.batch));
                while let Some(position) = positions.next_if(|&next| {
                    let fits =
                        self.batch.bytes().len() + self.round[next].size() <= MOST_ENTRY_BYTES;
                    self.batch.count() == 0 || (fits && self.batch.count() < self.hub.config.batch)
                }) {
                    self.round[position].encode(&mut self.batch);
                    writes.push(position);
                }
                let (bytes, command) = (self.batch.bytes().len(), parcel.pipeline.len());
                parcel.entries.push(Packed { stream, writes, bytes, command });
                parcel.pipeline.add_command(add_entry(&self.hub, place, &key, &self.batch));
            }
            if matches!(place, Place::Replies(_)) && !self.hub.publishes_replies() {
                parcel.pipeline.add_command(command!("PEXPIRE", &key, REPLY_EXPIRY_MILLIS));
            }
        }
        if let replicas @ 1.. = self.replicas_needed() {
            let limit = self.hub.identity.settings.publish_timeout.as_millis() as u64 / 2 + 1;
            for parcel in parcels.values_mut() {
                parcel.pipeline.add_command(command!("WAIT", replicas, limit));
            }
        }
        parcels
    }

    /// Ends the parcel's writes, or leaves them for the next round. Returns whether memory is full.
    fn conclude(&mut self, parcel: &Parcel, outcome: Result<Result<Vec<Value>, Fault>>) -> bool {
        let mut replies = match outcome {
            Ok(replies) => replies,
            Err(error) => {
                parcel.entries.iter().for_each(|entry| self.end(entry, &Err(error.clone())));
                return false;
            }
        };
        // One error for all, so that the breaker counts one failed write.
        let mut shared_error = None;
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
                    self.confirm(entry, place, EntryId::parse(&id).unwrap_or_default());
                    continue;
                }
                // A reply that was published.
                Ok(Value::Int(_)) => {
                    self.confirm(entry, place, EntryId::default());
                    continue;
                }
                Ok(_) if is_request => {
                    self.no_responder(entry, &place);
                    continue;
                }
                Ok(_) => {
                    if let Place::Events(family) = &place {
                        self.families.remove(family);
                    }
                    Fault::NotSent("its stream was deleted".into())
                }
                Err(fault @ Fault::Ambiguous(_)) if is_request => {
                    let why = format_args!(
                        "{fault}; the request may have arrived, and is not sent again"
                    );
                    self.await_replies(
                        entry,
                        shared_error.get_or_insert_with(|| failed(why)).clone(),
                    );
                    continue;
                }
                Err(fault) => fault,
            };
            let may_find_room = fault.code() == Some("OOM") && !self.has_made_room;
            is_memory_full |= may_find_room;
            // An event that was sent again behind a later one would be confirmed out of order.
            let is_overtaken =
                matches!(place, Place::Events(_)) && overtaking.contains(&entry.stream);
            if is_overtaken || !(fault.is_passing() || may_find_room) {
                self.end(entry, &Err(shared_error.get_or_insert_with(|| failed(&fault)).clone()));
            }
            self.last_fault = Some(fault.to_string());
        }
        is_memory_full
    }

    fn end(&mut self, entry: &Packed, outcome: &Result<EntryId>) {
        for &position in &entry.writes {
            self.round[position].end(&self.hub, outcome.clone());
        }
    }

    fn confirm(&mut self, entry: &Packed, place: Place, id: EntryId) {
        self.end(entry, &Ok(id));
        match place {
            Place::Events(family) => {
                let (events, bytes) = (entry.writes.len() as u64, entry.bytes as u64);
                self.hub.trimmer.wrote(&family, id, events, bytes, &self.hub.config.history);
            }
            Place::Requests(ref subject, _) => {
                // Asena's responders leave trimming to their callers.
                if self.hub.system() == Some(System::Asena) {
                    self.hub.trimmer.answered(&self.hub.names.requests(subject, None).into());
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
                request.end(&hub, Err(error.clone()));
            }
        }
        self.hub.spawn(async move {
            sleep(RETRY_PAUSE).await;
            for request in requests.into_iter().filter(|request| !request.is_abandoned(&hub)) {
                hub.writers.requests.push(request);
            }
        });
    }

    /// If the requests did arrive their replies will too, so the callers wait out the publish timeout.
    fn await_replies(&mut self, entry: &Packed, error: Error) {
        let (hub, requests) = (Arc::clone(&self.hub), self.detach_requests(entry));
        self.hub.spawn(async move {
            for mut request in requests {
                sleep_until(request.expires).await;
                request.end(&hub, Err(error.clone()));
            }
        });
    }
}

/// The outer error is for entries that were written, but not to enough replicas.
async fn send(
    hub: &Hub,
    slot: Slot,
    parcel: &Parcel,
    replicas: u16,
) -> Result<Result<Vec<Value>, Fault>> {
    if replicas == 0 {
        return Ok(hub.servers.run(slot, &parcel.pipeline).await);
    }
    let limit = hub.identity.settings.publish_timeout / 2 + PATIENCE;
    let replies = hub.servers.run_for(Purpose::Waiting, slot, &parcel.pipeline, limit).await;
    match replies.as_ref().ok().and_then(|replies| replies.last()).cloned().map(parse::<u16>) {
        Some(Ok(reached)) if reached < replicas => Err(failed(format_args!(
            "only {reached} of {replicas} Redis replicas confirmed the write"
        ))),
        Some(Err(fault)) => Ok(Err(fault)),
        _ => Ok(replies),
    }
}

/// Creates the family's streams, and gives its shard count.
async fn create(hub: &Hub, family: &Family, is_keyed: bool) -> Result<u16> {
    let shards =
        registry::shard_count(hub, family, if is_keyed { hub.config.shards } else { 0 }).await?;
    let keys = hub.names.family(family);
    let call = script::call("create", (keys.meta(), keys.all_streams(shards)), None::<u8>);
    hub.servers.query::<()>(keys.stream(), call).await?;
    registry::record_families(hub, &[(family, shards)]).await?;
    // This process's own readers need not wait for the next pulse.
    hub.wake.notify_one();
    Ok(shards)
}

fn key_of(hub: &Hub, place: &Place, shard: Option<(u16, u16)>) -> String {
    match (place, shard) {
        (Place::Events(family), Some((shard, of))) => hub.names.family(family).shard(shard, of),
        (Place::Events(family), None) => hub.names.family(family).stream().into(),
        (Place::Requests(subject, target), _) => hub.names.requests(subject, target.as_deref()),
        (Place::Replies(replica), _) => hub.names.replies(replica),
    }
}

fn add_entry(hub: &Hub, place: &Place, key: &str, batch: &Batch) -> redis::Cmd {
    let mut command = redis::Cmd::with_capacity(10, key.len() + batch.bytes().len() + 80);
    command.arg("XADD").arg(key).arg((!matches!(place, Place::Replies(_))).then_some("NOMKSTREAM"));
    command.arg("*").arg(wire::BATCH).arg(batch.bytes());
    if matches!(place, Place::Requests(..)) {
        command.arg(wire::REPLY_TO).arg(&*hub.identity.replica);
        // Each node of a cluster has a clock of its own.
        command.arg(
            hub.clock.now().filter(|_| !hub.servers.is_cluster()).map(|now| (wire::SENT_AT, now)),
        );
    }
    command
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PublishFailed, cause)
}
