//! A replica's lease on one source: the commands that renew and end it, and acting on their answers.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use postroad_core::transport::Settle;
use redis::Cmd;
use tokio::time::Instant;

use super::{
    predecessors::{Holders, Predecessors},
    shards::{ShardOwnership, Shards},
    slot_state::{ReaderKind, SlotState},
    stream::{LeasedStream, Source},
};
use crate::{
    names::Topic,
    script::{Call, results},
    upkeep::expiry,
};

pub(super) struct LeasedSource {
    pub source: Arc<Source>,
    pub shards: Shards,
    pub predecessors: Predecessors,
    /// One for each of the source's streams, once the first renewal has succeeded.
    streams: Vec<Arc<LeasedStream>>,
    /// How many events were ever written to the topic, as Redis last said.
    written: u64,
}

results! {
    /// What Redis answers to a renewal.
    pub(super) struct Renewal {
        /// Redis's time, in Unix milliseconds.
        pub now: u64,
        pub ownership: ShardOwnership,
        /// Whether the lease had not run out.
        was_live: bool,
        has_new_group: bool,
        has_new_stream: bool,
        /// Whether the operation left work for another renewal to do at once.
        is_unfinished: bool,
        written: u64,
        /// The indices of the streams that have entries to claim.
        unclaimed: Vec<usize>,
        holders: Holders,
    }
}

impl LeasedSource {
    pub fn new(source: Source) -> Self {
        Self {
            source: Arc::new(source),
            shards: Shards::default(),
            predecessors: Predecessors::default(),
            streams: Vec::new(),
            written: 0,
        }
    }

    /// The streams and the owned shards, each with the kind of its reader.
    pub fn all_streams(&self) -> impl Iterator<Item = (ReaderKind, &Arc<LeasedStream>)> {
        let streams = self.streams.iter().map(|stream| (ReaderKind::of(&self.source), stream));
        streams.chain(self.shards.streams().map(|shard| (ReaderKind::Shards, shard)))
    }

    /// Releases what this replica has in the streams that all replicas read.
    pub fn leave_command(&self, state: &SlotState) -> Cmd {
        let (source, kind) = (&self.source, ReaderKind::of(&self.source));
        Call::new("leave")
            .key("replicas", &source.keys.replicas(&source.group))
            .keys("streams", source.stream_keys())
            .text("consumer", state.consumer_name(kind))
            .text("group", &*source.group)
            .number("lease_epoch", state.lease_epoch(kind))
            .build()
    }

    pub fn renew_command(&self, state: &SlotState, is_stopping: bool) -> Cmd {
        let Source { keys, group, topic, format, .. } = &*self.source;
        let mut known_shards = self.shards.count();
        if known_shards == 0
            && let Some(topic) = topic
        {
            known_shards = state.upkeep.registry.current().topics.get(topic).copied().unwrap_or(0);
        }
        let watched = if matches!(topic, Some(Topic::HandOver(..))) { known_shards } else { 0 };
        let call = Call::new("renew")
            .key("replicas", &keys.replicas(group))
            .key("owners", &keys.owners(group))
            .key("meta", &keys.meta())
            .key("progress", &keys.progress(group))
            .keys("streams", self.source.stream_keys())
            .keys("watched_shards", Vec::from_iter((0..watched).map(|n| keys.shard(n, watched))))
            .text("consumer", state.consumer_name(ReaderKind::of(&self.source)))
            .text("group", &**group)
            .number("lease", state.shared.identity.settings.lease.as_millis())
            .flag("is_stopping", is_stopping)
            .text("known_shards", known_shards);
        format.add_group_rules(call).build()
    }

    pub fn apply_renewal(&mut self, state: &SlotState, until: Instant, renewal: &Renewal) {
        self.report_losses(state, renewal);
        self.written = renewal.written;
        if renewal.is_unfinished {
            state.renew_now.notify_one();
        }
        for key in &self.source.expiring_keys {
            state.upkeep.expiries.extend(key, expiry::REQUESTS);
        }
        if !renewal.was_live || renewal.has_new_group {
            self.all_streams().for_each(|(_, stream)| stream.lease().revoke());
        }
        self.extend_leases(state, until);
        for stream in renewal.unclaimed.iter().filter_map(|&index| self.streams.get(index)) {
            stream.pending.has_unclaimed.store(true, SeqCst);
        }
        if self.source.format.keeps_order() {
            self.predecessors.observe(&renewal.holders);
            for stream in &self.streams {
                stream.awaits_predecessor.store(self.predecessors.are_awaited(), SeqCst);
            }
        }
        self.all_streams().for_each(|(_, stream)| stream.pending.save_partly_done());
    }

    fn report_losses(&self, state: &SlotState, renewal: &Renewal) {
        let (losses, stream) = (&state.upkeep.losses, self.source.keys.stream());
        if renewal.has_new_group && !self.streams.is_empty() {
            losses.report(format_args!("a group on {stream} is gone"));
        } else if renewal.has_new_stream && renewal.written > 0 {
            losses.report(format_args!("{stream} is gone"));
        } else if renewal.written < self.written {
            losses.report(format_args!("{stream} is back at an earlier state"));
        }
    }

    /// Extends the streams' leases. If one of them was lost, all are replaced.
    fn extend_leases(&mut self, state: &SlotState, until: Instant) {
        let source = &self.source;
        let mut is_intact = true;
        for stream in &self.streams {
            is_intact &= stream.lease().renew(until);
        }
        if !is_intact {
            tracing::warn!(
                "the lease on {} was lost, so its work is cancelled",
                source.keys.stream()
            );
            self.streams.drain(..).for_each(|stream| stream.lease().revoke());
            state.next_epoch_after_lost_lease(ReaderKind::of(source));
        }
        if self.streams.is_empty() {
            for (key, lane) in &source.streams {
                let stream = state.lease_stream(source, Arc::clone(key), lane.clone(), until);
                stream.claim_first_if_ordered();
                self.streams.push(stream);
            }
        }
    }
}
