//! Faults of the broker that the conformance suite cannot cause.

use std::time::Duration;

use futures::future::join_all;
use postroad::{App, Bytes, Counter, ErrorKind, Router};
use postroad_core::Outlet;
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, LIMIT, eventually};
use rdkafka::{
    ClientConfig,
    consumer::{BaseConsumer, Consumer},
    mocking::MockCluster,
    types::{RDKafkaApiKey, RDKafkaRespErr},
};

use crate::support::{Disturbed, OnDrop, Raw, Seen, app, count, fresh_name, stop, transport};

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

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_key_keeps_its_order_while_another_topic_is_deleted() {
    let (turn, namespace, seen) = (Disturbed::take().await, fresh_name(), Seen::default());
    let sender = app("sender", &namespace, transport(turn.kafka).partitions(1));
    let sender = sender.start().await.unwrap();
    let client = sender.client();
    for subject in ["other.x", "job.opened"] {
        client.emit(subject, ()).await.unwrap();
    }
    Raw(turn.kafka).delete(&[format!("{namespace}.event.other")]).await;
    turn.kafka.proxy().delay(Duration::from_millis(50));
    let reopened = tokio::spawn(client.emit("other.x", ()).into_future());
    let mut emits = Vec::new();
    while !reopened.is_finished() {
        for _ in 0..5 {
            let mut emit = client.emit("job.added", &emits.len()).key("one").into_future();
            // The first poll gives it its place in line.
            assert!(futures::poll!(&mut emit).is_pending());
            emits.push(tokio::spawn(emit));
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let sent = emits.len();
    assert!(join_all(emits).await.into_iter().all(|emit| emit.unwrap().is_ok()));
    assert!(count(&sender, Counter::DataLosses) > 0);
    turn.kafka.proxy().heal();

    let worker = app("worker", &namespace, transport(turn.kafka)).routes(seen.events("job.added"));
    let worker = worker.start().await.unwrap();
    seen.until(sent).await;
    let misplaced = seen.bodies().into_iter().enumerate().find(|(n, body)| n.to_string() != *body);
    assert_eq!(misplaced, None);
    stop([sender, worker]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_messages_cross_a_slow_link_once() {
    let (turn, namespace, seen) = (Disturbed::take().await, fresh_name(), Seen::default());
    let large = Bytes::from(vec![b'x'; 990_000]);
    let start = |service, kafka: &Kafka, routes| {
        let kafka = transport(kafka).partitions(1).request_partitions(1);
        app(service, &namespace, kafka).routes(routes).start()
    };
    let answer = large.clone();
    let answers = Router::new().request("file.get", move || std::future::ready(answer.clone()));
    let near = start("near", &Kafka::at(turn.kafka.direct_address()), answers).await.unwrap();
    let far = start("far", turn.kafka, seen.events("job.added")).await.unwrap();
    // Each transfer then takes 7 s.
    turn.kafka.proxy().throttle(140_000);
    far.client().emit("job.added", large.clone()).await.unwrap();
    seen.until(1).await;
    assert!(far.client().send_as::<Bytes>("file.get", ()).await.unwrap() == large);
    turn.kafka.proxy().heal();
    stop([near, far]).await;
    let group = format!("{namespace}.service.far");
    assert_eq!(Raw(turn.kafka).commit_of(&group, &format!("{namespace}.event.job"), 0).0, Some(1));
    assert_eq!(seen.all().len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_broker_that_is_killed_and_comes_back_empty_is_recovered_from() {
    let (turn, seen) = (Disturbed::take().await, Seen::default());
    let worker = working(turn.kafka, &fresh_name(), &seen).await;
    assert!(worker.health().transports["default"].latency.is_some());
    turn.kafka.kill();
    let restart = OnDrop::new(|| turn.kafka.restart_empty());
    let client = worker.client();
    let emits = join_all((0..20).map(|n| client.emit("job.added", &n).into_future())).await;
    let errors: Vec<_> = emits.into_iter().map(Result::unwrap_err).collect();
    assert_eq!(errors[0].kind(), ErrorKind::PublishFailed);
    assert!(errors.iter().all(|error| error.is_same_failure(&errors[0])));
    eventually("the app is not ready", || !worker.health().is_ready()).await;
    let probe = || Outlet::of(&client).unwrap().transport().probe();
    probe().await.unwrap_err();

    drop(restart);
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
