//! Renewing a site's leases, and noticing what dead replicas have left.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use postroad_core::Result;
use redis::{Cmd, Value};
use tokio::time::{Instant, sleep_until};

use super::{
    holding::Holding,
    shards::{Census, Move, Shards, State, Step},
    site::{Class, Site, Source},
};
use crate::{
    connection::{parse, pipeline},
    dialect::System,
    expiry,
    hub::Hub,
    script,
};

/// How often an idle family's history is checked for age.
const AGEING: Duration = Duration::from_secs(60);
/// How often a shard that was recalled is checked for having drained.
const DRAIN_CHECK: Duration = Duration::from_millis(10);

/// How many shards are moved in one round trip.
const MOVES_AT_ONCE: usize = 256;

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
    /// How many events were ever written to the family, as Redis last said.
    written: u64,
}

/// What Redis answers to a renewal.
struct Renewal {
    now: u64,
    /// Whether the lease still stood.
    was_live: bool,
    has_new_group: bool,
    has_new_stream: bool,
    /// Whether more of this replica's entries are to be kept from seeming idle to peers.
    is_unfinished: bool,
    written: u64,
    /// The positions of the streams with entries to adopt.
    orphaned: Vec<usize>,
    census: Census,
}

impl Renewal {
    fn parse(reply: Value) -> Result<Self> {
        let (
            now,
            was_live,
            has_new_group,
            has_new_stream,
            is_unfinished,
            written,
            orphaned,
            count,
            staying,
            owners,
        ) = parse(reply)?;
        let census = Census { count, staying, owners };
        Ok(Self {
            now,
            was_live,
            has_new_group,
            has_new_stream,
            is_unfinished,
            written,
            orphaned,
            census,
        })
    }
}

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
            written: 0,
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
            match Renewal::parse(reply) {
                Ok(renewal) => {
                    site.clock.observe(renewal.now, asked);
                    tenancy.renewed(site, until, &renewal);
                    let planned = tenancy.shards.plan(site, &tenancy.source, renewal.census, until);
                    moves.extend(planned.into_iter().map(|shard_move| (position, shard_move)));
                }
                Err(error) => outcome = Err(error),
            }
        }
        for (nth, some) in moves.chunks(MOVES_AT_ONCE).enumerate() {
            // Leases come first. The next round plans the other moves again.
            if nth > 0 && asked.elapsed() > tick(hub) {
                break;
            }
            outcome = outcome.and(self.move_shards(site, some.to_vec(), until).await?);
        }
        outcome
    }

    /// The inner error is for a move that Redis refused, which leaves the others done.
    async fn move_shards(
        &mut self,
        site: &Site,
        mut moves: Vec<(usize, Move)>,
        until: Instant,
    ) -> Result<Result<()>> {
        let _turn = site.ledger.turn.lock().await;
        let (consumer, mut outcome) = (site.consumer(Class::Shards), Ok(()));
        while !moves.is_empty() {
            let commands = moves.iter().map(|(position, shard_move)| {
                let Tenancy { source, shards, .. } = &self.tenancies[*position];
                shards.command(site, source, *shard_move, &consumer)
            });
            let replies = site.hub.servers.run(site.slot, &pipeline(commands)).await?;
            for ((position, shard_move), reply) in
                std::mem::take(&mut moves).into_iter().zip(replies)
            {
                let Tenancy { source, shards, .. } = &mut self.tenancies[position];
                match Step::parse(reply) {
                    Ok(step) => {
                        shards.moved(site, source, shard_move, &step, &consumer, until);
                        if step.state == State::Unfinished {
                            moves.push((position, shard_move));
                        }
                    }
                    Err(error) => outcome = Err(error),
                }
            }
        }
        Ok(outcome)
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
        for tenancy in &self.tenancies {
            let shared = tenancy.holdings.iter().map(|holding| (holding, tenancy.source.class()));
            for (holding, class) in
                shared.chain(tenancy.shards.holdings().map(|own| (own, Class::Shards)))
            {
                if !holding.lease.is_recalled() && holding.lease.is_lost(Instant::now()) {
                    site.note_lost_lease(class);
                } else {
                    holding.lease.recall();
                    holding.note_partly_done();
                }
            }
        }
        site.ledger.flush().await?;
        let mut moves = Vec::new();
        for (position, tenancy) in self.tenancies.iter().enumerate() {
            moves.extend(tenancy.shards.give_up_all().map(|give| (position, give)));
        }
        let given = self.move_shards(site, moves, Instant::now()).await?;
        run_to_the_end(site, self.tenancies.iter().map(|tenancy| tenancy.farewell(site)).collect())
            .await?;
        if site.hub.system() == Some(System::BunSane) {
            run_to_the_end(site, self.tenancies.iter().filter_map(Tenancy::hand_back).collect())
                .await?;
        }
        given
    }
}

