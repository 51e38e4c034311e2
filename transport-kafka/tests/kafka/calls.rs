//! Calls that share their service's one topic, and the few cases in which a subject gets its own.

use std::time::Duration;

use futures::future::{join, try_join_all};
use postroad::{Admin, App, Bytes, Counter, ErrorKind, Json, Router};
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, LIMIT, eventually, eventually_async};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::{Header, OwnedHeaders},
    producer::FutureRecord,
};

use crate::support::{Latch, Raw, Seen, app, count, fresh_name, stop, transport};

/// Routes that answer each of `subjects` with `name`.
fn answering(name: &'static str, subjects: &[&str]) -> Router {
    let add = |routes: Router, subject: &&str| {
        routes.request(*subject, move || async move { Json(name) })
    };
    subjects.iter().fold(Router::new(), add)
}

async fn start(service: &str, namespace: &str, routes: Router) -> App {
    app(service, namespace, transport(Kafka::shared())).routes(routes).start().await.unwrap()
}

async fn ask(caller: &App, subject: &str) -> postroad::Result<String> {
    caller.client().send(subject, ()).await
}

/// The topics of single subjects, without the namespace.
fn subject_topics(namespace: &str) -> Vec<String> {
    let topics = Raw(Kafka::shared()).topics(namespace);
    let names = topics.iter().map(|topic| &topic[namespace.len() + 1..]);
    names.filter(|name| name.starts_with("call")).map(String::from).collect()
}

#[tokio::test]
async fn twenty_or_two_hundred_subjects_take_the_same_few_topics() {
    let raw = Raw(Kafka::shared());
    for subjects in [20, 200] {
        let (namespace, seen) = (fresh_name(), Seen::default());
        let in_segments = |what: &str| -> Vec<String> {
            (0..subjects).map(|n| format!("{}.{what}{n}", ["a", "b", "c"][n % 3])).collect()
        };
        let (requests, events) = (in_segments("ask"), in_segments("done"));
        let routes = answering("worker", &Vec::from_iter(requests.iter().map(String::as_str)));
        let routes = events.iter().fold(routes, |all, pattern| all.merge(seen.events(pattern)));
        let on_defaults = KafkaTransport::new(&raw.0.url()).unwrap();
        let worker = app("worker", &namespace, on_defaults).routes(routes).start().await.unwrap();
        for (request, event) in requests.iter().zip(&events) {
            ask(&worker, request).await.unwrap();
            worker.client().to("worker").send::<String>(request.as_str(), ()).await.unwrap();
            worker.client().emit(event.as_str(), ()).await.unwrap();
        }
        seen.until(subjects).await;
        stop([worker]).await;
        let topics = raw.partition_counts(&namespace);
        assert_eq!((topics.len(), topics.values().sum::<usize>()), (9, 63), "{topics:?}");
    }
}

