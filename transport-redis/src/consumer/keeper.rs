//! Renewing a site's leases, and noticing what dead replicas have left.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use postroad_core::Result;
use redis::Cmd;
use tokio::time::{Instant, sleep_until};

use super::{
    holding::Holding,
    shards::{Census, Shards},
    site::{Class, Site, Source},
};
use crate::{
    connection::{parse, pipeline},
    hub::Hub,
    registry, script,
};

/// A request stream that no responder has renewed for so long gives `NOT_FOUND` again.
const REQUEST_STREAM_EXPIRY_MILLIS: u64 = 24 * 3600 * 1000;
/// How often an idle family's history is checked for age.
const AGEING: Duration = Duration::from_secs(60);
/// How often a shard that was recalled is checked for having drained.
const DRAIN_CHECK: Duration = Duration::from_millis(10);

/// How often leases are renewed. A dead replica's work moves within a lease and a tick.
pub(super) fn tick(hub: &Hub) -> Duration {
    let claim_idle =
        hub.config.dialect.as_ref().map_or(Duration::MAX, |dialect| dialect.claim_idle);
    hub.identity.settings.lease.min(claim_idle) / 4
}

#[derive(Default)]
pub(super) struct Keeper {
    tenancies: Vec<Tenancy>,
    aged_at: Option<Instant>,
    has_left: bool,
}

/// This replica's hold on one source.
struct Tenancy {
    source: Arc<Source>,
    /// One for each of the source's streams, once the first renewal has succeeded.
    holdings: Vec<Arc<Holding>>,
    shards: Shards,
}

/// The broker's time, whether the lease still stood, the streams whose group had to be created,
/// those with orphans, the shard count, the replicas that are not stopping, and the shards' owners.
type Tended = (u64, bool, Vec<usize>, Vec<usize>, u16, Vec<String>, foldhash::HashMap<u16, String>);

impl Site {
    pub(super) async fn keep(self: Arc<Self>) {
        let mut vital = self.hub.vitals.register("renewing leases in Redis");
        loop {
            let (next_tick, was_stopping) =
                (Instant::now() + tick(&self.hub), self.feed.is_stopped());
            if vital.report(self.tend().await).await.is_none() {
                continue;
            }
            loop {
                let Some(draining) = self.keeper.lock().await.draining(&self) else { break };
                let wake_at =
                    if draining { next_tick.min(Instant::now() + DRAIN_CHECK) } else { next_tick };
                tokio::select! {
                    () = sleep_until(wake_at) => if wake_at == next_tick { break },
                    () = self.ledger.poke.notified() => break,
                    () = self.feed.stopped(), if !was_stopping => break,
                }
            }
        }
    }
}

impl Keeper {
    /// Whether any shard is draining, or `None` if one has drained and is to be given up now.
    fn draining(&self, site: &Site) -> Option<bool> {
        let mut recalled = self.tenancies.iter().flat_map(|tenancy| tenancy.shards.drained(site));
        recalled.try_fold(false, |_, has_drained| (!has_drained).then_some(true))
    }

    pub async fn tend(&mut self, site: &Site) -> Result<()> {
        if self.has_left {
            return Ok(());
        }
        self.tenancies.extend(site.added.lock().drain(..).map(|source| Tenancy {
            source: Arc::new(source),
            holdings: Vec::new(),
            shards: Shards::default(),
        }));
        let outcome = self.renew_and_rebalance(site).await;
        self.publish(site);
        if self.aged_at.is_none_or(|at| at.elapsed() > AGEING) {
            self.aged_at = Some(Instant::now());
            let families =
                self.tenancies.iter().filter_map(|tenancy| tenancy.source.family.as_ref());
            families.for_each(|family| site.hub.trimmer.settled(family));
        }
        outcome
    }

    async fn renew_and_rebalance(&mut self, site: &Site) -> Result<()> {
        let hub = &site.hub;
        let (asked, is_stopping) = (Instant::now(), site.feed.is_stopped());
        let until = asked + hub.identity.settings.lease;
        let renewals = self.tenancies.iter().map(|tenancy| tenancy.renewal(site, is_stopping));
        let replies = hub.servers.run(site.slot, &pipeline(renewals)).await?;
        // One family that fails must not cost the others their leases.
        let mut outcome = Ok(());
        let mut moves = Vec::new();
        for (position, (tenancy, reply)) in self.tenancies.iter_mut().zip(replies).enumerate() {
            match parse::<Tended>(reply) {
                Ok((now, was_live, created, orphaned, count, staying, owners)) => {
                    site.clock.observe(now, asked);
                    tenancy.renewed(site, until, was_live, &created, &orphaned);
                    let census = Census { count, staying, owners };
                    let planned = tenancy.shards.plan(site, &tenancy.source, census, until);
                    moves.extend(planned.into_iter().map(|shard_move| (position, shard_move)));
                }
                Err(fault) => outcome = Err(fault.into()),
            }
        }
        self.move_shards(site, moves, until).await.and(outcome)
    }

