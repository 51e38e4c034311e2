//! Sharing a topic's shards among a service's replicas.
//!
//! No replica decides for another. Each works out its own quota from the same list of replicas. It
//! drains and gives up what is over the quota, and takes free shards up to it. While events are set
//! aside, their [`Placement`] may say which shards those are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::SeqCst},
};

use foldhash::HashMap;
use postroad_core::transport::Settle;
use redis::Cmd;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{
    affinity::{Affinity, Placement},
    slot_state::{ReaderKind, SlotState},
    stream::{LeasedStream, Source},
};
use crate::{
    names::Topic,
    script::{Call, results},
    slot::shard_of,
};

results! {
    /// Who has a topic's shards, as a renewal found it.
    pub(super) struct ShardOwnership {
        /// It is 0 until the topic has had a keyed event.
        count: u16,
        /// The live replicas that are not stopping.
        staying: BTreeSet<String>,
        /// The shards that have a live owner.
        owners: HashMap<u16, String>,
        /// Whether a hand-over's shards have unsettled events.
        has_backlog: bool,
    }
}

#[derive(Clone, Copy)]
pub(super) enum Move {
    /// This also moves a shard that is ours already to the group of the present consumer name.
    Take(u16),
    GiveUp(u16),
}

results! {
    /// What one step of a move came to.
    pub(super) struct MoveStep {
        /// Whether the shard is not ours to move.
        is_refused: bool,
        is_finished: bool,
        is_data_lost: bool,
        has_pending: bool,
        has_unread: bool,
    }
}

impl MoveStep {
    /// Whether the same command must run again, to move the next pending entries.
    pub fn has_more(&self) -> bool {
        !self.is_refused && !self.is_finished
    }
}

/// How far a shard is on its way to being given up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Drain {
    #[default]
    NotRecalled,
    Draining,
    Drained,
}

/// This replica's shards of one topic.
#[derive(Default)]
pub(super) struct Shards {
    count: u16,
    owned: BTreeMap<u16, OwnedShard>,
    /// Since when every renewal has found a shard with no owner, and these same replicas.
    unowned: Option<(Instant, BTreeSet<String>)>,
    /// The replicas that together left a shard with no owner for too long.
    left_unowned_by: BTreeSet<String>,
}

struct OwnedShard {
    stream: Arc<LeasedStream>,
    recalled_at: Option<Instant>,
}

impl OwnedShard {
    /// A shard has drained once the set-aside events of its keys have stopped running too.
    fn drain(&self, affinity: &Affinity, shard: u16, of: u16) -> Drain {
        if self.recalled_at.is_none() {
            return Drain::NotRecalled;
        }
        let topic = self.stream.source.topic.as_ref();
        let is_alone = topic.is_none_or(|topic| affinity.recall_followers(topic, shard, of));
        if is_alone && self.stream.is_idle() { Drain::Drained } else { Drain::Draining }
    }
}

/// The shards that this replica is to have.
enum Share {
    /// It may keep or take so many more.
    Any(usize),
    Only(BTreeSet<u16>),
}

impl Share {
    /// Whether the shard fits in the share. It then counts against it.
    fn admit(&mut self, shard: u16) -> bool {
        match self {
            Self::Any(0) => false,
            Self::Any(room) => {
                *room -= 1;
                true
            }
            Self::Only(shards) => shards.contains(&shard),
        }
    }
}

impl Shards {
    pub fn count(&self) -> u16 {
        self.count
    }

    pub fn owned(&self) -> impl Iterator<Item = u16> {
        self.owned.keys().copied()
    }

    pub fn streams(&self) -> impl Iterator<Item = &Arc<LeasedStream>> {
        self.owned.values().map(|owned| &owned.stream)
    }

    /// The state of the shard whose drain is furthest along.
    pub fn drain(&self, state: &SlotState) -> Drain {
        let drains = self.owned.iter().map(|(&n, own)| own.drain(&state.affinity, n, self.count));
        drains.max().unwrap_or_default()
    }

    /// Cancels the handlers that have outlasted the drain of a recalled shard.
    pub fn revoke_overdue(&self, state: &SlotState) {
        let limit = state.shared.identity.settings.drain;
        for owned in self.owned.values() {
            // At a stop it is the engine that cancels them, perhaps after a longer drain.
            if owned.recalled_at.is_some_and(|at| at.elapsed() >= limit) && !state.feed.is_stopped()
            {
                owned.stream.lease().revoke();
            }
        }
    }

