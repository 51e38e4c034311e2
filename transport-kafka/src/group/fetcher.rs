//! The thread that reads a member's partitions and feeds the engine.
//!
//! It has a client of its own. While the engine is full it simply stops polling, which the group
//! never notices, and librdkafka stops fetching once its small queue is full.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use postroad_core::{Error, Result, transport::Feed};
use rdkafka::{
    Message, Offset,
    consumer::Consumer as _,
    error::{KafkaResult, RDKafkaErrorCode as Code},
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    partition::{Hold, Partition},
    stash::Stash,
};
use crate::{
    broker::Broker,
    client::{
        Consumer, PartitionId, Reader, Role, ends_reader, failed_to, partition_list, poll_now,
    },
    pulse::Pulse,
    threads::{Bell, Detached},
};

/// A partition that is added waits for the fetch in flight, so this is short.
const FETCH_WAIT: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_millis(500);
/// How often the client is asked whether it has passed offsets that hold no record.
const POSITION_CHECK: Duration = Duration::from_millis(100);
const BATCH: usize = 256;
/// The most records and bytes that wait here, decoded, for the engine.
const STASH: Load = Load { records: 1024, bytes: 2 << 20 };

/// The member's handle on the thread, which ends when this is dropped.
pub(super) struct Fetcher(Arc<Shared>);

struct Shared {
    reader: Arc<Detached<Consumer>>,
    pulse: Pulse,
    bell: Bell,
    added: Mutex<Vec<Arc<Partition>>>,
    has_news: AtomicBool,
    failure: Mutex<Option<Error>>,
    ended: CancellationToken,
}

impl Fetcher {
    pub fn start(broker: &Arc<Broker>, feed: &Feed, group: &str, stride: u32) -> Result<Self> {
        let bell = Bell::default();
        let settings = Reader { group, ..broker.reader_settings("fetcher", FETCH_WAIT * stride) };
        let mut reader = broker.consumer(Role::Reader(settings))?;
        let on_records = bell.clone();
        reader.set_nonempty_callback(move || on_records.ring());
        let (added, has_news, failure, ended) = Default::default();
        let reader = Arc::new(Detached::new(reader));
        let pulse =
            Pulse::start(broker, format!("reading for {group}"), &reader, settings.timeout)?;
        let fetcher =
            Self(Arc::new(Shared { reader, pulse, bell, added, has_news, failure, ended }));

        let (mut room, on_room) = (feed.watch_room(), fetcher.0.bell.clone());
        broker.spawn_task(
            "waking the Kafka reader",
            fetcher.0.ended.clone().run_until_cancelled_owned(async move {
                loop {
                    room.changed().await;
                    on_room.ring();
                }
            }),
        );
        let reading = Reading {
            broker: Arc::clone(broker),
            shared: Arc::clone(&fetcher.0),
            slots: Vec::new(),
            index: HashMap::default(),
            turn: 0,
            position_interval: POSITION_CHECK * stride,
            positions_checked_at: Instant::now(),
        };
        broker.spawn_thread("kafka-fetcher", move || reading.run())?;
        Ok(fetcher)
    }

    /// A client for asking about the group's offsets. The member's own may be stuck in a join.
    pub fn client(&self) -> &Arc<Detached<Consumer>> {
        &self.0.reader
    }

    /// Starts to read `added`, and stops reading partitions whose lease is no longer held.
    pub fn update(&self, added: impl IntoIterator<Item = Arc<Partition>>) {
        self.0.added.lock().extend(added);
        self.0.has_news.store(true, SeqCst);
        self.wake();
    }

    /// What [`wake`](Self::wake) rings.
    pub fn bell(&self) -> Bell {
        self.0.bell.clone()
    }

    pub fn wake(&self) {
        self.0.bell.ring();
    }

    /// Why reading has ended, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure.lock().clone().or_else(|| self.0.pulse.failure())
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        self.0.ended.cancel();
        self.wake();
    }
}

