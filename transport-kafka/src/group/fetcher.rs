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
    partition::{Backpressure, Partition},
    prefetch::Prefetch,
};
use crate::{
    broker::Broker,
    client::{
        Consumer, PartitionId, Reader, Role, ends_reader, failed_to, partition_list, poll_now,
    },
    reader_health::ReaderHealth,
    record::Content,
    threads::{Detached, ThreadWaker},
};

/// A partition that is added waits for the fetch in flight, so this is short.
const FETCH_WAIT: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_millis(500);
/// How often calls that stop the reading are checked, to hand them over in time.
const BLOCKED_CHECK: Duration = Duration::from_millis(10);
/// How often the client is asked whether it has passed offsets that hold no record.
const POSITION_CHECK: Duration = Duration::from_millis(100);
const BATCH: usize = 256;
/// The most records and bytes that wait here, decoded, for the engine.
const PREFETCH_LIMIT: Load = Load { records: 1024, bytes: 2 << 20 };

/// The member's handle on the thread, which ends when this is dropped.
pub(super) struct Fetcher(Arc<Shared>);

struct Shared {
    reader: Arc<Detached<Consumer>>,
    health: ReaderHealth,
    waker: ThreadWaker,
    added: Mutex<Vec<Arc<Partition>>>,
    has_updates: AtomicBool,
    failure: Mutex<Option<Error>>,
    ended: CancellationToken,
}

