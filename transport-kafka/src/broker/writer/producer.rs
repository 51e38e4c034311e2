//! The producers: their confirmations, and replacing them when they can no longer be trusted.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use postroad_core::{Error, ErrorKind, Result};
use rdkafka::{
    ClientContext, Message,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};

use super::{Broker, Flow, Topic, Write, never_stored};
use crate::{
    broker::topics::partitions,
    client::{self, Role},
    names::Place,
    threads::Detached,
    wire::Record,
};

/// librdkafka sleeps in whole milliseconds, but a record that comes after this time wakes it.
const LINGER: Duration = Duration::from_micros(500);

type Client = Detached<ThreadedProducer<Reports>>;

/// Two clients, because a client's linger is fixed. With none, a crowd of records makes many small
/// requests, and librdkafka's thread spins while records wait behind those in flight.
pub(super) struct Producer {
    pub prompt: Client,
    pub batching: Client,
}

impl Producer {
    /// Asking through each client also brings its own view up to date.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        let prompt = partitions(self.prompt.client(), topic)?;
        Ok(prompt.min(partitions(self.batching.client(), topic)?))
    }

    fn is_dead(&self) -> bool {
        [&self.prompt, &self.batching].iter().any(|one| one.client().fatal_error().is_some())
    }
}

impl Broker {
    pub(super) fn producer(&self) -> Result<Arc<Producer>> {
        let producer = self.writer.producer.read().clone();
        producer.ok_or_else(|| Error::new(ErrorKind::Shutdown, "the transport has closed"))
    }

    /// The old producer is dropped, which reports its unsent records as purged.
    pub fn replace_producer(self: &Arc<Self>) -> Result<()> {
        self.writer.losses_seen.store(self.losses(), Relaxed);
        let create = |linger| {
            let (role, reports) = (Role::Producer { linger }, Reports(Arc::downgrade(self)));
            client::create(&self.config, &self.identity.settings, role, reports).map(Detached::new)
        };
        let new = Producer { prompt: create(Duration::ZERO)?, batching: create(LINGER)? };
        self.known_topics().iter().for_each(|topic| topic.gate.lock().partitions = None);
        *self.writer.producer.write() = Some(Arc::new(new));
        Ok(())
    }

    fn known_topics(&self) -> Vec<Arc<Topic>> {
        self.writer.topics.read().values().cloned().collect()
    }

    pub fn forget_topics(&self, names: &[&str]) {
        self.writer.topics.write().retain(|_, topic| !names.contains(&topic.name.as_str()));
    }

    /// Looks into writes that are stuck, and replaces a producer that cannot be trusted.
    pub fn review_writes(self: &Arc<Self>, after_outage: bool) {
        let topics = self.known_topics();
        let is_stuck = |topic: &&Arc<Topic>| {
            let Flow { begun, ended } = &topic.flow;
            ended.load(Relaxed) < topic.reviewed.swap(begun.load(Relaxed), Relaxed)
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
        let is_dead = self.producer().is_ok_and(|producer| producer.is_dead());
        if (has_vanished || may_be_confused || is_outdated || is_dead)
            && let Err(error) = self.replace_producer()
        {
            tracing::warn!("could not replace the Kafka producer: {error}");
        }
    }

    /// Whether the producer reaches the broker.
    pub fn probe(&self) -> Result<()> {
        let producer = self.producer()?;
        let answer = producer
            .prompt
            .client()
            .fetch_metadata(Some(&self.wire.names.ping()), client::LOOKUP_TIMEOUT);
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

/// Receives the producer's confirmations.
pub(super) struct Reports(Weak<Broker>);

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