/// Repeats each script for as long as it says that there is more to do.
async fn run_to_the_end(site: &Site, mut scripts: Vec<Cmd>) -> Result<()> {
    while !scripts.is_empty() {
        let has_more: Vec<bool> = site.hub.servers.query_all(site.slot, scripts.clone()).await?;
        let mut has_more = has_more.into_iter();
        scripts.retain(|_| has_more.next().unwrap_or(false));
    }
    Ok(())
}

impl Tenancy {
    /// Releases what this replica has in the streams that all replicas read.
    fn farewell(&self, site: &Site) -> Cmd {
        let (source, class) = (&self.source, self.source.class());
        let keys = (source.keys.replicas(&source.group), source.stream_keys());
        script::call("leave", keys, (site.consumer(class), &*source.group, site.lease_epoch(class)))
    }

    /// Puts the released entries of a BunSane inbox where BunSane reads.
    fn hand_back(&self) -> Option<Cmd> {
        let Source { keys, group, .. } = &*self.source;
        let records = (keys.replicas(group), keys.progress(group));
        keys.is_foreign()
            .then(|| script::call("hand_back", (records, keys.stream()), group.as_str()))
    }

    fn all_holdings(&self) -> impl Iterator<Item = &Arc<Holding>> {
        self.holdings.iter().chain(self.shards.holdings())
    }

    fn renewal(&self, site: &Site, is_stopping: bool) -> Cmd {
        let Source { keys, group, family, .. } = &*self.source;
        let lease = site.hub.identity.settings.lease.as_millis() as u64;
        let claim_idle = site.hub.claim_idle_millis(keys);
        let recorded =
            family.as_ref().and_then(|own| site.hub.registry.current().families.get(own).copied());
        let shards = match self.shards.count() {
            0 => recorded.unwrap_or(0),
            known => known,
        };
        script::call(
            "tend",
            (keys.replicas(group), keys.owners(group), keys.meta(), self.source.stream_keys()),
            (
                site.consumer(self.source.class()),
                group.as_str(),
                lease,
                is_stopping,
                shards,
                claim_idle,
            ),
        )
    }

    fn renewed(&mut self, site: &Site, until: Instant, renewal: &Renewal) {
        let Renewal { was_live, has_new_group, has_new_stream, written, ref orphaned, .. } =
            *renewal;
        let (source, written_before) =
            (&self.source, std::mem::replace(&mut self.written, written));
        if has_new_group && !self.holdings.is_empty() {
            site.hub.report_loss(format_args!("a group on {} is gone", source.keys.stream()));
        } else if has_new_stream && written > 0 {
            site.hub.report_loss(format_args!("{} is gone", source.keys.stream()));
        } else if written < written_before {
            site.hub
                .report_loss(format_args!("{} is back at an earlier state", source.keys.stream()));
        }
        if renewal.is_unfinished {
            site.ledger.poke.notify_one();
        }
        if source.family.is_none() {
            let records =
                [source.keys.replicas(&source.group), source.keys.progress(&source.group)];
            let own_streams =
                if source.keys.is_foreign() { Vec::new() } else { source.stream_keys() };
            for key in records.iter().map(String::as_str).chain(own_streams) {
                site.hub.expiries.extend(key, expiry::REQUESTS);
            }
        }
        if !was_live || has_new_group {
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
            site.note_lost_lease(source.class());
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
