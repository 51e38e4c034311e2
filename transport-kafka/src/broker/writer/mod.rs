//! Writing records in order, through topics that have yet to be created or have vanished.

mod producer;
mod spread;

use std::{
    collections::VecDeque,
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use postroad_core::{Error, ErrorKind, Result, SmolStr};
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::BaseRecord,
};
use tokio::sync::oneshot;

use super::Broker;
use crate::{client, names::Place, wire::Record};
use producer::Producer;
use spread::Spread;

/// How long a subject that was served before may take to get its topic back.
const RESPONDER_RETURNS: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);
/// With this many writes under way, waiting for a batch is the faster way.
const CROWD: u64 = 32;
/// A crowd that was confirmed all at once is taken to come back within this time.
const CROWD_RETURNS: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Writer {
    producer: RwLock<Option<Arc<Producer>>>,
    /// [`Broker::losses`] when the producer was made.
    losses_seen: AtomicU64,
    topics: RwLock<HashMap<Place, Arc<Topic>>>,
    last_failure: Mutex<Option<(Instant, Error)>>,
    /// Counts the writes to every topic of events.
    events: Arc<Flow>,
}

struct Topic {
    name: SmolStr,
    place: Place,
    gate: Mutex<Gate>,
    flow: Flow,
    /// For a topic of events, the flow of all such. Writes to many topics are a crowd too.
    crowd: Option<Arc<Flow>>,
    /// The writes begun by the last review: if fewer have ended by the next, some are stuck.
    reviewed: AtomicU64,
}

/// Writes that have begun, and that have ended either way.
#[derive(Default)]
struct Flow {
    begun: AtomicU64,
    ended: AtomicU64,
}

impl Flow {
    fn under_way(&self) -> u64 {
        self.begun.load(Relaxed).saturating_sub(self.ended.load(Relaxed))
    }
}

#[derive(Default)]
struct Gate {
    /// `None` until the topic is known to exist. Records are held till then, and a task opens it.
    partitions: Option<i32>,
    held: VecDeque<(Record, Box<Write>)>,
    is_opening: bool,
    was_open: bool,
    spread: Spread,
    crowded_until: Option<Instant>,
}

/// One record's way to the broker.
struct Write {
    topic: Arc<Topic>,
    began: Instant,
    outcome: Option<oneshot::Sender<Result<i64>>>,
}

impl Write {
    fn end(mut self, outcome: Result<i64>) {
        self.outcome.take().map(|waiter| waiter.send(outcome));
    }

    fn is_awaited(&self) -> bool {
        self.outcome.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.topic.flows().for_each(|flow| _ = flow.ended.fetch_add(1, Relaxed));
    }
}

impl Topic {
    fn flows(&self) -> impl Iterator<Item = &Flow> {
        std::iter::once(&self.flow).chain(self.crowd.as_deref())
    }

    fn under_way(&self) -> u64 {
        self.flow.under_way()
    }

    /// Lone records take the partitions in turn. Under load they come in runs, which make batches.
    /// The calls that wait at one time must still be shared among the responders.
    fn longest_run(&self, batches: bool) -> u64 {
        if self.is_for_requests() || !batches { self.under_way() / 2 } else { u64::MAX }
    }

    fn is_for_requests(&self) -> bool {
        matches!(self.place, Place::Requests(..))
    }
}

impl Gate {
    /// A topic's records with a key all go one way, which keeps their order.
    fn batches(&mut self, topic: &Topic, record: &Record, now: Instant) -> bool {
        if record.key.is_some() {
            return !matches!(topic.place, Place::Requests(..) | Place::Routes(_));
        }
        if topic.crowd.as_deref().unwrap_or(&topic.flow).under_way() >= CROWD {
            self.crowded_until = Some(now + CROWD_RETURNS);
        }
        self.crowded_until.is_some_and(|until| now < until)
    }
}

