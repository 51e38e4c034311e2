//! One run: start everything, inflict the schedule, let the system settle, and check.

use std::{path::Path, time::Duration};

use postroad::{Admin, outbox::Outbox};
use postroad_testbed::{LIMIT, Postgres};
use tokio::time::{Instant, sleep};

use super::{
    Broker, BrokerKind, Checker, Fault, Report, Stage,
    actor::{Role, Setup, Version},
    history::{Fact, Tag},
    inflict::System,
    schedule,
    troupe::Troupe,
};

const TABLES: &str = "CREATE TABLE transfers (n serial, tag bigint); \
                      CREATE TABLE effects (n serial, tag bigint)";
const PRODUCERS: u32 = 2;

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
    /// The lease in milliseconds [default: 2000, or 6000 on three Kafka nodes].
    #[arg(long, value_parser = clap::value_parser!(u64).range(500..=10_000))]
    pub lease: Option<u64>,
    /// The milliseconds between one fault's end and the next one's start.
    #[arg(long, default_value_t = 1500, value_parser = clap::value_parser!(u64).range(..=60_000))]
    pub pause: u64,
    /// Deal only these faults, and not the broker's whole round.
    #[arg(long, value_delimiter = ',', value_name = "FAULTS")]
    pub only: Vec<Fault>,
}

impl Plan {
    /// Says what is wrong with a plan that cannot be carried out.
    pub fn check(&self) -> Result<(), String> {
        let broker = self.broker;
        if let Some(fault) = self.only.iter().find(|fault| !fault.applies_to(broker)) {
            return Err(format!("the fault {fault:?} cannot be done to the broker {broker:?}"));
        }
        if broker == BrokerKind::KafkaCluster && self.lease() < broker.short_lease() {
            return Err("on its default settings Kafka accepts no lease below 6000 ms".into());
        }
        Ok(())
    }

    fn lease(&self) -> Duration {
        self.lease.map_or(self.broker.short_lease(), Duration::from_millis)
    }

    fn round(&self) -> Vec<Fault> {
        if self.only.is_empty() { Fault::round(self.broker) } else { self.only.clone() }
    }
}

/// Carries out `plan` with the `faults` binary at `program`. The stage has the history.
pub async fn run(program: &Path, plan: &Plan) -> (Report, Stage) {
    let (broker, postgres) = (Broker::start(plan.broker), Postgres::start());
    let database = postgres.database();
    database.psql(TABLES);
    let outbox = Outbox::connect(&database.url()).await.expect("connect to PostgreSQL");
    let setup = Setup {
        lease: plan.lease(),
        version: Version::CROWDED,
        seed: plan.seed,
        rate: plan.rate / PRODUCERS,
        database: Some(database.url()),
        ..Setup::default()
    };
    let mut stage = Stage::new(program, setup);
    let (recorder, mut history) = (stage.recorder.clone(), stage.history());
    let mut system = System {
        previous_version: stage.setup.version,
        troupe: Troupe::new(&mut stage, &broker),
        broker: &broker,
        postgres: &postgres,
        outbox: &outbox,
    };
    for roles in [&Role::SERVICES[..], &[Role::Producer, Role::Caller, Role::Teller]] {
        roles.iter().chain(roles).for_each(|&role| system.troupe.add(role));
        system.troupe.wait_until_ready();
    }

    let mut checker = Checker::default();
    let mut steps = schedule::steps(plan.round(), plan.seed);
    let deadline = Instant::now() + Duration::from_secs(3600);
    let mut inflicted = 0;
    while Instant::now() < deadline {
        sleep(Duration::from_millis(plan.pause)).await;
        checker.extend(&mut history);
        if inflicted >= plan.faults && checker.confirmed() >= plan.events {
            break;
        }
        if let Some(step) = steps.next().filter(|_| plan.faults > 0) {
            system.inflict(step).await;
            inflicted += 1;
        }
    }
    system.lift_all();
    system.troupe.wait_until_ready();
    system.troupe.dismiss(&[Role::Producer, Role::Caller, Role::Teller]);
    // A relay with no load of its own sends what the others have left.
    system.troupe.add(Role::Relay);
    let mut troupe = system.troupe;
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
