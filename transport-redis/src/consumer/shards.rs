//! Sharing a family's shards among a service's replicas.
//!
//! No replica decides for another: each works out its own quota from the same list, drains and gives
//! up what is over it, and takes free shards up to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use postroad_core::Result;
use redis::{Cmd, Value};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{
    holding::Holding,
    keeper::tick,
    site::{Class, Site, Source},
};
use crate::{connection::parse, names::shard_of, registry, script};

/// What a renewal found.
pub(super) struct Census {
    /// 0 until the family has had a keyed event.
    pub count: u16,
    /// The replicas that are not stopping.
    pub staying: BTreeSet<String>,
    /// The shards that have a live owner.
    pub owners: HashMap<u16, String>,
}

#[derive(Clone, Copy)]
pub(super) enum Move {
    /// Also for a shard that is held, to move it to the present consumer's group.
    Take(u16),
    Give(u16),
}

/// What one step of a move came to.
pub(super) struct Step {
    pub state: State,
    is_data_lost: bool,
    has_pending: bool,
    has_unread: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Refused,
    Done,
    /// The same command moves the next pending entries.
    Unfinished,
}

impl Step {
    pub fn parse(reply: Value) -> Result<Self> {
        let (state, is_data_lost, has_pending, has_unread): (u8, _, _, _) = parse(reply)?;
        let state = match state {
            0 => State::Refused,
            1 => State::Done,
            _ => State::Unfinished,
        };
        Ok(Self { state, is_data_lost, has_pending, has_unread })
    }
}

#[derive(Default)]
pub(super) struct Shards {
    count: u16,
    owned: BTreeMap<u16, Owned>,
    /// Since when each renewal has found a shard with no owner, and the same replicas.
    unowned: Option<(Instant, BTreeSet<String>)>,
    /// The replicas that left a shard with no owner for too long.
    neglected_by: BTreeSet<String>,
}

struct Owned {
    holding: Arc<Holding>,
    recalled_at: Option<Instant>,
}

impl Owned {
    /// `None` unless it was recalled. Handlers that outlast the drain are cancelled.
    fn has_drained(&self, site: &Site) -> Option<bool> {
        let waited = self.recalled_at?.elapsed();
        // At a stop it is the engine that cuts off, perhaps after a longer drain.
        if waited >= site.hub.identity.settings.drain && !site.feed.is_stopped() {
            self.holding.lease.revoke();
        }
        Some(self.holding.is_idle())
    }
}

