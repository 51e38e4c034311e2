//! Renewing the leases of one slot, moving its shards, and giving all up at a stop.

use std::{sync::Arc, time::Duration};

use postroad_core::{Result, transport::Settle};
use redis::Cmd;
use tokio::time::Instant;

use super::{
    leased_source::{LeasedSource, Renewal},
    shards::{Drain, Move, MoveStep},
    slot_state::{ReaderKind, SlotState},
};
use crate::{
    connection::{Servers, parse, pipeline},
    slot::Slot,
};

/// How often an idle topic is trimmed, since its history also ends by age.
const IDLE_TRIM_INTERVAL: Duration = Duration::from_secs(60);

/// How many shards are moved in one round trip.
const MOVES_AT_ONCE: usize = 256;

pub(super) struct LeaseManager {
    state: Arc<SlotState>,
    sources: Vec<LeasedSource>,
    trimmed_at: Option<Instant>,
    has_left: bool,
}

/// The move of a shard that belongs to the source at this index.
type SourceMove = (usize, Move);

impl LeaseManager {
    pub fn new(state: Arc<SlotState>) -> Self {
        Self { state, sources: Vec::new(), trimmed_at: None, has_left: false }
    }

    /// The state of the shard whose drain is furthest along.
    pub fn drain(&self) -> Drain {
        self.sources.iter().map(|leased| leased.shards.drain(&self.state)).max().unwrap_or_default()
    }

    pub fn awaits_predecessor(&self) -> bool {
        !self.has_left && self.sources.iter().any(|leased| leased.predecessors.are_awaited())
    }

    pub fn revoke_overdue_shards(&self) {
        self.sources.iter().for_each(|leased| leased.shards.revoke_overdue(&self.state));
    }

    pub async fn renew(&mut self) -> Result<()> {
        if self.has_left {
            return Ok(());
        }
        self.sources.extend(self.state.new_sources.lock().drain(..).map(LeasedSource::new));
        let outcome = self.renew_and_rebalance().await;
        self.assign_readers();
        if self.trimmed_at.is_none_or(|at| at.elapsed() > IDLE_TRIM_INTERVAL) {
            self.trimmed_at = Some(Instant::now());
            let topics = self.sources.iter().filter_map(|leased| leased.source.topic.as_ref());
            topics.for_each(|topic| self.state.upkeep.trimmer.schedule(topic));
        }
        outcome
    }

    async fn renew_and_rebalance(&mut self) -> Result<()> {
        let state = Arc::clone(&self.state);
        let (asked, is_stopping) = (Instant::now(), state.feed.is_stopped());
        let until = asked + state.shared.identity.settings.lease;
        let renewals = self.sources.iter().map(|leased| leased.renew_command(&state, is_stopping));
        let replies = state.shared.servers.run(state.slot, &pipeline(renewals)).await?;
        // One source that fails must not cost the others their leases.
        let mut outcome = Ok(());
        let mut moves = Vec::new();
        for (index, (leased, reply)) in self.sources.iter_mut().zip(replies).enumerate() {
            match parse::<Renewal>(reply) {
                Ok(renewal) => {
                    state.clock.observe(renewal.now, asked);
                    leased.apply_renewal(&state, until, &renewal);
                    let planned =
                        leased.shards.rebalance(&state, &leased.source, &renewal.ownership, until);
                    moves.extend(planned.into_iter().map(|shard_move| (index, shard_move)));
                }
                Err(fault) => outcome = Err(fault.into()),
            }
        }
        for (nth, some) in moves.chunks(MOVES_AT_ONCE).enumerate() {
            // The next renewal must not be late. It plans the remaining moves again.
            if nth > 0 && asked.elapsed() > state.renewal_interval {
                break;
            }
            outcome = outcome.and(self.move_shards(some.to_vec(), until).await?);
        }
        outcome
    }

    /// The inner error is for a move that Redis refused, which leaves the others done.
    async fn move_shards(
        &mut self,
        mut moves: Vec<SourceMove>,
        until: Instant,
    ) -> Result<Result<()>> {
        let state = &*self.state;
        let _lock = state.acks.pending_lock.lock().await;
        let consumer = state.consumer_name(ReaderKind::Shards);
        let mut outcome = Ok(());
        while !moves.is_empty() {
            let commands = moves.iter().map(|&(index, shard_move)| {
                let LeasedSource { source, shards, .. } = &self.sources[index];
                shards.move_command(state, source, shard_move, &consumer)
            });
            let replies = state.shared.servers.run(state.slot, &pipeline(commands)).await?;
            for ((index, shard_move), reply) in std::mem::take(&mut moves).into_iter().zip(replies)
            {
                let LeasedSource { source, shards, .. } = &mut self.sources[index];
                match parse::<MoveStep>(reply) {
                    Ok(step) => {
                        shards.apply_step(state, source, shard_move, &step, &consumer, until);
                        if step.has_more() {
                            moves.push((index, shard_move));
                        }
                    }
                    Err(fault) => outcome = Err(fault.into()),
                }
            }
        }
        Ok(outcome)
    }

    /// Gives the readers their streams, and wakes those that wait.
    fn assign_readers(&self) {
        for kind in ReaderKind::ALL {
            let streams = self.sources.iter().flat_map(LeasedSource::all_streams);
            let own = streams.filter(|&(reader, _)| reader == kind).map(|(_, stream)| stream);
            self.state.assignment(kind).streams.send_replace(own.cloned().collect());
        }
    }

    pub async fn leave(&mut self) -> Result<()> {
        let state = Arc::clone(&self.state);
        self.has_left = true;
        for (kind, stream) in self.sources.iter().flat_map(LeasedSource::all_streams) {
            let lease = stream.lease();
            if !lease.is_recalled() && lease.is_lost(Instant::now()) {
                state.next_epoch_after_lost_lease(kind);
            } else {
                lease.recall();
                stream.pending.save_partly_done();
            }
        }
        state.acks.flush().await?;
        let mut moves = Vec::new();
        for (index, leased) in self.sources.iter().enumerate() {
            moves.extend(leased.shards.owned().map(|shard| (index, Move::GiveUp(shard))));
        }
        let given_up = self.move_shards(moves, Instant::now()).await?;
        let leaves = self.sources.iter().map(|leased| leased.leave_command(&state)).collect();
        run_until_finished(&state.shared.servers, state.slot, leaves).await?;
        given_up
    }
}

/// Repeats each operation for as long as it says that there is more to do.
pub(crate) async fn run_until_finished(
    servers: &Servers,
    slot: Slot,
    mut operations: Vec<Cmd>,
) -> Result<()> {
    while !operations.is_empty() {
        let has_more: Vec<bool> = servers.query_all(slot, operations.clone()).await?;
        let mut has_more = has_more.into_iter();
        operations.retain(|_| has_more.next().unwrap_or(false));
    }
    Ok(())
}