    async fn move_shards(
        &mut self,
        site: &Site,
        moves: Vec<(usize, super::shards::Move)>,
        until: Instant,
    ) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        let (hub, turn) = (&site.hub, site.ledger.turn.lock().await);
        let consumer = site.consumer(Class::Shards);
        let commands = moves.iter().map(|(position, shard_move)| {
            let Tenancy { source, shards, .. } = &self.tenancies[*position];
            shards.command(site, source, *shard_move, &consumer)
        });
        let replies = hub.servers.run(site.slot, &pipeline(commands)).await?;
        let (mut outcome, mut has_given) = (Ok(()), false);
        for ((position, shard_move), reply) in moves.into_iter().zip(replies) {
            let Tenancy { source, shards, .. } = &mut self.tenancies[position];
            match parse(reply) {
                Ok(worked) => {
                    has_given |= shards.moved(site, source, shard_move, worked, &consumer, until)
                }
                Err(fault) => outcome = Err(fault.into()),
            }
        }
        drop(turn);
        if has_given {
            registry::ring(hub, &hub.identity.service).await?;
        }
        outcome
    }

    /// Gives the readers their streams, and wakes those that wait.
    fn publish(&self, site: &Site) {
        for class in [Class::Events, Class::Requests] {
            let tenancies = self.tenancies.iter().filter(|tenancy| tenancy.source.class() == class);
            site.post(class)
                .holdings
                .send_replace(tenancies.flat_map(|t| &t.holdings).cloned().collect());
        }
        let shards = self.tenancies.iter().flat_map(|tenancy| tenancy.shards.holdings());
        site.post(Class::Shards).holdings.send_replace(shards.cloned().collect());
    }

    pub async fn leave(&mut self, site: &Site) -> Result<()> {
        self.has_left = true;
        for holding in self.tenancies.iter().flat_map(Tenancy::all_holdings) {
            holding.lease.recall();
            holding.note_partly_done();
        }
        site.ledger.flush().await?;
        let replica = site.hub.identity.replica.as_str();
        let mut commands = Vec::new();
        for Tenancy { source, shards, .. } in &mut self.tenancies {
            commands.extend(shards.give_up_all(site, source));
            let keys = (source.keys.replicas(&source.group), source.stream_keys());
            commands.push(script::call("leave", keys, (replica, &*source.group)));
        }
        Ok(site.hub.servers.query_all(site.slot, commands).await?)
    }
}

impl Tenancy {
    fn all_holdings(&self) -> impl Iterator<Item = &Arc<Holding>> {
        self.holdings.iter().chain(self.shards.holdings())
    }

    fn renewal(&self, site: &Site, is_stopping: bool) -> Cmd {
        let Source { keys, group, family, .. } = &*self.source;
        let lease = site.hub.identity.settings.lease.as_millis() as u64;
        let claim_idle = site.hub.claim_idle_millis(keys);
        let expiry =
            if family.is_none() && !keys.is_foreign() { REQUEST_STREAM_EXPIRY_MILLIS } else { 0 };
        script::call(
            "tend",
            (keys.replicas(group), keys.owners(group), keys.meta(), self.source.stream_keys()),
            (
                site.consumer(self.source.class()),
                group.as_str(),
                lease,
                is_stopping,
                expiry,
                claim_idle,
            ),
        )
    }

    fn renewed(
        &mut self,
        site: &Site,
        until: Instant,
        was_live: bool,
        created: &[usize],
        orphaned: &[usize],
    ) {
        let source = &self.source;
        if !self.holdings.is_empty() && !created.is_empty() {
            site.hub.report_loss(format_args!("a group on {} is gone", source.keys.stream()));
        }
        if !was_live || !created.is_empty() {
            self.all_holdings().for_each(|holding| holding.lease.revoke());
        }
        let is_intact =
            self.holdings.iter().filter(|holding| !holding.lease.renew(until)).count() == 0;
        if !is_intact {
            tracing::warn!(
                "the lease on {} was lost, so its work is cancelled",
                source.keys.stream()
            );
            self.holdings.drain(..).for_each(|holding| holding.lease.revoke());
            site.change_consumer(source.class());
        }
        if self.holdings.is_empty() {
            self.holdings.extend(source.streams.iter().map(|(key, lane)| {
                let lease = site.feed.lease();
                lease.renew(until);
                Holding::new(source, Arc::clone(key), lane.clone(), lease, &site.ledger)
            }));
        }
        for holding in orphaned.iter().filter_map(|&position| self.holdings.get(position)) {
            holding.has_orphans.store(true, SeqCst);
        }
        self.all_holdings().for_each(|holding| holding.note_partly_done());
    }
}
