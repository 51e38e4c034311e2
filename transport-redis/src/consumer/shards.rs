//! Sharing a family's shards among a service's replicas.
//!
//! No replica decides for another: each works out its own quota from the same list, drains and gives
//! up what is over it, and takes free shards up to it.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use postroad_core::Result;
use redis::{Cmd, Value};
use tokio::time::Instant;

use super::{
    holding::Holding,
    site::{Class, Site, Source},
};
use crate::{connection::parse, names::slot_of, registry, script};

/// What a renewal found.
pub(super) struct Census {
    /// 0 until the family has had a keyed event.
    pub count: u16,
    /// The replicas that are not stopping.
    pub staying: Vec<String>,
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
        let mut room = quota(source, &census, me);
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
        for shard in (0..self.count).filter(|shard| !self.owned.contains_key(shard)) {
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

/// An equal share. Who gets the remainder differs by family, so that it evens out.
fn quota(source: &Source, census: &Census, me: &str) -> usize {
    let (shards, replicas) = (usize::from(census.count), census.staying.len());
    if !census.staying.iter().any(|replica| replica == me) {
        return 0;
    }
    let rank = census.staying.iter().filter(|replica| replica.as_str() < me).count();
    let rank = (rank + usize::from(slot_of(source.keys.stream()))) % replicas;
    shards / replicas + usize::from(rank < shards % replicas)
}