#[derive(Clone, Copy, Default)]
struct Load {
    records: usize,
    bytes: usize,
}

impl Load {
    fn add(&mut self, records: usize, bytes: usize) {
        self.records += records;
        self.bytes += bytes;
    }

    fn reaches(self, share: usize) -> bool {
        self.records >= STASH.records / share || self.bytes >= STASH.bytes / share
    }
}

struct Slot {
    partition: Arc<Partition>,
    stash: Stash,
    hold: Option<Hold>,
    /// The partition is not being fetched, and will be from this offset.
    parked_at: Option<i64>,
    /// The client's position as it was when fetching began, until it changes. It may be left over
    /// from an earlier assignment.
    stale_position: Option<i64>,
}

struct Reading {
    broker: Arc<Broker>,
    shared: Arc<Shared>,
    slots: Vec<Slot>,
    index: HashMap<PartitionId, usize>,
    /// Rotates which partition gets the engine's room first.
    turn: usize,
    position_interval: Duration,
    positions_checked_at: Instant,
}

impl Reading {
    fn run(mut self) {
        while !self.shared.ended.is_cancelled() {
            match self.round() {
                Ok(true) => {}
                Ok(false) => self.shared.bell.wait(IDLE),
                Err(error) => {
                    *self.shared.failure.lock() = Some(failed_to("read", error));
                    return;
                }
            }
        }
    }

    /// Returns whether there may be more to do at once.
    fn round(&mut self) -> KafkaResult<bool> {
        if self.shared.has_news.swap(false, SeqCst) {
            self.take_news()?;
        }
        let mut stashed = Load::default();
        self.slots.iter().for_each(|slot| stashed.add(slot.stash.len(), slot.stash.bytes()));
        let has_more = self.poll(stashed)?;
        let has_delivered = self.deliver();
        let has_parked = self.park_and_resume()?;
        if self.positions_checked_at.elapsed() >= self.position_interval {
            self.follow_positions()?;
        }
        Ok(has_more || has_parked || has_delivered && stashed.records > 0 || self.is_unfinished())
    }

    fn is_unfinished(&self) -> bool {
        self.slots.iter().any(|slot| slot.hold.is_none() && !slot.stash.is_empty())
    }

    fn take_news(&mut self) -> KafkaResult<()> {
        // Taken first, so that a partition's earlier lease is seen to have ended.
        let added = std::mem::take(&mut *self.shared.added.lock());
        self.slots.extend(added.into_iter().map(|partition| Slot {
            parked_at: Some(partition.cursor()),
            partition,
            stash: Stash::default(),
            hold: None,
            stale_position: None,
        }));
        let now = Instant::now();
        let ended: Vec<_> =
            self.slots.extract_if(.., |slot| !slot.partition.lease.is_held(now)).collect();
        let fetched = ended.iter().filter(|slot| slot.parked_at.is_none());
        let list = partition_list(fetched.map(|slot| (&slot.partition.id, Offset::Invalid)));
        let positions = self.slots.iter().enumerate();
        self.index = positions.map(|(nth, slot)| (slot.partition.id.clone(), nth)).collect();
        self.shared.pulse.watch(self.index.keys().cloned().collect());
        self.shared.reader.incremental_unassign(&list)
    }

    /// For each slot, the offset after the last that the client has handed out or passed over.
    fn positions(&self) -> KafkaResult<Vec<Option<i64>>> {
        let mut positions = vec![None; self.slots.len()];
        for entry in self.shared.reader.position()?.elements() {
            let nth = self.index.get(&(entry.topic().into(), entry.partition()));
            if let (Some(&nth), Offset::Offset(position)) = (nth, entry.offset()) {
                positions[nth] = Some(position);
            }
        }
        Ok(positions)
    }

