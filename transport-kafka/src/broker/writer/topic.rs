//! One topic's writes: those that the producer has, and those that are held until it can take them.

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
use postroad_core::{Result, SmolStr};
use tokio::sync::oneshot;

use super::spread::Spread;
use crate::{names::Place, wire::Record};

/// With this many writes under way, waiting for a batch is the faster way.
const CROWD: u64 = 32;
/// A crowd that was confirmed all at once is taken to come back within this time.
const CROWD_RETURNS: Duration = Duration::from_millis(20);

pub(super) struct Topic {
    pub name: SmolStr,
    pub place: Place,
    pub gate: Mutex<Gate>,
    pub flow: Flow,
    /// For a topic of events, the flow of all such. Writes to many topics are a crowd too.
    pub crowd: Option<Arc<Flow>>,
    /// How many records a producer has taken and not yet reported on.
    pub in_producer: AtomicU64,
    /// Whether a write was confirmed since the last review.
    pub has_confirmed: AtomicBool,
    /// The writes begun by the last review: if fewer have ended by the next, some are stuck.
    reviewed: AtomicU64,
    /// Whether a producer has given back records that are yet to be sent again.
    has_returned_records: AtomicBool,
}

/// Writes that have begun, and that have ended either way.
#[derive(Default)]
pub(super) struct Flow {
    pub begun: AtomicU64,
    ended: AtomicU64,
}

impl Flow {
    pub fn under_way(&self) -> u64 {
        self.begun.load(Relaxed).saturating_sub(self.ended.load(Relaxed))
    }
}

/// Keeps a topic's records in order when some must be sent again.
///
/// It closes when a record comes back or the producer is replaced. It opens only after the producer
/// has reported on every record, and then lets the held ones through in their first order.
#[derive(Default)]
pub(super) struct Gate {
    /// `None` while it is closed. Records are held then, and a task opens it.
    pub route: Option<Route>,
    pub held: VecDeque<(Record, Box<Write>)>,
    pub is_opening: bool,
    /// The route that it had when it was last open.
    pub last_route: Option<Route>,
    /// Whether the broker has refused a batch of the last route's size.
    pub needs_smaller_batches: bool,
    pub spread: Spread,
    pub next_number: u64,
    /// For each key, the number of its latest write that was stored since a record came back.
    stored: HashMap<Bytes, u64>,
    crowded_until: Option<Instant>,
}

/// How records reach a topic that is known to exist.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub partitions: i32,
    /// The generation of the producer that knows the topic.
    pub generation: u64,
    /// The largest batch in bytes, if the topic takes less than the producer's usual.
    pub batch_size: Option<usize>,
}

/// One record's way to the broker.
pub(super) struct Write {
    pub topic: Arc<Topic>,
    /// Its place among the topic's writes.
    pub number: u64,
    pub began: Instant,
    pub outcome: Option<oneshot::Sender<Result<i64>>>,
}

impl Write {
    pub fn end(mut self, outcome: Result<i64>) {
        self.outcome.take().map(|waiter| waiter.send(outcome));
    }

    pub fn is_awaited(&self) -> bool {
        self.outcome.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.topic.flows().for_each(|flow| _ = flow.ended.fetch_add(1, Relaxed));
    }
}

impl Topic {
    pub fn new(name: SmolStr, place: Place, crowd: Option<Arc<Flow>>) -> Self {
        let (gate, flow, in_producer, has_confirmed, reviewed, has_returned_records) =
            Default::default();
        Self {
            name,
            place,
            gate,
            flow,
            crowd,
            in_producer,
            has_confirmed,
            reviewed,
            has_returned_records,
        }
    }

    pub fn flows(&self) -> impl Iterator<Item = &Flow> {
        std::iter::once(&self.flow).chain(self.crowd.as_deref())
    }

    pub fn under_way(&self) -> u64 {
        self.flow.under_way()
    }

    /// Begins a new review, and returns whether a producer still has writes from before the last.
    pub fn review(&self) -> bool {
        let begun_before = self.reviewed.swap(self.flow.begun.load(Relaxed), Relaxed);
        self.flow.ended.load(Relaxed) < begun_before && self.in_producer.load(SeqCst) > 0
    }

    /// Lone records take the partitions in turn. Under load they come in runs, which make batches.
    /// The calls that wait at one time must still be shared among the responders.
    pub fn longest_run(&self, batches: bool) -> u64 {
        if self.is_for_requests() || !batches { self.under_way() / 2 } else { u64::MAX }
    }

    pub fn is_for_requests(&self) -> bool {
        matches!(self.place, Place::Requests(..))
    }

    /// Closes the gate, and holds a record that the producer has given back.
    pub fn take_back(&self, gate: &mut Gate, record: Record, write: Box<Write>) {
        self.has_returned_records.store(true, SeqCst);
        gate.route = None;
        gate.held.push_back((record, write));
    }

    /// Notes that the write of this `number` is on the broker.
    pub fn note_stored(&self, key: Option<&[u8]>, number: u64) {
        if self.has_returned_records.load(SeqCst)
            && let Some(key) = key
        {
            self.gate.lock().stored.insert(Bytes::copy_from_slice(key), number);
        }
    }

    /// Opens the gate. Returns the writes that cannot be sent, as a later one of their key is stored.
    pub fn open(&self, gate: &mut Gate, route: Route) -> Vec<Write> {
        gate.route = Some(route);
        gate.last_route = Some(route);
        gate.needs_smaller_batches = false;
        if !self.has_returned_records.swap(false, SeqCst) {
            return Vec::new();
        }
        let stored = std::mem::take(&mut gate.stored);
        let mut held = Vec::from(std::mem::take(&mut gate.held));
        held.sort_by_key(|(_, write)| write.number);
        let overtaken = held.extract_if(.., |(record, write)| {
            let latest = record.key.as_ref().and_then(|key| stored.get(key));
            latest.is_some_and(|&latest| latest > write.number)
        });
        let overtaken = overtaken.map(|(_, write)| *write).collect();
        gate.held = held.into();
        overtaken
    }
}

impl Gate {
    /// A topic's records with a key all go one way, which keeps their order.
    pub fn batches(&mut self, topic: &Topic, record: &Record, now: Instant) -> bool {
        if record.key.is_some() {
            return !matches!(topic.place, Place::Requests(..) | Place::Routes(_));
        }
        if topic.crowd.as_deref().unwrap_or(&topic.flow).under_way() >= CROWD {
            self.crowded_until = Some(now + CROWD_RETURNS);
        }
        self.crowded_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returned_records_go_first_unless_a_later_one_of_their_key_is_stored() {
        let topic = Arc::new(Topic::new("t".into(), Place::Homes, None));
        let entry = |key: &'static str, number| {
            let (topic, began) = (Arc::clone(&topic), Instant::now());
            (Record::entry(key, None), Box::new(Write { topic, number, began, outcome: None }))
        };
        topic.gate.lock().held.push_back(entry("a", 4));
        for (record, write) in [entry("b", 2), entry("a", 1), entry("b", 0)] {
            topic.take_back(&mut topic.gate.lock(), record, write);
        }
        topic.note_stored(Some(b"a"), 3);

        let mut gate = topic.gate.lock();
        let overtaken =
            topic.open(&mut gate, Route { partitions: 1, generation: 0, batch_size: None });
        assert_eq!(Vec::from_iter(overtaken.iter().map(|write| write.number)), [1]);
        assert_eq!(Vec::from_iter(gate.held.drain(..).map(|(_, write)| write.number)), [0, 2, 4]);
    }
}
