//! Three nodes on Kafka's default settings.
//!
//! Tests start in the order of their names. Those that share the cluster thus run together, before
//! those in `nodes`, which need it to themselves.

mod access;
mod links;
mod nodes;
mod runs;
mod turn;

use postroad_kafka::KafkaTransport;

fn at(url: &str, partitions: u16) -> KafkaTransport {
    KafkaTransport::new(url).unwrap().partitions(partitions).request_partitions(partitions)
}