impl Broker {
    /// Puts `record` in line now, without blocking. The future gives its offset.
    pub fn write(
        self: &Arc<Self>,
        place: Place,
        record: Record,
    ) -> impl Future<Output = Result<i64>> + use<> {
        let topic = self.topic(place);
        topic.flows().for_each(|flow| _ = flow.begun.fetch_add(1, Relaxed));
        let (outcome, confirmed) = oneshot::channel();
        let began = Instant::now();
        self.submit(
            &topic,
            record,
            Box::new(Write { topic: Arc::clone(&topic), began, outcome: Some(outcome) }),
        );
        let broker = Arc::clone(self);
        async move {
            let limit = broker.identity.settings.publish_timeout;
            match tokio::time::timeout_at((began + limit).into(), confirmed).await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(broker.failure(&topic, began, "the producer has closed")),
                Err(_) => {
                    Err(broker.failure(&topic, began, format_args!("no answer in {limit:?}")))
                }
            }
        }
    }

    fn topic(&self, place: Place) -> Arc<Topic> {
        if let Some(topic) = self.writer.topics.read().get(&place) {
            return Arc::clone(topic);
        }
        let name = self.wire.names.topic(&place);
        let (gate, flow, reviewed) = Default::default();
        let crowd = matches!(place, Place::Events(_)).then(|| Arc::clone(&self.writer.events));
        let topic = Topic { name, place: place.clone(), gate, flow, crowd, reviewed };
        Arc::clone(self.writer.topics.write().entry(place).or_insert(Arc::new(topic)))
    }

    fn submit(self: &Arc<Self>, topic: &Arc<Topic>, record: Record, write: Box<Write>) {
        let mut gate = topic.gate.lock();
        gate.held.push_back((record, write));
        self.pass(topic, &mut gate);
        if !gate.held.is_empty() && !std::mem::replace(&mut gate.is_opening, true) {
            drop(gate);
            self.runtime.spawn(Arc::clone(self).open(Arc::clone(topic)));
        }
    }

    /// Hands held records to the producer while the gate is open.
    fn pass(&self, topic: &Topic, gate: &mut Gate) {
        let producer = self.writer.producer.read();
        while let Some(partitions) = gate.partitions
            && let Some((mut record, write)) = gate.held.pop_front()
        {
            let Some(producer) = &*producer else { continue };
            let batches = gate.batches(topic, &record, write.began);
            let partition = match (record.partition, &record.key) {
                (None, None) => {
                    let size = record.payload.as_ref().map_or(0, |payload| payload.len());
                    let run = topic.longest_run(batches);
                    let turn = gate.spread.turn(write.began, size, run, topic.under_way() > 1);
                    Some((turn % partitions.unsigned_abs()) as i32)
                }
                (chosen, _) => chosen,
            };
            let client = if batches { &producer.batching } else { &producer.prompt };
            let sent = client.send(BaseRecord {
                topic: &topic.name,
                partition,
                key: record.key.as_deref(),
                payload: record.payload.as_deref(),
                headers: record.headers.take(),
                timestamp: None,
                delivery_opaque: write,
            });
            let Err((error, BaseRecord { headers, delivery_opaque: write, .. })) = sent else {
                continue;
            };
            let is_misaddressed = record.partition.is_some_and(|chosen| chosen >= partitions);
            if never_stored(&error) && !is_misaddressed
                || error.rdkafka_error_code() == Some(Code::Fatal)
            {
                gate.partitions = None;
                gate.held.push_front((Record { headers, ..record }, write));
            } else {
                self.fail(*write, &error);
            }
        }
    }

    /// Finds or creates the topic, and lets its held records through or fails them.
    async fn open(self: Arc<Self>, topic: Arc<Topic>) {
        let started = Instant::now();
        loop {
            let found = self.unblock({
                let topic = Arc::clone(&topic);
                move |broker| broker.find_or_create(&topic)
            });
            let found = found.await;
            if self.conclude_opening(&topic, found, started) {
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn find_or_create(&self, topic: &Topic) -> Result<i32> {
        let producer = self.producer()?;
        let count = match producer.partitions(&topic.name)? {
            Some(count) => count,
            None => self.create_for_writing(topic, &producer)?,
        };
        self.await_leaders(&topic.name, count);
        Ok(count)
    }

    fn create_for_writing(&self, topic: &Topic, producer: &Producer) -> Result<i32> {
        if let Place::Requests(subject, target) = &topic.place {
            let who = target.as_deref().unwrap_or("any service");
            let why = format_args!("{subject} is not served by {who}");
            return Err(Error::new(ErrorKind::NotFound, why));
        }
        self.ensure(std::slice::from_ref(&topic.place))?;
        producer
            .partitions(&topic.name)?
            .ok_or_else(|| client::unavailable("find a new topic", &topic.name))
    }

    /// Returns whether no record is held any more.
    fn conclude_opening(&self, topic: &Topic, found: Result<i32>, started: Instant) -> bool {
        let mut gate = topic.gate.lock();
        gate.held.retain(|(_, write)| write.is_awaited());
        let refusal = match found {
            Ok(count) => {
                (gate.partitions, gate.was_open) = (Some(count), true);
                self.pass(topic, &mut gate);
                None
            }
            Err(error) => match error.kind() {
                ErrorKind::Unavailable => None,
                ErrorKind::NotFound if gate.was_open && started.elapsed() < RESPONDER_RETURNS => {
                    None
                }
                ErrorKind::NotFound | ErrorKind::Shutdown => Some(error),
                _ => Some(Error::new(ErrorKind::PublishFailed, error.message())),
            },
        };
        if let Some(refusal) = refusal {
            gate.held.drain(..).for_each(|(_, write)| write.end(Err(refusal.clone())));
            // Names that lead nowhere must not pile up.
            self.writer.topics.write().remove(&topic.place);
        }
        gate.is_opening = !gate.held.is_empty();
        !gate.is_opening
    }

    fn fail(&self, write: Write, error: &KafkaError) {
        let failure = match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge) => {
                let why = format_args!("the message is over the limit of {}", write.topic.name);
                Error::new(ErrorKind::TooLarge, why)
            }
            _ => self.failure(&write.topic, write.began, error),
        };
        write.end(Err(failure));
    }

    /// Writes that were under way together share one error, so that the breaker counts them once.
    fn failure(&self, topic: &Topic, began: Instant, why: impl Display) -> Error {
        let mut last = self.writer.last_failure.lock();
        if let Some((_, error)) = last.as_ref().filter(|(failed, _)| began <= *failed) {
            return error.clone();
        }
        let why = format_args!("Kafka did not confirm a write to {}: {why}", topic.name);
        last.insert((Instant::now(), Error::new(ErrorKind::PublishFailed, why))).1.clone()
    }
}

fn never_stored(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition)
    )
}
