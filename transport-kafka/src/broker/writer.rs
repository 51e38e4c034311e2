//! Writing records in order, through topics that have yet to be created or have vanished.

use std::{
    collections::VecDeque,
    fmt::Display,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use postroad_core::{Error, ErrorKind, Result, SmolStr};
use rdkafka::{
    ClientContext, Message,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};
use tokio::sync::oneshot;

use super::{Broker, topics::partitions};
use crate::{
    client::{self, Role},
    names::Place,
    threads::Detached,
    wire::Record,
};

/// How long a subject that was served before may take to get its topic back.
const RESPONDER_RETURNS: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);
/// The most records with no key that go to one partition in a row.
const LONGEST_RUN: u64 = 256;

type Producer = Detached<ThreadedProducer<Reports>>;

#[derive(Default)]
pub(super) struct Writer {
    producer: RwLock<Option<Arc<Producer>>>,
    /// [`Broker::losses`] when the producer was made.
    losses_seen: AtomicU64,
    topics: RwLock<HashMap<Place, Arc<Topic>>>,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

struct Topic {
    name: SmolStr,
    place: Place,
    gate: Mutex<Gate>,
    /// Writes that have begun, and that have ended either way.
    begun: AtomicU64,
    ended: AtomicU64,
    /// `begun` at the last review: if fewer have ended by the next, writes are stuck.
    reviewed: AtomicU64,
}

#[derive(Default)]
struct Gate {
    /// `None` until the topic is known to exist. Records are held till then, and a task opens it.
    partitions: Option<i32>,
    held: VecDeque<(Record, Box<Write>)>,
    is_opening: bool,
    was_open: bool,
    /// Picks the partition of records with no key.
    turn: u32,
    run: u64,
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
        self.topic.ended.fetch_add(1, Relaxed);
    }
}

impl Topic {
    fn under_way(&self) -> u64 {
        self.begun.load(Relaxed).saturating_sub(self.ended.load(Relaxed))
    }

    fn is_for_requests(&self) -> bool {
        matches!(self.place, Place::Requests(..))
    }
}

