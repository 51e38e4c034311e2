//! Does each fault to a running system, and lifts it again.

mod memory;
mod nodes;

use std::time::Duration;

use postroad::outbox::Outbox;
use postroad_testbed::{Postgres, Proxy};
use tokio::time::sleep;

use super::{
    Broker, Fault,
    actor::{Role, Version},
    history::{ActorId, Fact},
    schedule::Step,
    troupe::{SENDERS_ROUTE, Troupe},
};

const MOST_REPLICAS: usize = 4;
const SLOW_LINK_BYTES_PER_SECOND: u32 = 50_000;
const SLOW_LINK_DELAY: Duration = Duration::from_millis(150);

/// All that a fault can be done to.
pub(super) struct System<'a> {
    pub troupe: Troupe<'a>,
    pub broker: &'a Broker,
    pub postgres: &'a Postgres,
    pub outbox: &'a Outbox,
    /// What the services ran before their last deploy.
    pub previous_version: Version,
}

impl System<'_> {
    pub async fn inflict(&mut self, Step { fault, choice }: Step) {
        let (service, choice) = (Role::SERVICES[choice % 2], choice / 2);
        let replica = self.troupe.choose(service, choice);
        let (broker, stage) = (self.broker, self.troupe.stage());
        let (lease, version) = (stage.setup.lease, stage.setup.version);
        let past_the_lease = lease * 3 / 2;
        let busy_node = || nodes::busy_node(broker, stage.namespace(), service, choice);
        self.record(Fact::Fault(fault));
        match fault {
            Fault::KillReplica => self.troupe.kill(replica),
            Fault::KillSender => {
                let role = [Role::Producer, Role::Caller][choice % 2];
                self.troupe.kill(self.troupe.choose(role, choice / 2));
            }
            Fault::KillRelay => {
                let relay = self.active_relay(choice).await;
                self.troupe.kill(relay);
            }
            Fault::StopReplica => {
                self.troupe.stop(replica);
                self.troupe.add(service);
            }
            Fault::PauseReplica => self.freeze(replica, lease / 3).await,
            Fault::FreezeReplica => self.freeze(replica, past_the_lease).await,
            Fault::FreezeRelay => {
                self.freeze(self.active_relay(choice).await, past_the_lease).await;
            }
            Fault::Scale => self.scale(service, choice),

            Fault::AddHandler => self.deploy(version.with_handler_added()),
            Fault::RemoveHandler => self.deploy(version.with_handler_removed()),
            Fault::RenameHandler => self.deploy(version.with_handler_renamed()),
            Fault::ReorderHandlers => self.deploy(version.with_handlers_reordered()),
            Fault::Rollback => self.roll_back(),

            Fault::RestartBroker => broker.restart(0),
            Fault::FreezeBroker => {
                broker.freeze(0);
                sleep(past_the_lease).await;
                broker.thaw(0);
            }
            Fault::KillNode => nodes::kill(broker, busy_node()).await,
            Fault::FreezeNode => nodes::freeze(broker, busy_node()).await,
            Fault::RestartDatabase => self.postgres.restart(),

            Fault::Cut => broker.proxies().for_each(Proxy::cut),
            Fault::Partition => {
                broker.proxies().for_each(Proxy::silence);
                self.heal_after(past_the_lease).await;
            }
            Fault::Silence => broker.proxies().for_each(|proxy| _ = proxy.silence_open()),
            Fault::CutOffNode => {
                let node = busy_node();
                for route in self.troupe.a_route_of(service).into_iter().chain([SENDERS_ROUTE]) {
                    broker.route(route)[node].silence();
                }
                // A sibling then has the keys for a whole lease, while the replica may still run them.
                self.heal_after(lease * 2).await;
            }
            Fault::SlowLink => {
                for proxy in broker.proxies() {
                    proxy.throttle(SLOW_LINK_BYTES_PER_SECOND);
                    proxy.delay(SLOW_LINK_DELAY);
                }
                self.heal_after(past_the_lease).await;
            }

            Fault::FullNoeviction
            | Fault::FullVolatileLru
            | Fault::FullVolatileLfu
            | Fault::FullVolatileRandom
            | Fault::FullVolatileTtl => memory::keep_full(broker, fault, past_the_lease).await,
            Fault::FullAllkeysLru | Fault::FullAllkeysLfu | Fault::FullAllkeysRandom => {
                memory::keep_full(broker, fault, past_the_lease).await;
                // Until each replica has tried to renew its lease, it may not know what has gone.
                sleep(lease).await;
            }
        }
        self.record(Fact::Lifted(fault));
    }

    /// Ends the faults that outlast their step: silent connections, and a rollback.
    pub fn lift_all(&mut self) {
        self.broker.proxies().for_each(Proxy::heal);
        let version = self.troupe.stage().setup.version;
        if !version.handles_reversals {
            self.deploy(version);
        }
    }

    fn record(&self, fact: Fact) {
        self.troupe.stage().recorder.record(fact);
    }

    async fn heal_after(&self, duration: Duration) {
        sleep(duration).await;
        self.broker.proxies().for_each(Proxy::heal);
    }

    async fn freeze(&self, id: ActorId, duration: Duration) {
        self.troupe.actor(id).freeze();
        sleep(duration).await;
        self.troupe.actor(id).thaw();
    }

    fn scale(&mut self, service: Role, choice: usize) {
        let before = self.troupe.count(service);
        let after = (before + choice % (MOST_REPLICAS - 1)) % MOST_REPLICAS + 1;
        (before..after).for_each(|_| self.troupe.add(service));
        (after..before).for_each(|_| self.troupe.stop(self.troupe.choose(service, choice)));
    }

    /// Every deploy brings back the pattern that a rollback took away.
    fn deploy(&mut self, version: Version) {
        self.previous_version = self.troupe.stage().setup.version;
        self.troupe.roll_out(Version { handles_reversals: true, ..version });
        self.record(Fact::PatternRuns(true));
    }

    fn roll_back(&mut self) {
        self.record(Fact::PatternRuns(false));
        self.troupe.roll_out(Version { handles_reversals: false, ..self.previous_version });
    }

    /// The teller that holds the outbox's lease, or any if none does.
    async fn active_relay(&self, choice: usize) -> ActorId {
        let statuses = self.outbox.status(None).await.unwrap_or_default();
        let holder = statuses.into_iter().find_map(|status| status.relay);
        let holder = holder.and_then(|replica| self.troupe.with_replica_id(&replica));
        holder.unwrap_or_else(|| self.troupe.choose(Role::Teller, choice))
    }
}
