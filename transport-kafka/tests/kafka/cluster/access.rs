//! Creating topics, and ACLs.

use postroad::{Bytes, Counter, ErrorKind};
use postroad_testbed::{KafkaOperation, eventually};

use super::{at, turn::SharedTurn};
use crate::support::{Seen, app, count, fresh_name, stop};

#[tokio::test]
async fn new_topics_get_three_copies_unless_replication_is_set() {
    let cluster = SharedTurn::take().await;
    let url = cluster.url();
    for (transport, copies) in [(at(&url, 1), 3), (at(&url, 1).replication(2), 2)] {
        let namespace = fresh_name();
        let worker = app("worker", &namespace, transport).routes(Seen::default().worker());
        stop([worker.start().await.unwrap()]).await;
        let topics = cluster.topics(&namespace);
        assert!(topics.contains_key(&format!("{namespace}.dead.worker")));
        for (topic, partitions) in topics {
            assert_eq!(partitions[0].replicas.len(), copies, "{topic}");
        }
    }
}

#[tokio::test]
async fn a_forbidden_topic_fails_alone() {
    let cluster = SharedTurn::take().await;
    let namespace = fresh_name();
    cluster.allow(&format!("{namespace}."));
    cluster.deny(KafkaOperation::All, &format!("{namespace}.event.hidden"));
    cluster.deny(KafkaOperation::Write, &format!("{namespace}.event.sealed"));
    let sender = app("sender", &namespace, at(&cluster.restricted_url(), 1)).start().await.unwrap();
    let client = sender.client();
    for forbidden in ["hidden", "sealed"] {
        for _ in 0..16 {
            let refusal = client.emit(format!("{forbidden}.x"), ()).await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::PublishFailed, "{refusal}");
            assert!(refusal.message().contains(forbidden), "{refusal}");
            assert!(std::error::Error::source(&refusal).is_some(), "{refusal}");
        }
        client.emit("open.x", ()).await.unwrap();
    }
    stop([sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_topic_that_may_no_longer_be_read_is_named_and_holds_up_no_other() {
    let cluster = SharedTurn::take().await;
    let (namespace, seen) = (fresh_name(), Seen::default());
    let topic = format!("{namespace}.event.mail");
    cluster.allow(&format!("{namespace}."));
    let worker = app("worker", &namespace, at(&cluster.restricted_url(), 1));
    let routes = seen.events("job.added").merge(seen.events("mail.sent"));
    let worker = worker.routes(routes).start().await.unwrap();
    cluster.deny(KafkaOperation::Read, &topic);
    let is_named = || {
        let problem = worker.health().transports["default"].problem.clone();
        problem.is_some_and(|problem| problem.contains(&topic))
    };
    eventually("health names the topic", is_named).await;
    for subject in ["mail.sent", "job.added"] {
        worker.client().emit(subject, Bytes::from(subject)).await.unwrap();
    }
    seen.until(1).await;
    cluster.lift_denial(KafkaOperation::Read, &topic);
    seen.until(2).await;
    assert_eq!(seen.bodies(), ["job.added", "mail.sent"]);
    assert_eq!(count(&worker, Counter::DataLosses), 0);
    stop([worker]).await;
}