/// Sends `calls` calls of `size` bytes to a route that is stuck, and others behind them. Returns the
/// topics that this added.
async fn pass_a_full_route(calls: usize, size: usize) -> Vec<String> {
    let (namespace, latch) = (fresh_name(), Latch::default());
    let slow = latch.clone();
    let routes =
        answering("quick", &["job.quick"]).request("job.slow", move || slow.clone().pass());
    let worker = app("worker", &namespace, transport(Kafka::shared()).request_partitions(1));
    let worker = worker.concurrency(2).handler_timeout(LIMIT).routes(routes).start().await.unwrap();
    let (client, body) = (worker.client(), Bytes::from(vec![b'x'; size]));
    let slow = (0..calls).map(|_| client.send_as::<Bytes>("job.slow", body.clone()).into_future());
    let overtake = async {
        let (reader, topic) = (Raw(Kafka::shared()), format!("{namespace}.requests.worker"));
        let reader: BaseConsumer = reader.client(&[]);
        let is_written = || reader.fetch_watermarks(&topic, 0, LIMIT).unwrap().1 == calls as i64;
        eventually("the slow calls are all in the topic", is_written).await;
        for _ in 0..5 {
            ask(&worker, "job.quick").await.unwrap();
        }
        assert_eq!(latch.started(), 2);
        latch.open.cancel();
    };
    join(try_join_all(slow), overtake).await.0.unwrap();
    stop([worker]).await;
    assert_eq!(latch.started(), calls);
    subject_topics(&namespace)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_queue_of_calls_holds_up_no_other_route_and_takes_no_topic() {
    assert_eq!(pass_a_full_route(2000, 10).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_of_calls_is_handed_over_and_holds_up_no_other_route() {
    for (calls, size) in [(15_000, 10), (60, 500_000)] {
        assert_eq!(pass_a_full_route(calls, size).await, ["call-to.worker.job.slow"]);
    }
}

#[tokio::test]
async fn calls_that_wait_in_a_replica_are_run_by_the_next_one() {
    let (namespace, latch) = (fresh_name(), Latch::default());
    let start = || {
        let slow = latch.clone();
        let routes = answering("", &["job.quick"]).request("job.slow", move || slow.clone().pass());
        let worker = app("worker", &namespace, transport(Kafka::shared()).request_partitions(1));
        worker.concurrency(1).drain(LIMIT).handler_timeout(LIMIT).routes(routes).start()
    };
    let caller = app("caller", &namespace, transport(Kafka::shared())).start().await.unwrap();
    let (first, client) = (start().await.unwrap(), caller.client());
    let calls =
        try_join_all((0..50).map(|_| client.send_as::<Bytes>("job.slow", ()).into_future()));
    let replace = async {
        eventually("one call runs", || latch.started() == 1).await;
        ask(&caller, "job.quick").await.unwrap();
        let take_over = async {
            let second = start().await.unwrap();
            eventually("the next replica runs one", || latch.started() == 2).await;
            latch.open.cancel();
            second
        };
        join(stop([first]), take_over).await.1
    };
    let (answers, second) = join(calls, replace).await;
    answers.unwrap();
    stop([second, caller]).await;
    assert_eq!(latch.started(), 50);
}

#[tokio::test]
async fn a_subject_that_only_a_new_replica_has_is_answered_by_it_and_waits_for_it() {
    let namespace = fresh_name();
    let new_build = || start("worker", &namespace, answering("new", &["job.old", "job.new"]));
    let old = start("worker", &namespace, answering("old", &["job.old"])).await;
    let new = new_build().await;
    for _ in 0..10 {
        assert_eq!(ask(&old, "job.new").await.unwrap(), "new");
    }
    stop([new]).await;

    let comeback = async {
        let waited = old.client().send::<String>("job.new", ()).timeout(Duration::from_secs(1));
        assert_eq!(waited.await.unwrap_err().kind(), ErrorKind::Timeout);
        new_build().await
    };
    let (answer, new) = join(ask(&old, "job.new"), comeback).await;
    assert_eq!(answer.unwrap(), "new");
    assert_eq!(subject_topics(&namespace), ["call-to.worker.job.new"]);
    stop([old, new]).await;
}

#[tokio::test]
async fn a_caller_that_alternates_two_subjects_reaches_both_replicas_with_each() {
    let (namespace, subjects) = (fresh_name(), ["job.a", "job.b"]);
    let first = start("worker", &namespace, answering("first", &subjects)).await;
    let second = start("worker", &namespace, answering("second", &subjects)).await;
    let mut answers = Vec::new();
    for subject in subjects.repeat(2) {
        answers.push(format!("{subject} {}", ask(&first, subject).await.unwrap()));
    }
    answers.sort();
    assert_eq!(answers, ["job.a first", "job.a second", "job.b first", "job.b second"]);
    stop([first, second]).await;
}

#[tokio::test]
async fn a_caller_follows_a_subject_to_another_service_and_to_its_removal() {
    let namespace = fresh_name();
    let caller = start("caller", &namespace, Router::new()).await;
    for service in ["first", "second.eu"] {
        let responder = start(service, &namespace, answering(service, &["job.ask"])).await;
        assert_eq!(ask(&caller, "job.ask").await.unwrap(), service);
        stop([responder]).await;
    }
    let by_name = caller.client().to("third").send::<String>("job.ask", ()).await;
    assert_eq!(by_name.unwrap_err().kind(), ErrorKind::NotFound);

    Admin::new(&caller.client()).remove_service("first").await.unwrap();
    let by_name = caller.client().to("first").send::<String>("job.ask", ()).await;
    assert_eq!(by_name.unwrap_err().kind(), ErrorKind::NotFound);
    let topics = Raw(Kafka::shared()).topics(&namespace);
    assert!(!topics.contains(&format!("{namespace}.requests.first")), "{topics:?}");
    stop([caller]).await;
}

#[tokio::test]
async fn a_store_that_was_deleted_is_written_again() {
    let (namespace, raw) = (fresh_name(), Raw(Kafka::shared()));
    let worker = start("worker", &namespace, answering("worker", &["job.ask"])).await;
    ask(&worker, "job.ask").await.unwrap();
    raw.delete(&[format!("{namespace}.store")]).await;
    ask(&worker, "job.ask").await.unwrap();
    let is_found = async || {
        let caller = start("caller", &namespace, Router::new()).await;
        let answer = ask(&caller, "job.ask").await;
        stop([caller]).await;
        answer.is_ok()
    };
    eventually_async("a new caller finds the subject", is_found).await;
    stop([worker]).await;
}

#[tokio::test]
async fn a_subjects_topic_that_may_not_be_created_is_named_and_harms_no_other_call() {
    let namespace = fresh_name();
    let forbidden = |service, routes| {
        let kafka = transport(Kafka::shared()).create_topics(false);
        app(service, &namespace, kafka).routes(routes).start()
    };
    let caller = start("caller", &namespace, Router::new()).await;
    stop([start("worker", &namespace, answering("", &["job.old", "job.new"])).await]).await;
    stop([start("other", &namespace, answering("", &["other.ask"])).await]).await;
    let worker = forbidden("worker", answering("worker", &["job.old"])).await.unwrap();

    let error = ask(&caller, "job.new").await.unwrap_err();
    assert!(error.message().contains(&format!("{namespace}.call-to.worker.job.new")), "{error}");
    let error = forbidden("other", answering("other", &["job.old"])).await.unwrap_err();
    assert!(error.message().contains(&format!("{namespace}.call.job.old")), "{error}");
    assert_eq!(ask(&caller, "job.old").await.unwrap(), "worker");
    assert_eq!(subject_topics(&namespace), [""; 0]);
    stop([worker, caller]).await;
}

/// The value of the record at this offset of a topic's first partition, once it is there.
async fn value_at(topic: &str, offset: i64) -> Vec<u8> {
    let reader: BaseConsumer = Raw(Kafka::shared()).client(&[("group.id", "raw")]);
    let mut start = TopicPartitionList::new();
    start.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
    reader.assign(&start).unwrap();
    let read = move || reader.poll(LIMIT).unwrap().unwrap().payload().unwrap().into();
    tokio::task::spawn_blocking(read).await.unwrap()
}

/// The side on version 1 is played by rdkafka alone.
#[tokio::test]
async fn calls_cross_between_format_versions_until_the_old_topics_are_deleted() {
    let (namespace, raw) = (fresh_name(), Raw(Kafka::shared()));
    let name = |topic| format!("{namespace}.{topic}");
    let (old_topics, replies) =
        (["call.job.ask", "call-to.worker.job.ask"].map(name), name("reply.old"));
    for topic in old_topics.iter().chain([&replies]) {
        raw.create(topic, 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    }
    let caller = start("caller", &namespace, Router::new()).await;
    let upgrade = async {
        assert_eq!(value_at(&old_topics[0], 0).await, b"null");
        start("worker", &namespace, answering("new", &["job.ask"])).await
    };
    let (answer, worker) = join(ask(&caller, "job.ask"), upgrade).await;
    assert_eq!(answer.unwrap(), "new");

    let address = format!("{replies}:0");
    for (nth, topic) in old_topics.iter().enumerate() {
        let headers = OwnedHeaders::new()
            .insert(Header { key: "postroad-message", value: Some("1 job.ask old 0 id") })
            .insert(Header { key: "postroad-reply-to", value: Some(&address) });
        raw.produce(FutureRecord::to(topic).payload(&b"null"[..]).headers(headers)).await;
        assert_eq!(value_at(&replies, nth as i64).await, br#""new""#);
    }

    raw.delete(&[&old_topics[..], &[name("homes.calls")]].concat()).await;
    let has_left = || raw.members(&name("calls.worker")).is_empty() && worker.health().is_ready();
    eventually("the worker reads the old topics no more", has_left).await;
    assert_eq!(ask(&caller, "job.ask").await.unwrap(), "new");
    assert_eq!(subject_topics(&namespace), [""; 0]);
    assert_eq!([&worker, &caller].map(|app| count(app, Counter::DataLosses)), [0, 0]);
    stop([worker, caller]).await;
}

#[tokio::test]
async fn calls_return_to_a_responder_on_version_1_once_the_store_is_deleted() {
    let (namespace, raw) = (fresh_name(), Raw(Kafka::shared()));
    let caller = start("caller", &namespace, Router::new()).await;
    let worker = start("worker", &namespace, answering("new", &["job.ask"])).await;
    ask(&caller, "job.ask").await.unwrap();
    stop([worker]).await;
    let old_topic = format!("{namespace}.call.job.ask");
    raw.create(&old_topic, 1, &[]).await;
    raw.delete(&[format!("{namespace}.store")]).await;

    let (client, reader) = (caller.client(), raw.client::<BaseConsumer>(&[]));
    let has_arrived = async || {
        let call = client.send::<String>("job.ask", ()).timeout(Duration::from_millis(500));
        assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Timeout);
        reader.fetch_watermarks(&old_topic, 0, LIMIT).unwrap().1 > 0
    };
    eventually_async("a call is in the old topic", has_arrived).await;
    stop([caller]).await;
}
