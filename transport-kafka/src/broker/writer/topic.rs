//! One topic's writes: those that the producer has, and those that are queued until it can take them.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use postroad_core::{Result, SmolStr, Subject};
use tokio::sync::oneshot;

use super::partitioner::Partitioner;
use crate::{names::Place, record::Record};

/// From this many writes in flight on, it is faster to wait for a batch than to send each at once.
const HIGH_LOAD: u64 = 32;
/// How long the load still counts as high afterwards. When many writes are confirmed together, none
/// is in flight for a moment, until their senders write again.
const HIGH_LOAD_LASTS: Duration = Duration::from_millis(20);

pub(super) struct Topic {
    pub name: SmolStr,
    pub place: Place,
    pub state: Mutex<TopicState>,
    /// How many writes have begun.
    pub begun: AtomicU64,
    /// How many writes have succeeded or failed.
    ended: AtomicU64,
    /// How many records a producer has taken and not yet reported on.
    pub in_producer: AtomicU64,
    /// Whether a write was confirmed since the last review.
    pub has_confirmed: AtomicBool,
    /// How many writes had begun by the last review. If fewer have ended by the next, some are stuck.
    reviewed: AtomicU64,
    /// Whether a producer has given back records that are yet to be sent again.
    has_returned_records: AtomicBool,
}

/// Whether a topic is open for writes, and the records that wait until it is.
///
/// A topic closes when the producer gives a record back or is replaced. It opens again only after the
/// producer has reported on every record. The queued records are then sent in their original order.
#[derive(Default)]
pub(super) struct TopicState {
    /// It is `None` while the topic is closed. Records are then queued, and a task opens the topic.
    pub destination: Option<Destination>,
    pub queued: VecDeque<(Record, Box<Write>)>,
    pub is_opening: bool,
    /// The destination that it had when it was last open.
    pub last_destination: Option<Destination>,
    /// Whether the broker has refused a batch of the last destination's size.
    pub needs_smaller_batches: bool,
    /// One for each [`Record::subject`].
    pub partitioners: HashMap<Option<Subject>, Partitioner>,
    pub next_number: u64,
    /// For each key, the number of its latest write that was stored since a record came back.
    stored: HashMap<Bytes, u64>,
    high_load_until: Option<Instant>,
}

/// How records reach a topic that is known to exist.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub partitions: i32,
    /// The generation of the producer that knows the topic.
    pub generation: u64,
    /// The largest batch in bytes, if the topic takes less than the producer's usual.
    pub batch_size: Option<usize>,
}

/// A record that is on its way to the broker, and the sender that waits for it.
pub(super) struct Write {
    pub topic: Arc<Topic>,
    /// Its place among the topic's writes.
    pub number: u64,
    pub began: Instant,
    pub outcome: Option<oneshot::Sender<Result<i64>>>,
}

impl Write {
    pub fn end(mut self, outcome: Result<i64>) {
        if let Some(waiter) = self.outcome.take() {
            // The sender may have stopped waiting.
            let _ = waiter.send(outcome);
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.outcome.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.topic.ended.fetch_add(1, Relaxed);
    }
}

impl Topic {
    pub fn new(name: SmolStr, place: Place) -> Self {
        Self {
            name,
            place,
            state: Mutex::default(),
            begun: AtomicU64::new(0),
            ended: AtomicU64::new(0),
            in_producer: AtomicU64::new(0),
            has_confirmed: AtomicBool::new(false),
            reviewed: AtomicU64::new(0),
            has_returned_records: AtomicBool::new(false),
        }
    }

    pub fn in_flight(&self) -> u64 {
        self.begun.load(Relaxed).saturating_sub(self.ended.load(Relaxed))
    }

    /// Whether a producer still has writes from before the last review.
    pub fn is_stuck(&self) -> bool {
        self.ended.load(Relaxed) < self.reviewed.load(Relaxed) && self.in_producer.load(SeqCst) > 0
    }

    pub fn mark_reviewed(&self) {
        self.reviewed.store(self.begun.load(Relaxed), Relaxed);
    }

    /// How many records with no key may go to one partition in a row. Long runs make large batches,
    /// but requests that wait at the same time must be shared among the responders.
    pub fn longest_run(&self, batches: bool) -> u64 {
        if self.is_for_requests() || !batches { self.in_flight() / 2 } else { u64::MAX }
    }

    pub fn is_for_requests(&self) -> bool {
        self.place.is_for_requests()
    }

    /// Closes the topic, and queues a record that the producer has given back.
    pub fn take_back(&self, state: &mut TopicState, record: Record, write: Box<Write>) {
        self.has_returned_records.store(true, SeqCst);
        state.destination = None;
        state.queued.push_back((record, write));
    }

    /// Notes that the write of this `number` is on the broker.
    pub fn note_stored(&self, key: Option<&[u8]>, number: u64) {
        if self.has_returned_records.load(SeqCst)
            && let Some(key) = key
        {
            self.state.lock().stored.insert(Bytes::copy_from_slice(key), number);
        }
    }

    /// Opens the topic. Returns the writes that cannot be sent, as a later one of their key is stored.
    pub fn open(&self, state: &mut TopicState, destination: Destination) -> Vec<Write> {
        state.destination = Some(destination);
        state.last_destination = Some(destination);
        state.needs_smaller_batches = false;
        if !self.has_returned_records.swap(false, SeqCst) {
            return Vec::new();
        }
        let stored = std::mem::take(&mut state.stored);
        let mut queued = Vec::from(std::mem::take(&mut state.queued));
        queued.sort_by_key(|(_, write)| write.number);
        let overtaken = queued.extract_if(.., |(record, write)| {
            let latest = record.key.as_ref().and_then(|key| stored.get(key));
            latest.is_some_and(|&latest| latest > write.number)
        });
        let overtaken = overtaken.map(|(_, write)| *write).collect();
        state.queued = queued.into();
        overtaken
    }
}

impl TopicState {
    pub fn note_load(&mut self, topic: &Topic, now: Instant) {
        if topic.in_flight() >= HIGH_LOAD {
            self.high_load_until = Some(now + HIGH_LOAD_LASTS);
        }
    }

    /// Whether `record` goes through the client that waits to fill batches. A topic's records with a
    /// key all go through the same client whatever the load, because that keeps their order.
    pub fn should_batch(&self, topic: &Topic, record: &Record, now: Instant) -> bool {
        if record.key.is_some() {
            return !topic.is_for_requests() && !matches!(topic.place, Place::Routes(_));
        }
        self.high_load_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returned_records_go_first_unless_a_later_one_of_their_key_is_stored() {
        let topic = Arc::new(Topic::new("t".into(), Place::RequestOwners));
        let entry = |key: &'static str, number| {
            let (topic, began) = (Arc::clone(&topic), Instant::now());
            (Record::entry(key, None), Box::new(Write { topic, number, began, outcome: None }))
        };
        topic.state.lock().queued.push_back(entry("a", 4));
        for (record, write) in [entry("b", 2), entry("a", 1), entry("b", 0)] {
            topic.take_back(&mut topic.state.lock(), record, write);
        }
        topic.note_stored(Some(b"a"), 3);

        let mut state = topic.state.lock();
        let overtaken =
            topic.open(&mut state, Destination { partitions: 1, generation: 0, batch_size: None });
        assert_eq!(Vec::from_iter(overtaken.iter().map(|write| write.number)), [1]);
        assert_eq!(
            Vec::from_iter(state.queued.drain(..).map(|(_, write)| write.number)),
            [0, 2, 4]
        );
    }
}
