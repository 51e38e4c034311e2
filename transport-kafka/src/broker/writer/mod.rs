//! Writing records in order, through topics that have yet to be created or have vanished.

mod opening;
mod partitioner;
mod producer;
mod reports;
mod topic;

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use postroad_core::{Error, ErrorKind, Result, Settings};
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::BaseRecord,
};
use tokio::{sync::oneshot, time::timeout_at};

use super::Broker;
use crate::{names::Place, record::Record};
use producer::Producer;
use topic::{Topic, TopicState, Write};

/// Kafka gives up on a silent node after 9 s, and may first have to elect a controller.
const FAILOVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Writer {
    producer: RwLock<Option<Arc<Producer>>>,
    /// [`Broker::losses`] when the producer was made.
    losses_seen: AtomicU64,
    topics: RwLock<HashMap<Place, Arc<Topic>>>,
    last_failure: Mutex<Option<(Instant, Error)>>,
    /// When a review last found that a write had been confirmed.
    confirmed_at: Mutex<Option<Instant>>,
}

impl Broker {
    /// Gives `record` its place in the order of writes now, without blocking. The future gives its offset.
    pub fn write(
        self: &Arc<Self>,
        place: Place,
        record: Record,
    ) -> impl Future<Output = Result<i64>> + use<> {
        let topic = self.find_or_add_topic(place);
        topic.begun.fetch_add(1, Relaxed);
        let (outcome, mut confirmed) = oneshot::channel();
        let began = Instant::now();

        let mut state = topic.state.lock();
        let number = state.next_number;
        state.next_number += 1;
        let write = Write { topic: Arc::clone(&topic), number, began, outcome: Some(outcome) };
        state.queued.push_back((record, Box::new(write)));
        self.send_queued(&topic, &mut state);
        self.open_if_queued(&topic, state);

        let broker = Arc::clone(self);
        async move {
            let mut limit = broker.identity.settings.publish_timeout;
            let mut answer = timeout_at((began + limit).into(), &mut confirmed).await;
            if answer.is_err() && broker.cluster.has_answered_within(limit / 2) {
                limit = broker.failover_timeout();
                answer = timeout_at((began + limit).into(), confirmed).await;
            }
            match answer {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(broker.no_answer(&topic, began, "the producer has closed")),
                Err(_) => {
                    Err(broker.no_answer(&topic, began, format_args!("no answer in {limit:?}")))
                }
            }
        }
    }

    /// How long to wait for a node that the rest of the cluster may be replacing. It does not block.
    ///
    /// An app that has lowered its publish timeout prefers to fail quickly.
    pub fn failover_timeout(&self) -> Duration {
        let timeout = self.identity.settings.publish_timeout;
        let is_lowered = timeout < Settings::default().publish_timeout;
        if self.cluster.has_several_nodes() && !is_lowered {
            timeout.max(FAILOVER)
        } else {
            timeout
        }
    }

    fn find_or_add_topic(&self, place: Place) -> Arc<Topic> {
        if let Some(topic) = self.writer.topics.read().get(&place) {
            return Arc::clone(topic);
        }
        let topic = Topic::new(self.format.topic(&place), place.clone());
        Arc::clone(self.writer.topics.write().entry(place).or_insert(Arc::new(topic)))
    }

    /// Starts the task that opens the topic, if records are queued and that task is not running.
    fn open_if_queued(self: &Arc<Self>, topic: &Arc<Topic>, mut state: MutexGuard<'_, TopicState>) {
        if !state.queued.is_empty() && !state.is_opening {
            state.is_opening = true;
            drop(state);
            self.spawn_task("opening a Kafka topic", Arc::clone(self).open(Arc::clone(topic)));
        }
    }

    /// Hands queued records to the producer while the topic is open.
    fn send_queued(&self, topic: &Topic, state: &mut TopicState) {
        let producer = self.writer.producer.read();
        let Some(producer) = &*producer else { return state.queued.clear() };
        state.destination.take_if(|destination| destination.generation != producer.generation);
        while let Some(destination) = state.destination
            && let Some((mut record, write)) = state.queued.pop_front()
        {
            state.note_load(topic, write.began);
            let batches = state.should_batch(topic, &record, write.began);
            let partition = match (record.partition, &record.key) {
                (None, None) => {
                    let size = record.payload.as_ref().map_or(0, |payload| payload.len());
                    let run = topic.longest_run(batches);
                    let partitioner = state.partitioners.entry(record.subject.clone()).or_default();
                    let turn =
                        partitioner.count_record(write.began, size, run, topic.in_flight() > 1);
                    Some((turn % destination.partitions.unsigned_abs()) as i32)
                }
                (chosen, _) => chosen,
            };
            topic.in_producer.fetch_add(1, SeqCst);
            let sent = producer.client(destination.batch_size, batches).send(BaseRecord {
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
            topic.in_producer.fetch_sub(1, SeqCst);
            let is_misaddressed =
                record.partition.is_some_and(|chosen| chosen >= destination.partitions);
            if is_topic_unknown(&error) && !is_misaddressed
                || error.rdkafka_error_code() == Some(Code::Fatal)
            {
                topic.take_back(state, Record { headers, ..record }, write);
            } else {
                self.fail(state, *write, &error);
            }
        }
    }

    fn fail(&self, state: &mut TopicState, write: Write, error: &KafkaError) {
        let topic = &write.topic;
        let failure = match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
                let why = format_args!("the message is over the limit of {}", topic.name);
                Error::new(ErrorKind::TooLarge, why).with_source(error.clone())
            }
            Some(Code::TopicAuthorizationFailed) => {
                // The producer remembers the refusal until it is made to ask about the topic again.
                state.destination = None;
                refusal(topic, error)
            }
            Some(Code::InvalidRecord | Code::InvalidTimestamp | Code::PolicyViolation) => {
                refusal(topic, error)
            }
            _ => self
                .note_failure(write.began, || unconfirmed(topic, error).with_source(error.clone())),
        };
        write.end(Err(failure));
    }

    fn no_answer(&self, topic: &Topic, began: Instant, why: impl Display) -> Error {
        self.note_failure(began, || unconfirmed(topic, why))
    }

    /// Makes the error of a write that was not confirmed. If other writes are being confirmed, the
    /// error is confined to this one. Otherwise all writes that were in flight together get the same
    /// error, so that the circuit breaker counts them as one failure.
    fn note_failure(&self, began: Instant, describe: impl FnOnce() -> Error) -> Error {
        let lately = self.identity.settings.publish_timeout / 2;
        if self.writer.confirmed_at.lock().is_some_and(|at| at > began && at.elapsed() < lately) {
            return describe().confined();
        }
        let mut last = self.writer.last_failure.lock();
        if let Some((_, error)) = last.as_ref().filter(|(failed, _)| began <= *failed) {
            return error.clone();
        }
        last.insert((Instant::now(), describe())).1.clone()
    }
}

fn unconfirmed(topic: &Topic, why: impl Display) -> Error {
    let why = format_args!("Kafka did not confirm a write to {}: {why}", topic.name);
    Error::new(ErrorKind::PublishFailed, why)
}

/// The error of a write that cannot be stored without breaking the order of its key.
fn overtaken(topic: &Topic) -> Error {
    unconfirmed(topic, "a later one overtook it").confined()
}

fn refusal(topic: &Topic, cause: &KafkaError) -> Error {
    let why = format_args!("Kafka refused a write to {}: {cause}", topic.name);
    Error::new(ErrorKind::PublishFailed, why).with_source(cause.clone()).confined()
}

fn is_topic_unknown(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition)
    )
}