    /// Extends the leases of our shards, recalls those over the quota, and returns the moves to make.
    pub fn rebalance(
        &mut self,
        state: &SlotState,
        source: &Source,
        ownership: &ShardOwnership,
        until: Instant,
    ) -> Vec<Move> {
        let me = state.shared.identity.replica.as_str();
        self.extend_leases(state, ownership, until);
        self.watch_for_unowned(state, ownership);
        if let Some(topic) = &source.topic
            && state.affinity.update(topic, ownership.count, ownership.has_backlog)
        {
            // The shards of other topics may have to move, in every replica.
            state.upkeep.registry.notify_siblings_soon();
        }
        let mut share = self.share(state, source, ownership);
        for (&shard, owned) in self.owned.iter_mut().filter(|(_, own)| own.recalled_at.is_none()) {
            if owned.stream.lease().is_recalled() || !share.admit(shard) {
                owned.recalled_at = Some(Instant::now());
                owned.stream.lease().recall();
            }
        }
        self.revoke_overdue(state);

        let group = state.group(ReaderKind::Shards, &state.consumer_name(ReaderKind::Shards));
        let mut moves = Vec::new();
        for (&shard, owned) in &self.owned {
            match owned.drain(&state.affinity, shard, self.count) {
                Drain::Drained => moves.push(Move::GiveUp(shard)),
                Drain::NotRecalled if owned.stream.pending.group() != group => {
                    moves.push(Move::Take(shard));
                }
                Drain::NotRecalled | Drain::Draining => {}
            }
        }
        // Each replica begins its search elsewhere, so that few ask for the same shard.
        let first = shard_of(me.as_bytes(), self.count);
        for shard in (first..self.count).chain(0..first) {
            let owner = ownership.owners.get(&shard);
            if self.owned.contains_key(&shard) || owner.is_some_and(|owner| owner != me) {
                continue;
            }
            if share.admit(shard) {
                moves.push(Move::Take(shard));
            } else if owner.is_some() {
                // Redis has the shard as ours, though we do not read it.
                moves.push(Move::GiveUp(shard));
            }
        }
        moves
    }

    /// Extends the leases of the shards that are still ours, and drops the others.
    fn extend_leases(&mut self, state: &SlotState, ownership: &ShardOwnership, until: Instant) {
        let me = state.shared.identity.replica.as_str();
        let (before, is_same_count) = (self.owned.len(), self.count == ownership.count);
        self.count = ownership.count;
        self.owned.retain(|shard, OwnedShard { stream, recalled_at }| {
            let was_renewed = stream.lease().renew(until);
            let is_ours = ownership.owners.get(shard).is_some_and(|owner| owner == me);
            let stays = (was_renewed || recalled_at.is_some()) && is_same_count && is_ours;
            if !stays {
                stream.lease().revoke();
            }
            stays
        });
        if self.owned.len() < before {
            state.next_epoch_after_lost_lease(ReaderKind::Shards);
        }
    }

    /// The shards that this replica is to have, from now on.
    fn share(&self, state: &SlotState, source: &Source, ownership: &ShardOwnership) -> Share {
        let me = state.shared.identity.replica.as_str();
        let ShardOwnership { count, staying, owners, .. } = ownership;
        let rank = staying.iter().position(|replica| replica == me);
        let Some((rank, topic)) = rank.zip(source.topic.as_ref()) else { return Share::Any(0) };
        match state.affinity.placement(topic) {
            Placement::WithOrigins(shards) => Share::Only(shards),
            Placement::ByClass(classes) => {
                // A replica that cannot reach the hand-over's slot may not place by class.
                let is_overdue = self.has_long_had_unowned(state);
                let is_ours = |shard: &u16| {
                    usize::from(shard % classes) % staying.len() == rank
                        || (is_overdue && !owners.contains_key(shard))
                };
                Share::Only((0..*count).filter(is_ours).collect())
            }
            Placement::Free if self.left_unowned_by == *staying => {
                Share::Any(usize::from(*count).div_ceil(staying.len()))
            }
            Placement::Free => Share::Any(fair_share(me, source, ownership)),
        }
    }