impl Gate {
    /// Lone records take the partitions in turn. Under load they come in runs, which make batches.
    fn next_partition(&mut self, partitions: i32, under_way: u64) -> i32 {
        self.run += 1;
        if self.run > (under_way / 2).min(LONGEST_RUN) {
            (self.turn, self.run) = (self.turn.wrapping_add(1), 1);
        }
        (self.turn % partitions.unsigned_abs()) as i32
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
        topic.begun.fetch_add(1, Relaxed);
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
        // Processes that send one record each must not all pick one partition.
        let gate = Mutex::new(Gate { turn: fastrand::u32(..), ..Gate::default() });
        let (begun, ended, reviewed) = Default::default();
        let topic = Topic { name, place: place.clone(), gate, begun, ended, reviewed };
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
            let partition = match (record.partition, &record.key) {
                (None, None) => Some(gate.next_partition(partitions, topic.under_way())),
                (chosen, _) => chosen,
            };
            let sent = producer.send(BaseRecord {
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
        // Asking through the producer also brings its own view up to date.
        let producer = self.producer()?;
        let count = match partitions(producer.client(), &topic.name)? {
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
        partitions(producer.client(), &topic.name)?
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

    fn producer(&self) -> Result<Arc<Producer>> {
        let producer = self.writer.producer.read().clone();
        producer.ok_or_else(|| Error::new(ErrorKind::Shutdown, "the transport has closed"))
    }

    /// The old producer is dropped, which reports its unsent records as purged.
    pub(super) fn replace_producer(self: &Arc<Self>) -> Result<()> {
        self.writer.losses_seen.store(self.losses(), Relaxed);
        let reports = Reports(Arc::downgrade(self));
        let new = client::create(&self.config, &self.identity.settings, Role::Producer, reports)?;
        self.known_topics().iter().for_each(|topic| topic.gate.lock().partitions = None);
        *self.writer.producer.write() = Some(Arc::new(Detached::new(new)));
        Ok(())
    }

    fn known_topics(&self) -> Vec<Arc<Topic>> {
        self.writer.topics.read().values().cloned().collect()
    }

    pub(super) fn forget_topics(&self, names: &[&str]) {
        self.writer.topics.write().retain(|_, topic| !names.contains(&topic.name.as_str()));
    }

    /// Looks into writes that are stuck, and replaces a producer that cannot be trusted.
    pub(super) fn review_writes(self: &Arc<Self>, after_outage: bool) {
        let topics = self.known_topics();
        let is_stuck = |topic: &&Arc<Topic>| {
            topic.ended.load(Relaxed) < topic.reviewed.swap(topic.begun.load(Relaxed), Relaxed)
                && topic.gate.lock().partitions.is_some()
        };
        let stuck: Vec<_> = topics.iter().filter(is_stuck).collect();
        // One a round, since the leases wait for this thread.
        let has_vanished = fastrand::choice(stuck)
            .filter(|topic| matches!(self.partitions(&topic.name), Ok(None)))
            .inspect(|topic| self.report_loss(&format!("the topic {} is gone", topic.name)))
            .is_some();
        // A broker that came back empty gives our producer's id to another, and then takes the
        // records of one for the other's duplicates. While nothing is under way a new id is free.
        let may_be_confused = after_outage && topics.iter().all(|topic| topic.under_way() == 0);
        let is_outdated = self.writer.losses_seen.load(Relaxed) != self.losses();
        let is_dead = self.producer().is_ok_and(|p| p.client().fatal_error().is_some());
        if (has_vanished || may_be_confused || is_outdated || is_dead)
            && let Err(error) = self.replace_producer()
        {
            tracing::warn!("could not replace the Kafka producer: {error}");
        }
    }

    /// Whether the producer reaches the broker.
    pub fn probe(&self) -> Result<()> {
        let producer = self.producer()?;
        let answer =
            producer.client().fetch_metadata(Some(&self.wire.names.ping()), client::LOOKUP_TIMEOUT);
        answer.map(drop).map_err(|why| client::unavailable("reach Kafka", why))
    }

    /// Waits until no write is under way.
    pub async fn flush(&self) {
        while self.known_topics().iter().any(|topic| topic.under_way() > 0) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Ends every loop and fails what is still unwritten. It does not block.
    pub fn close(&self) {
        self.closed.cancel();
        self.writer.producer.write().take();
        // Held records refer to their topic.
        self.known_topics().iter().for_each(|topic| topic.gate.lock().held.clear());
    }
}

fn never_stored(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition)
    )
}

/// Receives the producer's confirmations.
struct Reports(Weak<Broker>);

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", "{facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", "{error}: {reason}");
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Box<Write>;

    fn delivery(&self, result: &DeliveryResult<'_>, write: Box<Write>) {
        let (error, message) = match result {
            // librdkafka takes a later batch's success as proof of this one's. But a partition that
            // has yet to hear from a producer accepts any batch, even if it refused the one before.
            Ok(message) if message.offset() < 0 => {
                let Some(broker) = self.0.upgrade() else { return };
                let failure = broker.failure(&write.topic, write.began, "a later one overtook it");
                return write.end(Err(failure));
            }
            Ok(message) => {
                if matches!(write.topic.place, Place::Requests(..) | Place::Routes(_))
                    && let rdkafka::Timestamp::LogAppendTime(millis) = message.timestamp()
                    && let Some(broker) = self.0.upgrade()
                {
                    broker.clock.observe(millis, write.began.elapsed());
                }
                return write.end(Ok(message.offset()));
            }
            Err(failed) => failed,
        };
        let Some(broker) = self.0.upgrade() else { return };
        // A purged record may have been stored, and a request is never sent twice.
        let was_purged =
            matches!(error.rdkafka_error_code(), Some(Code::PurgeQueue | Code::PurgeInflight));
        let may_repeat = never_stored(error) || was_purged && !write.topic.is_for_requests();
        if !may_repeat || !write.is_awaited() || broker.closed.is_cancelled() {
            return broker.fail(*write, error);
        }
        let topic = Arc::clone(&write.topic);
        topic.gate.lock().partitions = None;
        broker.submit(&topic, Record::copy_of(message), write);
    }
}