impl Shards {
    pub fn count(&self) -> u16 {
        self.count
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Arc<Holding>> {
        self.owned.values().map(|owned| &owned.holding)
    }

    /// For each recalled shard, whether it has drained.
    pub fn drained(&self, site: &Site) -> impl Iterator<Item = bool> {
        self.owned.values().filter_map(|owned| owned.has_drained(site))
    }

    pub fn plan(
        &mut self,
        site: &Site,
        source: &Source,
        census: Census,
        until: Instant,
    ) -> Vec<Move> {
        let me = site.hub.identity.replica.as_str();
        let is_mine = |shard: &u16| census.owners.get(shard).is_some_and(|owner| owner == me);
        let (before, is_same_layout) = (self.owned.len(), self.count == census.count);
        self.count = census.count;
        self.owned.retain(|shard, Owned { holding, recalled_at }| {
            let is_held = holding.lease.renew(until) || recalled_at.is_some();
            let stays = is_held && is_same_layout && is_mine(shard);
            if !stays {
                holding.lease.revoke();
            }
            stays
        });
        if self.owned.len() < before {
            site.note_lost_lease(Class::Shards);
        }

        let group = site.group(Class::Shards, &site.consumer(Class::Shards));
        self.note_neglect(site, &census);
        let mut room = self.quota(site, source, &census);
        let mut moves = Vec::new();
        for (&shard, owned) in &mut self.owned {
            if owned.recalled_at.is_none() && room == 0 {
                owned.recalled_at = Some(Instant::now());
                owned.holding.lease.recall();
            }
            room -= usize::from(owned.recalled_at.is_none());
            match owned.has_drained(site) {
                Some(true) => moves.push(Move::Give(shard)),
                None if owned.holding.group() != group => moves.push(Move::Take(shard)),
                _ => {}
            }
        }
        // Each replica begins its search elsewhere, so that few ask for the same shard.
        let first = shard_of(me.as_bytes(), self.count);
        for shard in
            (first..self.count).chain(0..first).filter(|shard| !self.owned.contains_key(shard))
        {
            let is_free = is_mine(&shard) || !census.owners.contains_key(&shard);
            if is_free && room > 0 {
                room -= 1;
                moves.push(Move::Take(shard));
            } else if is_mine(&shard) {
                moves.push(Move::Give(shard));
            }
        }
        moves
    }

    /// How many shards this replica is to have, from now on.
    fn quota(&self, site: &Site, source: &Source, census: &Census) -> usize {
        let me = site.hub.identity.replica.as_str();
        if !census.staying.contains(me) {
            0
        } else if self.neglected_by == census.staying {
            usize::from(census.count).div_ceil(census.staying.len())
        } else {
            fair_share(source, census, me)
        }
    }

    /// Replicas of release 0.1.0 share the remainder in another way, so beside them a shard can be
    /// nobody's. Then every replica offers to take one more, until a replica comes or goes.
    fn note_neglect(&mut self, site: &Site, census: &Census) {
        match &self.unowned {
            _ if census.owners.len() >= usize::from(census.count) => self.unowned = None,
            Some((since, replicas)) if *replicas == census.staying => {
                if since.elapsed() > tick(&site.hub) {
                    self.neglected_by.clone_from(replicas);
                }
            }
            _ => self.unowned = Some((Instant::now(), census.staying.clone())),
        }
    }

    pub fn command(&self, site: &Site, source: &Source, shard_move: Move, consumer: &str) -> Cmd {
        let (keys, service) = (&source.keys, source.group.as_str());
        let lease_epoch = site.lease_epoch(Class::Shards);
        match shard_move {
            Move::Take(shard) => script::call(
                "take",
                (
                    keys.owners(service),
                    keys.replicas(service),
                    keys.meta(),
                    keys.shard(shard, self.count),
                ),
                (consumer, service, shard, self.count, lease_epoch),
            ),
            Move::Give(shard) => script::call(
                "give",
                (keys.owners(service), keys.shard(shard, self.count)),
                (consumer, service, shard, lease_epoch),
            ),
        }
    }

    /// Notes the outcome of a move's step.
    pub fn moved(
        &mut self,
        site: &Site,
        source: &Arc<Source>,
        shard_move: Move,
        step: &Step,
        consumer: &str,
        until: Instant,
    ) {
        let (Move::Take(shard) | Move::Give(shard)) = shard_move;
        if step.is_data_lost {
            let key = source.keys.shard(shard, self.count);
            site.hub.report_loss(format_args!("{key} or an unsettled entry in it is gone"));
        }
        match (shard_move, step.state) {
            (_, State::Unfinished) => {}
            (Move::Take(_), State::Done) => {
                let owned = self.owned.entry(shard).or_insert_with(|| {
                    let (key, lease) = (source.keys.shard(shard, self.count), site.feed.lease());
                    lease.renew(until);
                    let lane = site.feed.events().clone();
                    Owned {
                        holding: Holding::new(source, key.into(), lane, lease, &site.ledger),
                        recalled_at: None,
                    }
                });
                let group = site.group(Class::Shards, consumer);
                owned.holding.enter_group(group, step.has_pending, step.has_unread);
            }
            (Move::Give(_), State::Done) => {
                self.owned.remove(&shard).inspect(|owned| owned.holding.lease.revoke());
                registry::ring_soon(&site.hub);
            }
            (_, State::Refused) => {
                // Another replica was quicker. Other shards may still be free, and must not wait a tick.
                site.ledger.poke.notify_one();
                if let Some(owned) = self.owned.remove(&shard) {
                    owned.holding.lease.revoke();
                    site.note_lost_lease(Class::Shards);
                }
            }
        }
    }

    pub fn give_up_all(&self) -> impl Iterator<Item = Move> {
        self.owned.keys().map(|&shard| Move::Give(shard))
    }
}

/// An equal share. The replicas that rank first for this family share the remainder. A replica's
/// rank does not depend on the others, so one that comes or goes changes few quotas.
fn fair_share(source: &Source, census: &Census, me: &str) -> usize {
    let (shards, replicas) = (usize::from(census.count), census.staying.len());
    if shards % replicas == 0 {
        return shards / replicas;
    }
    let score = |replica: &str| {
        Sha256::new_with_prefix(source.keys.stream()).chain_update(replica).finalize()
    };
    let own_score = score(me);
    let rank = census.staying.iter().filter(|replica| score(replica) < own_score).count();
    shards / replicas + usize::from(rank < shards % replicas)
}
