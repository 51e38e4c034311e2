//! A writer's loop: one write to Redis at a time, and again for what did not get through.

use std::{fmt::Display, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use postroad_core::{Error, ErrorKind};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Place, Queue, Write,
    barrier::{Failure, Reach},
};
use crate::{
    connection::{Fault, Slot},
    hub::Hub,
    names::Family,
    wire::Batch,
};

/// From this round trip on, a burst is worth waiting for: what misses a write waits a whole trip.
const FAR: Duration = Duration::from_micros(400);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Writer {
    pub hub: Arc<Hub>,
    slot: Slot,
    queue: Arc<Queue>,
    /// The writes under way, oldest first.
    pub round: Vec<Write>,
    /// The families that exist, with their shard counts, which are 0 until a key needs them.
    pub families: HashMap<Family, u16>,
    /// The request streams that have taken a write.
    pub served: HashSet<Place>,
    pub batch: Batch,
    pub last_fault: Option<Fault>,
    pub has_made_room: bool,
}

pub(super) async fn keep_writing(hub: Arc<Hub>, slot: Slot, queue: Arc<Queue>) {
    let (round, families, served, batch) = Default::default();
    let mut writer = Writer {
        hub: Arc::clone(&hub),
        slot,
        queue: Arc::clone(&queue),
        round,
        families,
        served,
        batch,
        last_fault: None,
        has_made_room: false,
    };
    loop {
        let round_trip = hub.round_trip.lock().unwrap_or_default();
        if round_trip >= FAR {
            queue.gather(round_trip / 8).await;
        }
        queue.fill(&mut writer.round);
        if writer.round.is_empty() {
            // A cluster can have thousands of writers, so idle ones keep no buffers.
            if hub.servers.is_cluster() {
                (writer.round, writer.batch) = Default::default();
            }
            queue.arrival.notified().await;
            continue;
        }
        writer.write_round().await;
        if writer.round.len() > 1 && writer.is_for_events() {
            // Their senders are awake. Were the first to write alone, the rest would wait a round trip.
            tokio::task::yield_now().await;
        }
        writer.round.retain(|write| !write.has_ended);
        if !writer.round.is_empty() {
            writer.meanwhile_expire(sleep(RETRY_PAUSE)).await;
            writer.round.retain(|write| !write.has_ended && !write.is_abandoned(&hub));
        }
        if writer.round.is_empty() {
            (writer.last_fault, writer.has_made_room) = (None, false);
        }
    }
}

impl Writer {
    async fn write_round(&mut self) {
        let hub = Arc::clone(&self.hub);
        self.create_missing_families(&hub).await;
        let parcel = self.pack();
        let sent = parcel.send(&hub, self.slot, self.replicas_needed());
        let outcome = self.meanwhile_expire(sent).await;
        if self.conclude(&parcel, outcome) {
            self.has_made_room = true;
            self.meanwhile_expire(Box::pin(hub.trimmer.make_room(&hub, self.slot))).await;
        }
    }

    fn is_for_events(&self) -> bool {
        matches!(self.round.first(), Some(Write { place: Place::Events(_), .. }))
    }

    pub fn replicas_needed(&self) -> u16 {
        if self.is_for_events() { self.hub.config.wait_for_replicas } else { 0 }
    }

    /// Awaits `work`, and fails each write whose publish timeout ends in that time.
    pub async fn meanwhile_expire<T>(&mut self, work: impl Future<Output = T>) -> T {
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
        let (now, limit) = (Instant::now(), self.hub.identity.settings.publish_timeout);
        self.round.extend(self.queue.take_expired(now));
        let is_expired = |write: &Write| !write.has_ended && write.expires <= now;
        let expired =
            Vec::from_iter((0..self.round.len()).filter(|&at| is_expired(&self.round[at])));
        if !expired.is_empty() {
            let unanswered = || Fault::Ambiguous("it does not answer".into());
            let fault = self.last_fault.clone().unwrap_or_else(unanswered);
            let why = format_args!("Redis did not confirm the write within {limit:?}: {fault}");
            self.fail(&expired, Reach::Key, self.failed(&fault, why));
        }
    }

    /// Ends the writes at these positions of the round, and the later events within their `reach`.
    pub fn fail(&mut self, positions: &[usize], reach: Reach, error: Error) {
        let failure = Failure::from(error);
        let until = Instant::now() + self.hub.identity.settings.publish_timeout;
        let mut state = self.queue.state.lock();
        for &position in positions {
            state.barriers.raise(&self.round[position], reach, &failure, until);
        }
        let is_stopped = |write: &Write| state.barriers.stopping(write).is_some();
        let stopped = (0..self.round.len()).filter(|&at| is_stopped(&self.round[at]));
        let stopped = Vec::from_iter(stopped);
        let mut queued = state.take_stopped();
        drop(state);
        for &position in positions.iter().chain(&stopped) {
            self.round[position].end(&self.hub, Err(failure.clone()));
        }
        queued.iter_mut().for_each(|write| write.end(&self.hub, Err(failure.clone())));
    }

    /// The error for a write that `fault` has ended.
    pub fn failed(&self, fault: &Fault, why: impl Display) -> Error {
        let error = fault.to_error(ErrorKind::PublishFailed, why);
        let is_confined = match fault.code() {
            Some("NOPERM" | "WRONGTYPE") => true,
            Some("CLUSTERDOWN") => false,
            _ => self.hub.servers.has_other_nodes_up(),
        };
        if is_confined { error.confined() } else { error }
    }
}
