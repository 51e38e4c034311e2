//! One run: start everything, inflict the schedule, let the system settle, and check.

use std::{path::Path, time::Duration};

use postroad::{Admin, outbox::Outbox};
use postroad_testbed::{LIMIT, Postgres};
use tokio::time::{Instant, sleep};

use super::{
    Broker, BrokerKind, Checker, Fault, Report, Stage,
    actor::{Role, Setup},
    history::{ActorId, Fact, Recorder, Tag},
    schedule::{self, Step},
    troupe::Troupe,
};

const TABLES: &str = "CREATE TABLE transfers (n serial, tag bigint); \
                      CREATE TABLE effects (n serial, tag bigint)";
const PRODUCERS: u32 = 2;
const MOST_REPLICAS: usize = 4;

/// How long and how hard to run.
#[derive(Clone, Debug, clap::Args)]
pub struct Plan {
    /// The broker to start.
    pub broker: BrokerKind,
    /// Chooses the faults, their victims, and the events that fail.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Go on until so many faults have been inflicted.
    #[arg(long, default_value_t = 112, value_parser = clap::value_parser!(u64).range(..=2000))]
    pub faults: u64,
    /// Go on until so many emits have been confirmed, for at most an hour.
    #[arg(long, default_value_t = 1_000_000)]
    pub events: u64,
    /// Emits a second, while the broker takes them.
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(100..=50_000))]
    pub rate: u32,
    /// The lease and the drain, in milliseconds. Long faults last one and a half times this.
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u64).range(500..=10_000))]
    pub lease: u64,
    /// The milliseconds between one fault's end and the next one's start.
    #[arg(long, default_value_t = 1500, value_parser = clap::value_parser!(u64).range(..=60_000))]
    pub pause: u64,
}

struct Run<'a> {
    troupe: Troupe<'a>,
    broker: &'a Broker,
    postgres: &'a Postgres,
    outbox: &'a Outbox,
    recorder: Recorder,
    lease: Duration,
}

/// Carries out `plan` with the `faults` binary at `program`. The stage has the history.
pub async fn run(program: &Path, plan: &Plan) -> (Report, Stage) {
    let (broker, postgres) = (Broker::start(plan.broker), Postgres::start());
    let database = postgres.database();
    database.psql(TABLES);
    let outbox = Outbox::connect(&database.url()).await.expect("connect to PostgreSQL");
    let (lease, pause) = (Duration::from_millis(plan.lease), Duration::from_millis(plan.pause));
    let setup = Setup {
        lease,
        drain: lease,
        seed: plan.seed,
        rate: plan.rate / PRODUCERS,
        database: Some(database.url()),
        ..Setup::default()
    };
    let mut stage = Stage::new(program, setup);
    let (recorder, mut history) = (stage.recorder.clone(), stage.history());
    let troupe = Troupe::new(&mut stage, &broker);
    let mut run =
        Run { troupe, broker: &broker, postgres: &postgres, outbox: &outbox, recorder, lease };
    for roles in [&Role::SERVICES[..], &[Role::Producer, Role::Caller, Role::Teller]] {
        roles.iter().chain(roles).for_each(|&role| run.troupe.add(role));
        run.troupe.wait_until_ready();
    }

    let mut checker = Checker::default();
    let mut steps = schedule::steps(plan.seed);
    let deadline = Instant::now() + Duration::from_secs(3600);
    let mut inflicted = 0;
    while Instant::now() < deadline {
        sleep(pause).await;
        checker.extend(&mut history);
        if inflicted >= plan.faults && checker.confirmed() >= plan.events {
            break;
        }
        if let Some(step) = steps.next().filter(|_| plan.faults > 0) {
            run.inflict(step).await;
            inflicted += 1;
        }
    }
    broker.proxy().heal();
    run.troupe.wait_until_ready();
    run.troupe.dismiss(&[Role::Producer, Role::Caller, Role::Teller]);
    // A relay with no load of its own sends what the others have left.
    run.troupe.add(Role::Relay);
    let Run { mut troupe, recorder, .. } = run;
    let app = troupe.stage().connect(&broker.url()).await;
    let admin = Admin::new(&app.client());
    let in_outbox = settle(async || {
        let statuses = outbox.status(None).await.ok()?;
        Some(statuses.iter().map(|status| status.pending + status.parked).sum())
    });
    recorder.record(Fact::Pending(Role::Relay, in_outbox.await));
    for service in Role::SERVICES {
        let in_broker = settle(async || {
            let backlogs = admin.service(&service.service()).await.ok()?.backlogs;
            Some(backlogs.iter().map(|backlog| backlog.unread + backlog.in_hand).sum())
        });
        recorder.record(Fact::Pending(service, in_broker.await));
    }
    troupe.dismiss(&[Role::Relay, Role::Billing, Role::Shipping]);

    for service in Role::SERVICES {
        stage.record_dead_letters(&admin, service).await;
    }
    let tables: [(_, fn(_) -> _); 2] = [("transfers", Fact::Committed), ("effects", Fact::Effect)];
    for (table, fact) in tables {
        for tag in database.psql(&format!("SELECT tag FROM {table} ORDER BY n")).lines() {
            recorder.record(fact(Tag(tag.parse().expect("a number"))));
        }
    }
    checker.extend(history);
    let report = checker.report();
    if !report.violations.is_empty() {
        stage.keep();
    }
    (report, stage)
}

/// Waits until nothing is pending, for as long as it keeps getting less. Gives what is left.
async fn settle(pending: impl AsyncFn() -> Option<u64>) -> u64 {
    let (mut least, mut since) = (u64::MAX, Instant::now());
    while least > 0 && since.elapsed() < LIMIT {
        match pending().await {
            Some(left) if left < least => (least, since) = (left, Instant::now()),
            _ => {}
        }
        sleep(Duration::from_millis(250)).await;
    }
    least
}

impl Run<'_> {
    async fn inflict(&mut self, Step { fault, choice }: Step) {
        let (service, choice) = (Role::SERVICES[choice % 2], choice / 2);
        let replica = self.troupe.choose(service, choice);
        let (proxy, past_the_lease) = (self.broker.proxy(), self.lease * 3 / 2);
        self.recorder.record(Fact::Fault(fault));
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
            Fault::PauseReplica => self.freeze(replica, self.lease / 3).await,
            Fault::FreezeReplica => self.freeze(replica, past_the_lease).await,
            Fault::FreezeRelay => {
                self.freeze(self.active_relay(choice).await, past_the_lease).await;
            }
            Fault::Scale => self.scale(service, choice),
            Fault::RestartBroker => self.broker.restart(),
            Fault::FreezeBroker => {
                self.broker.freeze();
                sleep(past_the_lease).await;
                self.broker.thaw();
            }
            Fault::RestartDatabase => self.postgres.restart(),
            Fault::Cut => proxy.cut(),
            Fault::Partition => {
                proxy.silence();
                sleep(past_the_lease).await;
                proxy.heal();
            }
            Fault::Silence => drop(proxy.silence_open()),
        }
        self.recorder.record(Fact::Lifted(fault));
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

    /// The teller that holds the outbox's lease, or any if none does.
    async fn active_relay(&self, choice: usize) -> ActorId {
        let statuses = self.outbox.status(None).await.unwrap_or_default();
        let holder = statuses.into_iter().find_map(|status| status.relay);
        let holder = holder.and_then(|replica| self.troupe.with_replica_id(&replica));
        holder.unwrap_or_else(|| self.troupe.choose(Role::Teller, choice))
    }
}