    fn has_long_had_unowned(&self, state: &SlotState) -> bool {
        self.unowned.as_ref().is_some_and(|(since, _)| since.elapsed() > state.renewal_interval)
    }

    /// Replicas of release 0.1.0 share the remainder in another way, so beside them a shard can be
    /// nobody's. Then every replica offers to take one more, until a replica comes or goes.
    fn watch_for_unowned(&mut self, state: &SlotState, ownership: &ShardOwnership) {
        if ownership.owners.len() >= usize::from(ownership.count) {
            self.unowned = None;
            return;
        }
        match &self.unowned {
            Some((_, replicas)) if *replicas == ownership.staying => {
                if self.has_long_had_unowned(state) {
                    self.left_unowned_by.clone_from(replicas);
                }
            }
            _ => self.unowned = Some((Instant::now(), ownership.staying.clone())),
        }
    }

    pub fn move_command(
        &self,
        state: &SlotState,
        source: &Source,
        shard_move: Move,
        consumer: &str,
    ) -> Cmd {
        let (keys, service) = (&source.keys, source.group.as_str());
        let (Move::Take(shard) | Move::GiveUp(shard)) = shard_move;
        let call = match shard_move {
            Move::Take(_) => Call::new("take_shard")
                .key("replicas", &keys.replicas(service))
                .key("meta", &keys.meta())
                .text("shards", self.count),
            Move::GiveUp(_) => Call::new("give_up_shard"),
        };
        call.key("owners", &keys.owners(service))
            .key("stream", &keys.shard(shard, self.count))
            .text("consumer", consumer)
            .text("service", service)
            .text("shard", shard)
            .number("lease_epoch", state.lease_epoch(ReaderKind::Shards))
            .build()
    }

    pub fn apply_step(
        &mut self,
        state: &SlotState,
        source: &Arc<Source>,
        shard_move: Move,
        step: &MoveStep,
        consumer: &str,
        until: Instant,
    ) {
        let (Move::Take(shard) | Move::GiveUp(shard)) = shard_move;
        let key = source.keys.shard(shard, self.count);
        if step.is_data_lost {
            state.upkeep.losses.report(format_args!("{key} or an unsettled entry in it is gone"));
        }
        if step.has_more() {
            return;
        }
        if step.is_refused {
            // Another replica was quicker. Other shards may still be free, so we look again at once.
            state.renew_now.notify_one();
            if let Some(owned) = self.owned.remove(&shard) {
                owned.stream.lease().revoke();
                state.next_epoch_after_lost_lease(ReaderKind::Shards);
            }
            return;
        }
        match shard_move {
            Move::Take(_) => {
                let OwnedShard { stream, .. } = self.owned.entry(shard).or_insert_with(|| {
                    let lane = state.feed.events().clone();
                    let stream = state.lease_stream(source, key.into(), lane, until);
                    OwnedShard { stream, recalled_at: None }
                });
                stream.pending.has_unclaimed.store(step.has_pending, SeqCst);
                stream.has_backlog.store(step.has_unread, SeqCst);
                stream.pending.set_group(state.group(ReaderKind::Shards, consumer));
                let take = |topic: &Topic| state.affinity.take(topic, shard, stream);
                if source.topic.as_ref().is_some_and(take) {
                    // This also brings our own next renewal forward, in every slot.
                    state.upkeep.registry.notify_siblings_soon();
                }
            }
            Move::GiveUp(_) => {
                if let Some(owned) = self.owned.remove(&shard) {
                    owned.stream.lease().revoke();
                }
                state.upkeep.registry.notify_siblings_soon();
            }
        }
    }
}

/// An equal share. The replicas that rank first for this topic share the remainder. A replica's
/// rank does not depend on the others, so one that comes or goes changes few quotas.
fn fair_share(me: &str, source: &Source, ownership: &ShardOwnership) -> usize {
    let (shards, replicas) = (usize::from(ownership.count), ownership.staying.len());
    if shards % replicas == 0 {
        return shards / replicas;
    }
    let score = |replica: &str| {
        Sha256::new_with_prefix(source.keys.stream()).chain_update(replica).finalize()
    };
    let own_score = score(me);
    let rank = ownership.staying.iter().filter(|replica| score(replica) < own_score).count();
    shards / replicas + usize::from(rank < shards % replicas)
}
