//! A short round of faults on each cluster.
//!
//! This is a test program of its own, so that the nodes do not share the processors with the other
//! rounds. On a starved machine, work stands still for no fault of Postroad's.

mod round;

use postroad_tests::faults::{BrokerKind, Fault, Plan};

use round::{keeps_every_guarantee, one_round};

const PROGRAM: &str = env!("CARGO_BIN_EXE_faults");

/// The faults that only a cluster has, and one of each other kind.
const FAULTS: [Fault; 7] = [
    Fault::KillNode,
    Fault::FreezeNode,
    Fault::CutOffNode,
    Fault::SlowLink,
    Fault::KillReplica,
    Fault::RemoveHandler,
    Fault::Rollback,
];

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_redis_cluster() {
    let faults = [&FAULTS[..], &[Fault::FullVolatileLru]].concat();
    keeps_every_guarantee(Plan { rate: 200, ..one_round(BrokerKind::RedisCluster, &faults) }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_three_kafka_nodes() {
    keeps_every_guarantee(Plan { rate: 200, ..one_round(BrokerKind::KafkaCluster, &FAULTS) }).await;
}
