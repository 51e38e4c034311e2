//! A writer's loop. A round is one round trip to Redis, and what does not get through joins the next.

use std::{fmt::Display, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use postroad_core::{Error, ErrorKind};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    barrier::Scope,
    queue::Queue,
    write::{Destination, Failure, Write},
};
use crate::{
    connection::Fault, names::Topic, shared::Shared, slot::Slot, upkeep::Upkeep, wire::Batch,
};

/// When a round trip takes this long, the writer waits a moment for the rest of a burst. A message
/// that just misses a round would otherwise wait for a whole round trip.
const LONG_ROUND_TRIP: Duration = Duration::from_micros(400);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The task that empties one queue.
pub(super) struct Writer {
    pub shared: Arc<Shared>,
    pub upkeep: Arc<Upkeep>,
    slot: Slot,
    pub queue: Arc<Queue>,
    /// The writes in flight, oldest first.
    pub round: Vec<Write>,
    /// The topics that exist, with their shard counts, which are 0 until a key needs them.
    pub topics: HashMap<Topic, u16>,
    /// The request streams that have taken a write.
    pub served: HashSet<Destination>,
    /// A buffer that every entry uses in turn.
    pub batch: Batch,
    pub last_fault: Option<Fault>,
    /// Whether Redis was full, and has been trimmed for the writes in flight.
    pub has_made_room: bool,
}

impl Writer {
    pub fn new(upkeep: Arc<Upkeep>, slot: Slot, queue: Arc<Queue>) -> Self {
        Self {
            shared: Arc::clone(&upkeep.shared),
            upkeep,
            slot,
            queue,
            round: Vec::new(),
            topics: HashMap::default(),
            served: HashSet::default(),
            batch: Batch::default(),
            last_fault: None,
            has_made_room: false,
        }
    }

    pub async fn keep_writing(mut self) {
        loop {
            let round_trip = self.shared.latency.round_trip();
            if round_trip >= LONG_ROUND_TRIP {
                self.queue.gather(round_trip / 8).await;
            }
            self.queue.fill(&mut self.round);
            if self.round.is_empty() {
                // A cluster can have thousands of writers, so idle ones keep no buffers.
                if self.shared.servers.is_cluster() {
                    self.round = Vec::new();
                    self.batch = Batch::default();
                }
                self.queue.arrival.notified().await;
                continue;
            }
            self.write_round().await;
            if self.round.len() > 1 && self.is_for_events() {
                // The senders of these events have just been woken, and are likely to emit again.
                // Letting them all run first puts their next events into one round.
                tokio::task::yield_now().await;
            }
            self.round.retain(|write| !write.has_ended);
            if !self.round.is_empty() {
                self.expire_during(sleep(RETRY_PAUSE)).await;
                self.round.retain(|write| !write.has_ended && !write.is_abandoned(&self.shared));
            }
            if self.round.is_empty() {
                self.last_fault = None;
                self.has_made_room = false;
            }
        }
    }

    async fn write_round(&mut self) {
        let upkeep = Arc::clone(&self.upkeep);
        self.create_missing_topics(&upkeep).await;
        let pipeline = self.pack();
        let sent = pipeline.send(&upkeep.shared, self.slot, self.replicas_needed());
        let outcome = self.expire_during(sent).await;
        if self.conclude(&pipeline, outcome) {
            self.has_made_room = true;
            self.expire_during(Box::pin(upkeep.trimmer.make_room(self.slot))).await;
        }
    }

    fn is_for_events(&self) -> bool {
        matches!(self.round.first(), Some(Write { destination: Destination::Events(_), .. }))
    }

    pub fn replicas_needed(&self) -> u16 {
        if self.is_for_events() { self.shared.config.wait_for_replicas } else { 0 }
    }

    /// Awaits `work`, and fails each write whose publish timeout ends in that time.
    pub async fn expire_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            let oldest = self.round.iter().find(|write| !write.has_ended);
            let next = oldest.map_or_else(|| Instant::now() + RETRY_PAUSE, |write| write.expires);
            tokio::select! {
                biased;
                result = &mut work => return result,
                () = sleep_until(next) => self.expire(),
            }
        }
    }

    fn expire(&mut self) {
        let (now, limit) = (Instant::now(), self.shared.identity.settings.publish_timeout);
        self.round.extend(self.queue.take_expired(now));
        let is_expired = |write: &Write| !write.has_ended && write.expires <= now;
        let expired =
            Vec::from_iter((0..self.round.len()).filter(|&at| is_expired(&self.round[at])));
        if !expired.is_empty() {
            let unanswered = || Fault::Ambiguous("it does not answer".into());
            let fault = self.last_fault.clone().unwrap_or_else(unanswered);
            let why = format_args!("Redis did not confirm the write within {limit:?}: {fault}");
            self.fail(&expired, Scope::Key, self.failed(&fault, why));
        }
    }

    /// Ends the writes at these positions of the round, and the later events within their `scope`.
    pub fn fail(&mut self, positions: &[usize], scope: Scope, error: Error) {
        let failure = Failure::from(error);
        let until = Instant::now() + self.shared.identity.settings.publish_timeout;
        let mut state = self.queue.state.lock();
        for &position in positions {
            state.barriers.raise(&self.round[position], scope, &failure, until);
        }
        let is_stopped = |write: &Write| state.barriers.stopping(write).is_some();
        let stopped = (0..self.round.len()).filter(|&at| is_stopped(&self.round[at]));
        let stopped = Vec::from_iter(stopped);
        let mut queued = state.take_stopped();
        drop(state);
        for &position in positions.iter().chain(&stopped) {
            self.round[position].end(&self.shared, Err(failure.clone()));
        }
        queued.iter_mut().for_each(|write| write.end(&self.shared, Err(failure.clone())));
    }

    /// The error for a write that `fault` has ended.
    pub fn failed(&self, fault: &Fault, why: impl Display) -> Error {
        let error = fault.to_error(ErrorKind::PublishFailed, why);
        let is_confined = match fault.code() {
            Some("NOPERM" | "WRONGTYPE") => true,
            Some("CLUSTERDOWN") => false,
            _ => self.shared.servers.has_other_nodes_up(),
        };
        if is_confined { error.confined() } else { error }
    }
}
