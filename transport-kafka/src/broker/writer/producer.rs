//! The producers, and replacing them when they can no longer be trusted.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use postroad_core::{Error, ErrorKind, Result};
use rdkafka::producer::{Producer as _, PurgeConfig, ThreadedProducer};

use super::{Broker, FAILOVER, reports::Reports, topic::Topic};
use crate::{
    broker::topics::partitions,
    client::{self, Role},
    names::Place,
    threads::Detached,
};

/// librdkafka sleeps in whole milliseconds, but a record that comes after this time wakes it.
const LINGER: Duration = Duration::from_micros(500);
const PURGE_INTERVAL: Duration = Duration::from_millis(20);

type Client = Detached<ThreadedProducer<Reports>>;

/// A producer has several clients, because a client's linger and batch size are fixed.
pub(super) struct Producer {
    /// Goes up with each replacement.
    pub generation: u64,
    /// It sends each record at once.
    prompt: Client,
    /// With no linger, a high load makes many small requests, and librdkafka's thread spins
    /// while records wait behind those in flight.
    batching: Client,
    /// For topics with a low size limit. The one at index `n` makes batches of up to 2ⁿ bytes.
    small: [OnceLock<Client>; usize::BITS as usize],
}

impl Producer {
    pub fn client(&self, batch_size: Option<usize>, batches: bool) -> &Client {
        let usual = if batches { &self.batching } else { &self.prompt };
        batch_size.and_then(|size| self.small[size.ilog2() as usize].get()).unwrap_or(usual)
    }

    /// Makes the client for batches of `size`, a power of two, and has it look `topic` up.
    pub fn prepare_small_batches(
        &self,
        broker: &Arc<Broker>,
        size: usize,
        topic: &str,
    ) -> Result<()> {
        let slot = &self.small[size.ilog2() as usize];
        if slot.get().is_none() {
            // If another topic was quicker, its client does as well.
            let _ = slot.set(broker.new_client(LINGER, size)?);
        }
        partitions(self.client(Some(size), true).client(), topic).map(drop)
    }

    /// Asking through each client also brings its own view up to date.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        let prompt = partitions(self.prompt.client(), topic)?;
        Ok(prompt.min(partitions(self.batching.client(), topic)?))
    }

    fn clients(&self) -> impl Iterator<Item = &Client> {
        [&self.prompt, &self.batching]
            .into_iter()
            .chain(self.small.iter().filter_map(OnceLock::get))
    }

    fn is_dead(&self) -> bool {
        self.clients().any(|one| one.client().fatal_error().is_some())
    }

    /// Gives back the records that wait here, and waits for the answers to those that were sent.
    /// One that was sent and then purged could be stored after its successors.
    fn retire(&self, broker: &Broker) {
        while self.clients().any(|one| one.in_flight_count() > 0) && !broker.closed.is_cancelled() {
            self.clients().for_each(|one| one.purge(PurgeConfig::default().queue()));
            std::thread::sleep(PURGE_INTERVAL);
        }
    }
}

impl Broker {
    pub(super) fn producer(&self) -> Result<Arc<Producer>> {
        let producer = self.writer.producer.read().clone();
        producer.ok_or_else(|| Error::new(ErrorKind::Shutdown, "the transport has closed"))
    }

    fn new_client(self: &Arc<Self>, linger: Duration, batch_size: usize) -> Result<Client> {
        let role = Role::Producer { linger, batch_size, timeout: self.failover_timeout() };
        let supervisor = self.identity.supervisor.clone();
        let reports = Reports { broker: Arc::downgrade(self), supervisor, batch_size };
        self.client(role, reports).map(Detached::new)
    }

    /// Each topic moves to the new producer once the old one has reported on all of its records.
    pub fn replace_producer(self: &Arc<Self>) -> Result<()> {
        self.writer.losses_seen.store(self.losses(), Relaxed);
        let new = Producer {
            generation: self.producer().map_or(0, |old| old.generation + 1),
            prompt: self.new_client(Duration::ZERO, self.config.batch_size())?,
            batching: self.new_client(LINGER, self.config.batch_size())?,
            small: std::array::from_fn(|_| OnceLock::new()),
        };
        let mut current = self.writer.producer.write();
        if self.closed.is_cancelled() {
            return Ok(());
        }
        let Some(old) = current.replace(Arc::new(new)) else { return Ok(()) };
        drop(current);
        let broker = Arc::clone(self);
        self.spawn_thread("kafka-retire", move || old.retire(&broker))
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
        for topic in &topics {
            if topic.has_confirmed.swap(false, Relaxed) {
                *self.writer.confirmed_at.lock() = Some(Instant::now());
            }
        }
        let stuck: Vec<_> = topics.iter().filter(|topic| topic.is_stuck()).collect();
        topics.iter().for_each(|topic| topic.mark_reviewed());
        // Only one topic is looked into in each round, because the next ping waits for this thread.
        let has_vanished = fastrand::choice(stuck).is_some_and(|topic| self.look_into(topic));
        // A broker that came back empty gives our producer's id to another, and then takes the
        // records of one for the other's duplicates. A new producer has a new id, and costs
        // nothing while no write is in flight.
        let may_be_confused = after_outage && topics.iter().all(|topic| topic.in_flight() == 0);
        let is_outdated = self.writer.losses_seen.load(Relaxed) != self.losses();
        let is_dead = self.producer().is_ok_and(|producer| producer.is_dead());
        if (has_vanished || may_be_confused || is_outdated || is_dead)
            && let Err(error) = self.replace_producer()
        {
            tracing::warn!("could not replace the Kafka producer: {error}");
        }
    }

    /// Finds out why the writes to `topic` are stuck. Returns whether it has vanished.
    fn look_into(&self, topic: &Topic) -> bool {
        if self.has_vanished(&topic.name) {
            // The topic of a single subject may be deleted when it is idle.
            if !matches!(topic.place, Place::Requests(..) | Place::ExistingRequests(..)) {
                self.report_loss(&format!("the topic {} is gone", topic.name));
            }
            return true;
        }
        // A client waits for a frozen node until it hears that the node has left the cluster. It is
        // not asked otherwise, as a question that timed out would end a slow transfer before it.
        if self.cluster.have_nodes_changed_within(FAILOVER)
            && let Ok(producer) = self.producer()
        {
            producer.clients().for_each(|one| _ = partitions(one.client(), &topic.name));
        }
        false
    }

    /// Whether the producer reaches the broker.
    pub fn probe(&self) -> Result<()> {
        let producer = self.producer()?;
        let answer = producer
            .prompt
            .client()
            .fetch_metadata(Some(&self.format.names().ping()), client::LOOKUP_TIMEOUT);
        answer.map(drop).map_err(|why| client::unavailable("reach Kafka", why))
    }

    /// Waits until no write is in flight.
    pub async fn flush(&self) {
        while self.known_topics().iter().any(|topic| topic.in_flight() > 0) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Ends every loop and fails what is still unwritten. It does not block.
    pub fn close(&self) {
        self.closed.cancel();
        self.writer.producer.write().take();
        // A queued record and its topic refer to each other, so neither would be freed.
        self.known_topics().iter().for_each(|topic| topic.state.lock().queued.clear());
    }
}
