//! Faults of the broker that the conformance suite cannot cause.

use std::time::Duration;

use futures::future::join_all;
use postroad::{App, Bytes, Counter, ErrorKind};
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, LIMIT, eventually};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    mocking::MockCluster,
    types::{RDKafkaApiKey, RDKafkaRespErr},
};

use crate::support::{Disturbed, Raw, Seen, app, count, fresh_name, patient, transport};

async fn working(kafka: &Kafka, namespace: &str, seen: &Seen) -> App {
    let worker = app("worker", namespace, transport(kafka).partitions(1).request_partitions(1));
    let worker = worker.publish_timeout(Duration::from_secs(10)).routes(seen.worker());
    let worker = worker.start().await.unwrap();
    seen.assert_working(&worker, "before").await;
    worker
}

#[tokio::test]
async fn a_topic_that_is_made_anew_at_once_is_read_from_its_start() {
    let (namespace, seen, raw) = (fresh_name(), Seen::default(), Raw(Kafka::shared()));
    let worker = working(raw.0, &namespace, &seen).await;
    let (group, topic) = (format!("{namespace}.service.worker"), format!("{namespace}.event.job"));
    eventually("the event is committed", || raw.commit_of(&group, &topic, 0).0 == Some(1)).await;
    raw.delete(std::slice::from_ref(&topic)).await;
    eventually("its commit has gone", || raw.commit_of(&group, &topic, 0).0 != Some(1)).await;
    // The new topic then ends where the worker's position is, so no fetch fails.
    let sender = app("sender", &namespace, transport(raw.0).partitions(1)).start().await.unwrap();
    seen.assert_working(&sender, "after").await;
    assert!(count(&worker, Counter::DataLosses) > 0);
    futures::try_join!(sender.shutdown(), worker.shutdown()).unwrap();
}

#[tokio::test]
async fn a_gap_left_by_retention_is_counted_and_a_deleted_group_starts_again() {
    let (namespace, seen, raw) = (fresh_name(), Seen::default(), Raw(Kafka::shared()));
    working(raw.0, &namespace, &seen).await.shutdown().await.unwrap();
    let sender = app("sender", &namespace, transport(raw.0)).start().await.unwrap();
    for word in ["expired", "kept"] {
        sender.client().emit("job.added", Bytes::from(word)).await.unwrap();
    }
    let mut before = TopicPartitionList::new();
    before.add_partition_offset(&format!("{namespace}.event.job"), 0, Offset::Offset(2)).unwrap();
    raw.admin().delete_records(&before, &patient()).await.unwrap();

    let start =
        || app("worker", &namespace, transport(raw.0)).routes(seen.events("job.added")).start();
    let worker = start().await.unwrap();
    seen.until(2).await;
    assert_eq!(count(&worker, Counter::DataLosses), 1);
    worker.shutdown().await.unwrap();

    let group = format!("{namespace}.service.worker");
    eventually("the group is empty", || raw.members(&group).is_empty()).await;
    assert!(raw.admin().delete_groups(&[&group], &patient()).await.unwrap()[0].is_ok());
    let worker = start().await.unwrap();
    seen.until(3).await;
    assert_eq!(seen.bodies(), ["before", "kept", "kept"]);
    futures::try_join!(sender.shutdown(), worker.shutdown()).unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_broker_that_is_killed_and_comes_back_empty_is_recovered_from() {
    let (turn, seen) = (Disturbed::take().await, Seen::default());
    let worker = working(turn.kafka, &fresh_name(), &seen).await;
    assert!(worker.health().transports["default"].latency.is_some());
    turn.kafka.kill();
    let client = worker.client();
    let emits = join_all((0..20).map(|n| client.emit("job.added", &n).into_future())).await;
    let errors: Vec<_> = emits.into_iter().map(Result::unwrap_err).collect();
    assert_eq!(errors[0].kind(), ErrorKind::PublishFailed);
    assert!(errors.iter().all(|error| error.is_same_failure(&errors[0])));
    eventually("the app is not ready", || !worker.health().is_ready()).await;
    let probe = || client.outlet().unwrap().transport().probe();
    probe().await.unwrap_err();

    turn.kafka.restart_empty();
    seen.assert_working(&worker, "after").await;
    probe().await.unwrap();
    assert!(count(&worker, Counter::DataLosses) > 0);
    worker.shutdown().await.unwrap();
}

#[tokio::test]
async fn connections_that_go_silent_are_redialled() {
    let (turn, seen) = (Disturbed::take().await, Seen::default());
    let worker = working(turn.kafka, &fresh_name(), &seen).await;
    // Each connection says which client it belongs to.
    for client in ["postroad-fetcher", "postroad-replies", "postroad-"] {
        assert!(turn.kafka.proxy().silence_matching(client) > 0);
        seen.assert_working(&worker, client).await;
    }
    assert_eq!(count(&worker, Counter::DataLosses), 0);
    worker.shutdown().await.unwrap();
}

/// A real broker does this only in the moment in which it becomes a partition's leader.
#[tokio::test]
async fn an_emit_whose_batch_was_refused_and_then_overtaken_is_not_confirmed() {
    const TOPIC: &str = "mock.event.job";
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic(TOPIC, 1, 1).unwrap();
    let kafka = KafkaTransport::new(&format!("kafka://{}", cluster.bootstrap_servers())).unwrap();
    let sender = app("sender", "mock", kafka.set("batch.num.messages", "1")).start().await.unwrap();
    cluster.broker_round_trip_time(1, Duration::from_millis(50)).unwrap();
    let not_leader = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION;
    cluster.request_errors(RDKafkaApiKey::Produce, &[not_leader]);

    let emits = join_all((0..3).map(|n| sender.client().emit("job.added", &n).into_future())).await;
    let confirmed = emits.iter().filter(|emit| emit.is_ok()).count() as i64;
    let mut config = ClientConfig::new();
    let raw: BaseConsumer =
        config.set("bootstrap.servers", cluster.bootstrap_servers()).create().unwrap();
    let (_, stored) = raw.fetch_watermarks(TOPIC, 0, LIMIT).unwrap();
    assert!(confirmed > 0 && confirmed == stored, "{stored} are stored: {emits:?}");
    sender.shutdown().await.unwrap();
}
