//! A writer's loop: one write to Redis at a time, and again for what did not get through.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures::future::join_all;
use postroad_core::{Error, ErrorKind, Result};
use redis::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Place, Queue, Write, Writers, pack::Parcel};
use crate::{
    connection::{Fault, PATIENCE, Purpose, Slot, parse},
    hub::Hub,
    names::Family,
    wire::Batch,
};

/// From this round trip on, a burst is worth waiting for: what misses a write waits a whole trip.
const FAR: Duration = Duration::from_micros(400);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Writer {
    pub hub: Arc<Hub>,
    queue: fn(&Writers) -> &Queue,
    /// The writes under way, oldest first.
    pub round: Vec<Write>,
    /// The families that exist, with their shard counts, which are 0 until a key needs them.
    pub families: HashMap<Family, u16>,
    /// The request streams that have taken a write.
    pub served: HashSet<Place>,
    pub batch: Batch,
    pub last_fault: Option<String>,
    pub has_made_room: bool,
}

pub(super) async fn keep_writing(hub: Arc<Hub>, queue: fn(&Writers) -> &Queue) {
    let (round, families, served, batch) = Default::default();
    let mut writer = Writer {
        hub: Arc::clone(&hub),
        queue,
        round,
        families,
        served,
        batch,
        last_fault: None,
        has_made_room: false,
    };
    let queue = queue(&hub.writers);
    loop {
        let round_trip = hub.round_trip.lock().unwrap_or_default();
        if round_trip >= FAR {
            queue.gather(round_trip / 8).await;
        }
        queue.fill(&mut writer.round);
        if writer.round.is_empty() {
            queue.arrival.notified().await;
            continue;
        }
        writer.write_round().await;
        if writer.round.len() > 1 && writer.is_for_events() {
            // Their senders are awake. Were the first to write alone, the rest would wait a round trip.
            tokio::task::yield_now().await;
        }
        writer.round.retain(|write| !write.has_ended);
        if writer.round.is_empty() {
            (writer.last_fault, writer.has_made_room) = (None, false);
        } else {
            writer.meanwhile_expire(sleep(RETRY_PAUSE)).await;
            writer.round.retain(|write| !write.has_ended && !write.is_abandoned(&hub));
        }
    }
}

impl Writer {
    async fn write_round(&mut self) {
        let hub = Arc::clone(&self.hub);
        self.create_missing_families(&hub).await;
        let parcels = self.pack();
        let sends =
            parcels.iter().map(|(&slot, parcel)| send(&hub, slot, parcel, self.replicas_needed()));
        let sends = join_all(sends);
        let outcomes = self.meanwhile_expire(sends).await;
        let mut is_memory_full = false;
        for (parcel, outcome) in parcels.values().zip(outcomes) {
            is_memory_full |= self.conclude(parcel, outcome);
        }
        if is_memory_full {
            self.has_made_room = true;
            self.meanwhile_expire(Box::pin(hub.trimmer.trim_everything(&hub))).await;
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
        let queue = (self.queue)(&self.hub.writers);
        loop {
            let oldest = self.round.iter().find(|write| !write.has_ended);
            let next = oldest.map_or_else(|| Instant::now() + RETRY_PAUSE, |write| write.expires);
            tokio::select! {
                biased;
                result = &mut work => return result,
                () = sleep_until(next) => {}
            }
            let (now, limit) = (Instant::now(), self.hub.identity.settings.publish_timeout);
            let cause = self.last_fault.as_deref().unwrap_or("it does not answer");
            let error =
                failed(format_args!("Redis did not confirm the write within {limit:?}: {cause}"));
            for write in self.round.iter_mut().chain(&mut queue.take_expired(now)) {
                if write.expires <= now {
                    write.end(&self.hub, Err(error.clone()));
                }
            }
        }
    }
}

/// The outer error is for entries that were written, but not to enough replicas.
async fn send(
    hub: &Hub,
    slot: Slot,
    parcel: &Parcel,
    replicas: u16,
) -> Result<Result<Vec<Value>, Fault>> {
    if replicas == 0 {
        return Ok(hub.servers.run(slot, &parcel.pipeline).await);
    }
    let limit = hub.identity.settings.publish_timeout / 2 + PATIENCE;
    let replies = hub.servers.run_for(Purpose::Waiting, slot, &parcel.pipeline, limit).await;
    match replies.as_ref().ok().and_then(|replies| replies.last()).cloned().map(parse::<u16>) {
        Some(Ok(reached)) if reached < replicas => Err(failed(format_args!(
            "only {reached} of {replicas} Redis replicas confirmed the write"
        ))),
        Some(Err(fault)) => Ok(Err(fault)),
        _ => Ok(replies),
    }
}

pub(super) fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PublishFailed, cause)
}
