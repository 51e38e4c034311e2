//! The failure of one node of a cluster, which lasts until the others have taken its work.

use std::time::Duration;

use postroad_testbed::{Redis, RedisCluster, eventually};
use tokio::time::sleep;

use crate::faults::{Broker, actor::Role, broker::redis_info};

/// Kafka moves a silent node's partitions after 9 s, and needs about 3 s more if it was the controller.
const KAFKA_FAILOVER: Duration = Duration::from_secs(14);
/// How long a Redis node stays away once its replica has taken over.
const AFTER_REDIS_FAILOVER: Duration = Duration::from_secs(2);

/// A node that the service depends on.
pub(super) fn busy_node(broker: &Broker, namespace: &str, service: Role, choice: usize) -> usize {
    match broker {
        Broker::Redis(_) | Broker::Kafka(_) | Broker::Nats(_) => 0,
        Broker::RedisCluster(cluster, _) => {
            // Most events, the outbox's events, and the registry.
            let hash_tag = ["order", "order", "transfer", namespace][choice % 4];
            cluster.owner_of(cluster.slot_of(hash_tag))
        }
        // Every node leads partitions, but only one keeps the service's group.
        Broker::KafkaCluster(cluster) => {
            let group = format!("{namespace}.service.{}", service.service());
            (cluster.coordinator_of(&group) + [0, 0, 1, 2][choice % 4]) % cluster.nodes().len()
        }
    }
}

pub(super) async fn kill(broker: &Broker, node: usize) {
    take_away(broker, node, Broker::kill, Broker::restart).await;
}

pub(super) async fn freeze(broker: &Broker, node: usize) {
    take_away(broker, node, Broker::freeze, Broker::thaw).await;
}

type Control = fn(&Broker, usize);

async fn take_away(broker: &Broker, node: usize, stop: Control, resume: Control) {
    let Broker::RedisCluster(cluster, _) = broker else {
        stop(broker, node);
        sleep(KAFKA_FAILOVER).await;
        resume(broker, node);
        // Otherwise the next fault could take a second node away, which three cannot survive.
        if let Broker::KafkaCluster(cluster) = broker {
            cluster.wait_until_whole();
        }
        return;
    };
    let primary = &cluster.nodes()[node];
    let replica = pause_until_replicated(cluster, primary).await;
    stop(broker, node);
    eventually("the replica takes over", || redis_info(replica, "role") == "master").await;
    sleep(AFTER_REDIS_FAILOVER).await;
    resume(broker, node);
    cluster.wait_until_whole();
    assert_eq!(primary.cli(["CLIENT", "UNPAUSE"]), "OK");
}

/// Makes the primary hold back all writes, and returns its replica once that has all that it has.
///
/// Redis confirms a write before its replica has it, and so does a thawed primary that has yet to
/// learn of its successor. Without the pause, a loss could be Redis's as well as Postroad's.
async fn pause_until_replicated<'a>(cluster: &'a RedisCluster, primary: &Redis) -> &'a Redis {
    let follows_it = |node: &&Redis| {
        redis_info(node, "role") == "slave"
            && redis_info(node, "master_port") == primary.port().to_string()
    };
    let replica = cluster.nodes().iter().find(follows_it).expect("each primary has a replica");
    assert_eq!(primary.cli(["CLIENT", "PAUSE", "600000", "WRITE"]), "OK");
    eventually("the replica has caught up", || {
        redis_info(replica, "master_repl_offset") == redis_info(primary, "master_repl_offset")
    })
    .await;
    replica
}
