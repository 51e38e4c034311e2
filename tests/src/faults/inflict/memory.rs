//! A Redis that is at its `maxmemory`.

use std::time::Duration;

use postroad_testbed::Redis;
use tokio::time::{Instant, sleep};

use crate::faults::{Broker, Fault, broker::redis_info};

/// Keeps every node full for `duration`, under the fault's eviction policy.
pub(super) async fn keep_full(broker: &Broker, fault: Fault, duration: Duration) {
    let policy = fault.eviction_policy().expect("a fault that fills Redis");
    let (nodes, end) = (broker.redis_nodes(), Instant::now() + duration);
    nodes.iter().for_each(|node| configure(node, "maxmemory-policy", policy));
    // Postroad makes room by trimming, so the limit follows it down.
    while Instant::now() < end {
        for node in nodes {
            let used = redis_info(node, "used_memory").parse::<u64>().expect("a number of bytes");
            configure(node, "maxmemory", &(used * 3 / 4).to_string());
        }
        sleep(Duration::from_millis(500)).await;
    }
    nodes.iter().for_each(|node| configure(node, "maxmemory", "0"));
}

fn configure(node: &Redis, name: &str, value: &str) {
    assert_eq!(node.cli(["CONFIG", "SET", name, value]), "OK", "setting {name} to {value}");
}
