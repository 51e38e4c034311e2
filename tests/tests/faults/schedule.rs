//! One round of every fault on each broker of one node.

use postroad_tests::faults::{BrokerKind, Fault, Plan};

use crate::round::{keeps_every_guarantee, one_round};

async fn survives_a_round(broker: BrokerKind) {
    let plan = Plan { events: 3000, ..one_round(broker, &Fault::round(broker)) };
    let report = keeps_every_guarantee(plan).await;
    assert!(report.dead_letters > 0, "no event failed for good:\n{report}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_redis() {
    survives_a_round(BrokerKind::Redis).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_kafka() {
    survives_a_round(BrokerKind::Kafka).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_nats() {
    survives_a_round(BrokerKind::Nats).await;
}

/// Only what follows the last eviction is owed, so each policy has a run of its own.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_redis_has_evicted_its_streams() {
    for fault in [Fault::FullAllkeysLru, Fault::FullAllkeysLfu, Fault::FullAllkeysRandom] {
        let plan = Plan { pause: 4000, ..one_round(BrokerKind::Redis, &[fault]) };
        let report = keeps_every_guarantee(plan).await;
        assert!(report.losses_reported > 0, "nothing was evicted:\n{report}");
    }
}
