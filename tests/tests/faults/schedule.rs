//! One round of every fault, under a light load.

use postroad_tests::faults::{BrokerKind, Fault, Plan, run};

async fn keeps_every_guarantee(broker: BrokerKind) {
    let faults = Fault::ROUND.len() as u64;
    let plan = Plan { broker, seed: 1, faults, events: 3000, rate: 400, lease: 1500, pause: 600 };
    let (report, _) = run(crate::PROGRAM.as_ref(), &plan).await;
    assert!(report.violations.is_empty(), "{report}");
    let work = [report.confirmed, report.rows, report.dead_letters, report.calls_answered];
    assert!(!work.contains(&0), "some of the load never ran:\n{report}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_redis() {
    keeps_every_guarantee(BrokerKind::Redis).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_kafka() {
    keeps_every_guarantee(BrokerKind::Kafka).await;
}
