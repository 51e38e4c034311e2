//! What the lease manager and the readers of one slot share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{
    SmolStr,
    transport::{Feed, Lane},
};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    acks::Acknowledger,
    affinity::Affinity,
    plan::ReadPlan,
    stream::{LeasedStream, Source},
};
use crate::{clock::BrokerClock, shared::Shared, slot::Slot, upkeep::Upkeep, writer::Writers};

/// A slot has a reader of each kind, since one `XREADGROUP` can name only one group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReaderKind {
    Events,
    Shards,
    Requests,
}

impl ReaderKind {
    pub const ALL: [Self; 3] = [Self::Events, Self::Shards, Self::Requests];

    /// The reader of the source's streams that are no shards.
    pub fn of(source: &Source) -> Self {
        if source.topic.is_some() { Self::Events } else { Self::Requests }
    }
}

/// The streams of one reader, and the consumer name under which it reads them.
#[derive(Default)]
pub(super) struct ReaderAssignment {
    pub streams: watch::Sender<Arc<[Arc<LeasedStream>]>>,
    /// The last part of the consumer name. It rises when Redis may have given the consumer entries
    /// that the reader never saw. Those are then claimed from the old name, as if from a dead replica.
    epoch: AtomicU32,
    /// The first epoch of the present lease. What is pending under an earlier one may have run.
    lease_epoch: AtomicU32,
}

pub(super) struct SlotState {
    pub shared: Arc<Shared>,
    pub upkeep: Arc<Upkeep>,
    pub slot: Slot,
    pub feed: Feed,
    pub acks: Arc<Acknowledger>,
    pub affinity: Arc<Affinity>,
    /// The clock of the slot's server.
    pub clock: BrokerClock,
    pub renewal_interval: Duration,
    /// It brings the next renewal forward.
    pub renew_now: Notify,
    /// It wakes the reader of events when a format has room again.
    pub room_freed: Arc<Notify>,
    /// The sources that the lease manager has yet to take on.
    pub new_sources: Mutex<Vec<Source>>,
    writers: Arc<Writers>,
    request_group: SmolStr,
    assignments: [ReaderAssignment; 3],
}

impl SlotState {
    pub fn new(
        upkeep: Arc<Upkeep>,
        writers: Arc<Writers>,
        affinity: Arc<Affinity>,
        slot: Slot,
        feed: Feed,
        plan: &ReadPlan,
    ) -> Self {
        Self {
            shared: Arc::clone(&upkeep.shared),
            acks: Arc::new(Acknowledger::new(Arc::clone(&upkeep), slot)),
            affinity,
            upkeep,
            slot,
            feed,
            clock: BrokerClock::default(),
            renewal_interval: plan.renewal_interval(),
            renew_now: Notify::new(),
            room_freed: Arc::clone(&plan.room_freed),
            new_sources: Mutex::default(),
            writers,
            request_group: plan.request_group.clone(),
            assignments: Default::default(),
        }
    }

    /// One of the source's streams, under a new lease that lasts `until` then.
    pub fn lease_stream(
        &self,
        source: &Arc<Source>,
        key: Arc<str>,
        lane: Lane,
        until: Instant,
    ) -> Arc<LeasedStream> {
        let lease = self.feed.lease();
        lease.renew(until);
        let (acks, writers) = (Arc::clone(&self.acks), Arc::clone(&self.writers));
        LeasedStream::new(Arc::clone(source), key, lane, lease, acks, writers)
    }

    pub fn assignment(&self, kind: ReaderKind) -> &ReaderAssignment {
        &self.assignments[kind as usize]
    }

    pub fn consumer_name(&self, kind: ReaderKind) -> String {
        format!("pr-{}-{}", self.shared.identity.replica, self.assignment(kind).epoch.load(SeqCst))
    }

    /// The group through which `consumer` reads.
    pub fn group(&self, kind: ReaderKind, consumer: &str) -> SmolStr {
        let service = &self.shared.identity.service;
        match kind {
            ReaderKind::Events => service.clone(),
            ReaderKind::Shards => format!("{service}@{consumer}").into(),
            ReaderKind::Requests => self.request_group.clone(),
        }
    }

    /// Gives the reader a new consumer name, so that the entries of the old one are claimed again.
    pub fn next_epoch(&self, kind: ReaderKind) {
        self.assignment(kind).epoch.fetch_add(1, SeqCst);
        self.renew_now.notify_one();
    }

    /// As [`next_epoch`](Self::next_epoch), but the entries come back as ones that may have run.
    pub fn next_epoch_after_lost_lease(&self, kind: ReaderKind) {
        self.next_epoch(kind);
        let assignment = self.assignment(kind);
        assignment.lease_epoch.store(assignment.epoch.load(SeqCst), SeqCst);
    }

    pub fn lease_epoch(&self, kind: ReaderKind) -> u32 {
        self.assignment(kind).lease_epoch.load(SeqCst)
    }
}
