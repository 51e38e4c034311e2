//! Renewing a site's leases, and noticing what dead replicas have left.

use std::{sync::Arc, time::Duration};

use postroad_core::Result;
use redis::Cmd;
use tokio::time::{Instant, sleep_until};

use super::{
    shards::{Move, State, Step},
    site::{Class, Site},
    tenancy::{Renewal, Tenancy},
};
use crate::{connection::pipeline, dialect::System, hub::Hub};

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
        self.tenancies.extend(site.added.lock().drain(..).map(Tenancy::new));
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