    /// Lets commits pass the end of a transaction, which takes an offset but gives no record.
    fn follow_positions(&mut self) -> KafkaResult<()> {
        self.positions_checked_at = Instant::now();
        let positions = self.positions()?;
        for (slot, position) in self.slots.iter_mut().zip(positions) {
            if slot.parked_at.is_some() || position == slot.stale_position {
                continue;
            }
            slot.stale_position = None;
            if slot.stash.is_empty()
                && let Some(position) = position
            {
                slot.partition.skip_to(position);
            }
        }
        Ok(())
    }

    /// Stashes a batch of records. Returns whether the client may have more that there is room for.
    fn poll(&mut self, mut stashed: Load) -> KafkaResult<bool> {
        let mut last = None;
        for polled in 0..BATCH {
            if stashed.reaches(1) {
                return Ok(polled > 0);
            }
            let message = match poll_now(&self.shared.reader) {
                Some(Ok(message)) => message,
                Some(Err(error)) if ends_reader(&error) => return Err(error),
                // The next claim finds out which topic it is, and goes on with the others.
                Some(Err(error))
                    if error.rdkafka_error_code() == Some(Code::TopicAuthorizationFailed) =>
                {
                    return Err(error);
                }
                Some(Err(_)) => continue,
                None => return Ok(false),
            };
            // Records come in runs from one partition.
            let from = (message.topic_ptr(), message.partition());
            let nth = match last {
                Some((same, nth)) if same == from => Some(nth),
                _ => self.index.get(&(message.topic().into(), message.partition())).copied(),
            };
            let Some(nth) = nth.filter(|&nth| self.slots[nth].parked_at.is_none()) else {
                continue;
            };
            last = Some((from, nth));
            let slot = &mut self.slots[nth];
            let incoming = self.broker.wire.read(&slot.partition.content, &message);
            stashed.add(1, incoming.envelope.size());
            slot.stash.push(message.offset(), incoming);
        }
        Ok(true)
    }

    /// Returns whether any stash has shrunk.
    fn deliver(&mut self) -> bool {
        let mut has_delivered = false;
        let first = self.turn % self.slots.len().max(1);
        for nth in (first..self.slots.len()).chain(0..first) {
            let slot = &mut self.slots[nth];
            let before = slot.stash.len();
            if before == 0 {
                slot.stash.shrink();
                continue;
            }
            slot.hold = slot.partition.deliver(&mut slot.stash).err();
            if slot.stash.len() < before {
                (has_delivered, self.turn) = (true, nth + 1);
            }
            if slot.stash.is_empty() {
                slot.hold = None;
            }
        }
        has_delivered
    }

    /// Stops fetching partitions whose records would crowd out the others', and fetches those that
    /// can go on again. Returns whether that made room.
    fn park_and_resume(&mut self) -> KafkaResult<bool> {
        let mut stuck = Load::default();
        let (mut parked, mut resumed) = (Vec::new(), Vec::new());
        for slot in &mut self.slots {
            if let Some(offset) = slot.parked_at.take_if(|at| slot.partition.would_take(*at)) {
                resumed.push((slot.partition.id.clone(), Offset::Offset(offset)));
            } else if slot.hold == Some(Hold::Own) {
                stuck.add(slot.stash.len(), slot.stash.bytes());
            }
        }
        if stuck.reaches(2) {
            for slot in self.slots.iter_mut().filter(|slot| slot.hold == Some(Hold::Own)) {
                slot.parked_at = slot.stash.first_offset();
                (slot.stash, slot.hold) = Default::default();
                parked.push((slot.partition.id.clone(), Offset::Invalid));
            }
        }
        let list = |changed: &[(PartitionId, Offset)]| {
            partition_list(changed.iter().map(|(id, offset)| (id, *offset)))
        };
        if !parked.is_empty() {
            self.shared.reader.incremental_unassign(&list(&parked))?;
        }
        if !resumed.is_empty() {
            self.shared.reader.incremental_assign(&list(&resumed))?;
            let positions = self.positions()?;
            for &nth in resumed.iter().filter_map(|(id, _)| self.index.get(id)) {
                self.slots[nth].stale_position = positions[nth];
            }
        }
        Ok(!parked.is_empty())
    }
}