impl Fetcher {
    pub fn start(broker: &Arc<Broker>, feed: &Feed, group: &str, slowdown: u32) -> Result<Self> {
        let waker = ThreadWaker::default();
        let settings = Reader { group, ..broker.reader_settings("fetcher", FETCH_WAIT * slowdown) };
        let mut reader = broker.consumer(Role::Reader(settings))?;
        let on_records = waker.clone();
        reader.set_nonempty_callback(move || on_records.wake());
        let reader = Arc::new(Detached::new(reader));
        let health =
            ReaderHealth::start(broker, format!("reading for {group}"), &reader, settings.timeout)?;
        let fetcher = Self(Arc::new(Shared {
            reader,
            health,
            waker,
            added: Mutex::default(),
            has_updates: AtomicBool::new(false),
            failure: Mutex::default(),
            ended: CancellationToken::new(),
        }));

        let (mut room, on_room) = (feed.watch_room(), fetcher.0.waker.clone());
        broker.spawn_task(
            "waking the Kafka reader",
            fetcher.0.ended.clone().run_until_cancelled_owned(async move {
                loop {
                    room.changed().await;
                    on_room.wake();
                }
            }),
        );
        let reading = Reading {
            broker: Arc::clone(broker),
            shared: Arc::clone(&fetcher.0),
            inputs: Vec::new(),
            index: HashMap::default(),
            turn: 0,
            position_interval: POSITION_CHECK * slowdown,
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
        self.0.has_updates.store(true, SeqCst);
        self.wake();
    }

    /// A handle that does what [`wake`](Self::wake) does.
    pub fn waker(&self) -> ThreadWaker {
        self.0.waker.clone()
    }

    pub fn wake(&self) {
        self.0.waker.wake();
    }

    /// Why reading has ended, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure.lock().clone().or_else(|| self.0.health.failure())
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

    /// Whether this is at least the limit divided by `share`.
    fn reaches(self, share: usize) -> bool {
        self.records >= PREFETCH_LIMIT.records / share || self.bytes >= PREFETCH_LIMIT.bytes / share
    }
}

/// A partition that the thread reads.
struct Input {
    partition: Arc<Partition>,
    prefetch: Prefetch,
    backpressure: Option<Backpressure>,
    /// Set while the partition is not being fetched. Fetching will go on from this offset.
    resume_at: Option<i64>,
    /// The client's position as it was when fetching began, until it changes. It may be left over
    /// from an earlier assignment.
    stale_position: Option<i64>,
}

struct Reading {
    broker: Arc<Broker>,
    shared: Arc<Shared>,
    inputs: Vec<Input>,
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
                Ok(false) if self.are_calls_blocked() => self.shared.waker.wait(BLOCKED_CHECK),
                Ok(false) => self.shared.waker.wait(IDLE),
                Err(error) => {
                    *self.shared.failure.lock() = Some(failed_to("read", error));
                    return;
                }
            }
        }
    }

    /// Returns whether there may be more to do at once.
    fn round(&mut self) -> KafkaResult<bool> {
        if self.shared.has_updates.swap(false, SeqCst) {
            self.apply_updates()?;
        }
        let mut prefetched = Load::default();
        self.inputs
            .iter()
            .for_each(|input| prefetched.add(input.prefetch.len(), input.prefetch.bytes()));
        let has_more = self.poll(prefetched)?;
        let has_delivered = self.deliver();
        let has_paused = self.pause_and_resume()?;
        if self.positions_checked_at.elapsed() >= self.position_interval {
            self.follow_positions()?;
        }
        Ok(has_more
            || has_paused
            || has_delivered && prefetched.records > 0
            || self.is_unfinished())
    }

    fn are_calls_blocked(&self) -> bool {
        self.inputs.iter().any(|input| {
            input.backpressure == Some(Backpressure::Shared)
                && input.partition.content == Content::ServiceRequests
        })
    }

    fn is_unfinished(&self) -> bool {
        self.inputs.iter().any(|input| input.backpressure.is_none() && !input.prefetch.is_empty())
    }

    fn apply_updates(&mut self) -> KafkaResult<()> {
        // These are taken before the leases are checked. If a partition was let go and claimed again,
        // its earlier lease is then sure to be seen as ended.
        let added = std::mem::take(&mut *self.shared.added.lock());
        self.inputs.extend(added.into_iter().map(|partition| Input {
            resume_at: Some(partition.cursor()),
            partition,
            prefetch: Prefetch::default(),
            backpressure: None,
            stale_position: None,
        }));
        let now = Instant::now();
        let ended: Vec<_> =
            self.inputs.extract_if(.., |input| !input.partition.lease.is_held(now)).collect();
        let fetched = ended.iter().filter(|input| input.resume_at.is_none());
        let list = partition_list(fetched.map(|input| (&input.partition.id, Offset::Invalid)));
        let positions = self.inputs.iter().enumerate();
        self.index = positions.map(|(nth, input)| (input.partition.id.clone(), nth)).collect();
        self.shared.health.watch(self.index.keys().cloned().collect());
        self.shared.reader.incremental_unassign(&list)
    }

    /// For each input, the offset after the last that the client has handed out or passed over.
    fn positions(&self) -> KafkaResult<Vec<Option<i64>>> {
        let mut positions = vec![None; self.inputs.len()];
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
        for (input, position) in self.inputs.iter_mut().zip(positions) {
            if input.resume_at.is_some() || position == input.stale_position {
                continue;
            }
            input.stale_position = None;
            if input.prefetch.is_empty()
                && let Some(position) = position
            {
                input.partition.skip_to(position);
            }
        }
        Ok(())
    }

    /// Prefetches a batch of records. Returns whether the client may have more that there is room for.
    fn poll(&mut self, mut prefetched: Load) -> KafkaResult<bool> {
        let mut last = None;
        for polled in 0..BATCH {
            if prefetched.reaches(1) {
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
            let Some(nth) = nth.filter(|&nth| self.inputs[nth].resume_at.is_none()) else {
                continue;
            };
            last = Some((from, nth));
            let input = &mut self.inputs[nth];
            let incoming = self.broker.format.read(&input.partition.content, &message);
            prefetched.add(1, incoming.envelope.size());
            input.prefetch.push(message.offset(), incoming);
        }
        Ok(true)
    }

    /// Hands prefetched records to the engine. Returns whether it took any.
    fn deliver(&mut self) -> bool {
        let mut has_delivered = false;
        let first = self.turn % self.inputs.len().max(1);
        for nth in (first..self.inputs.len()).chain(0..first) {
            let input = &mut self.inputs[nth];
            let before = input.prefetch.len();
            if before == 0 {
                input.prefetch.shrink();
            } else {
                input.backpressure = input.partition.deliver(&mut input.prefetch).err();
            }
            let has_made_room = input.partition.dispatch_calls();
            if input.prefetch.len() < before || has_made_room {
                (has_delivered, self.turn) = (true, nth + 1);
            }
            if input.prefetch.is_empty() || has_made_room {
                input.backpressure = None;
            }
        }
        has_delivered
    }

    /// Stops fetching partitions whose records would leave no room for the others', and fetches those that
    /// can go on again. Returns whether that made room.
    fn pause_and_resume(&mut self) -> KafkaResult<bool> {
        let mut stuck = Load::default();
        let (mut paused, mut resumed) = (Vec::new(), Vec::new());
        for input in &mut self.inputs {
            if let Some(offset) = input.resume_at
                && input.partition.would_take(offset)
            {
                input.resume_at = None;
                resumed.push((input.partition.id.clone(), Offset::Offset(offset)));
            } else if input.backpressure == Some(Backpressure::Own) {
                stuck.add(input.prefetch.len(), input.prefetch.bytes());
            }
        }
        if stuck.reaches(2) {
            for input in
                self.inputs.iter_mut().filter(|input| input.backpressure == Some(Backpressure::Own))
            {
                input.resume_at = input.prefetch.first_offset();
                input.prefetch = Prefetch::default();
                input.backpressure = None;
                paused.push((input.partition.id.clone(), Offset::Invalid));
            }
        }
        let list = |changed: &[(PartitionId, Offset)]| {
            partition_list(changed.iter().map(|(id, offset)| (id, *offset)))
        };
        if !paused.is_empty() {
            self.shared.reader.incremental_unassign(&list(&paused))?;
        }
        if !resumed.is_empty() {
            self.shared.reader.incremental_assign(&list(&resumed))?;
            let positions = self.positions()?;
            for &nth in resumed.iter().filter_map(|(id, _)| self.index.get(id)) {
                self.inputs[nth].stale_position = positions[nth];
            }
        }
        Ok(!paused.is_empty())
    }
}
