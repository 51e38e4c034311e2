//! Topics that others own, and records that others write or read.

use std::{ffi::OsStr, io::Write, os::unix::ffi::OsStrExt, process::Command};

use futures::{TryStreamExt, future::join_all};
use postroad::{Bytes, Counter, ErrorKind, HandlerError, Router};
use postroad_core::Outlet;
use postroad_kafka::ExternalTopic;
use postroad_testbed::{Kafka, LIMIT, Process, eventually, eventually_async};
use rdkafka::{
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord, Producer},
};

use crate::support::{Raw, Seen, app, backlog, count, fresh_name, stop, transport};

fn kcat<A: AsRef<OsStr>>(topic: &str, arguments: &[A], input: &str) -> String {
    let mut command = Command::new("kcat");
    command.args(["-q", "-b", Kafka::shared().direct_address(), "-t", topic]).args(arguments);
    let (kcat, mut stdin) = Process::spawn_with_stdin(&mut command);
    stdin.write_all(input.as_bytes()).unwrap();
    drop(stdin);
    assert!(kcat.wait().success(), "{}", kcat.stderr());
    kcat.stdout()
}

async fn external_topic(partitions: i32) -> String {
    let topic = format!("{}_ledger.v1", fresh_name());
    Raw(Kafka::shared()).create(&topic, partitions, &[]).await;
    topic
}

fn headers(pairs: &[(&str, Option<&[u8]>)]) -> OwnedHeaders {
    pairs.iter().fold(OwnedHeaders::new(), |all, &(key, value)| all.insert(Header { key, value }))
}

#[tokio::test]
async fn foreign_records_are_handled_as_they_are() {
    let (topic, seen) = (external_topic(1).await, Seen::default());
    let arguments: [&[u8]; 18] = [
        b"-P",
        b"-K:",
        b"-Z",
        b"-zzstd",
        b"-H",
        b"null",
        b"-H",
        b"empty=",
        b"-H",
        b"bytes=\xff\xfe",
        b"-H",
        b"twice=1",
        b"-H",
        b"twice=2",
        b"-H",
        b"\xff=unreadable name",
        b"-H",
        b"postroad-id=x",
    ];
    let long = "compressible ".repeat(100);
    kcat(&topic, &arguments.map(OsStr::from_bytes), &format!("k:{long}\nk:\n"));
    Raw(Kafka::shared()).produce(FutureRecord::to(&topic).key(&b"k"[..]).payload(b"")).await;

    let kafka = transport(Kafka::shared()).external(topic.as_str());
    let worker = app("worker", &fresh_name(), kafka).routes(seen.events("*.v1"));
    let worker = worker.start().await.unwrap();
    let all = seen.until(3).await;
    let (first, body) = &all[0];
    assert_eq!((first.subject().as_str(), first.key(), first.source()), (&*topic, Some("k"), ""));
    assert_eq!((first.id().to_string(), body), (format!("{topic}:0:0"), &Bytes::from(long)));
    let headers: Vec<_> = first.headers().iter().collect();
    let expected: [(_, Option<&[u8]>); 7] = [
        ("null", None),
        ("empty", Some(b"")),
        ("bytes", Some(b"\xff\xfe")),
        ("twice", Some(b"1")),
        ("twice", Some(b"2")),
        ("\u{fffd}", None),
        ("original-postroad-id", Some(b"x")),
    ];
    assert_eq!(headers, expected);
    let tombstones: Vec<_> = all.iter().map(|(context, _)| context.is_tombstone()).collect();
    assert_eq!(tombstones, [false, true, false]);
    worker.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_external_topic_gets_no_envelope_and_takes_no_calls() {
    let topic = external_topic(1).await;
    let external =
        || transport(Kafka::shared()).external(ExternalTopic::new(&topic).key_header("tenant"));
    let sender = app("sender", &fresh_name(), external()).start().await.unwrap();
    let client = sender.client();
    client.emit(&topic, &[1250]).header("tenant", "t1").await.unwrap();
    client.emit(&topic, ()).key("t2").tombstone().await.unwrap();
    let read = kcat(&topic, &["-C", "-e", "-Z", "-f", "%k|%s|%h\n"], "");
    assert_eq!(read.lines().collect::<Vec<_>>(), ["t1|[1250]|tenant=t1", "t2|NULL|"]);

    assert_eq!(client.send::<()>(&topic, &1).await.unwrap_err().kind(), ErrorKind::Unsupported);
    let serves = Router::new().request(topic.as_str(), async || Ok::<_, HandlerError>(()));
    let error = app("worker", &fresh_name(), external()).routes(serves).start().await.unwrap_err();
    assert!(error.message().contains("takes no calls"), "{error}");
    sender.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_external_topic_is_never_created() {
    let (namespace, missing) = (fresh_name(), fresh_name());
    let worker =
        |topic: &str| app("worker", &namespace, transport(Kafka::shared()).external(topic));
    let error =
        worker(&missing).routes(Seen::default().events(&missing)).start().await.unwrap_err();
    assert!(error.message().contains(&format!("{missing} does not exist")), "{error}");
    let error = worker(&format!("{namespace}.inbox.x")).start().await.unwrap_err();
    assert!(error.message().contains("the namespace's own"), "{error}");
}

#[tokio::test]
async fn a_foreign_tombstone_that_fails_keeps_its_key_as_a_dead_letter() {
    let topic = external_topic(1).await;
    kcat(&topic, &["-P", "-K:", "-Z", "-H", "tenant=t1"], "k:\n");
    let fails =
        Router::new().event(topic.as_str(), async || Err::<(), _>(HandlerError::from("no")));
    let kafka = transport(Kafka::shared()).external(topic.as_str());
    let worker =
        app("worker", &fresh_name(), kafka).routes(fails).attempts(1).start().await.unwrap();
    let client = worker.client();
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    let letters = || async {
        operations.dead_letters("worker").await.unwrap().try_collect::<Vec<_>>().await.unwrap()
    };
    eventually_async("it is a dead letter", || async { !letters().await.is_empty() }).await;
    let event = letters().await.remove(0).letter.envelope;
    assert_eq!(
        (event.payload, event.key, event.subject.as_str()),
        (None, Some("k".into()), &*topic)
    );
    assert_eq!((event.headers.len(), event.headers.get("tenant")), (1, Some("t1")));
    worker.shutdown().await.unwrap();
}

#[tokio::test]
async fn other_clients_read_and_write_the_namespaces_events() {
    let (namespace, seen) = (fresh_name(), Seen::default());
    let worker = app("worker", &namespace, transport(Kafka::shared())).routes(seen.events("job.*"));
    let worker = worker.start().await.unwrap();
    let topic = format!("{namespace}.event.job");
    let id = worker.client().emit("job.added", &[7]).key("k").header("own", "1").await.unwrap();
    let time = seen.until(1).await[0].0.timestamp().duration_since(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(
        kcat(&topic, &["-C", "-e", "-f", "%k|%s|%h\n"], "").trim(),
        format!("k|[7]|postroad-message=1 job.added worker {} {id},own=1", time.as_millis())
    );

    kcat(&topic, &["-P", "-H", "postroad-subject=job.typed"], "[8]\n");
    let (context, body) = &seen.until(2).await[1];
    assert_eq!((context.subject().as_str(), &body[..]), ("job.typed", &b"[8]"[..]));
    worker.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_reply_never_leaves_the_namespace() {
    let (namespace, outside) = (fresh_name(), external_topic(1).await);
    let worker =
        app("worker", &namespace, transport(Kafka::shared())).routes(Seen::default().worker());
    let worker = worker.start().await.unwrap();
    let (topic, address) = (format!("{namespace}.requests.worker"), format!("{outside}:0"));
    let request = headers(&[
        ("postroad-subject", Some(b"job.ask")),
        ("postroad-reply-to", Some(address.as_bytes())),
    ]);
    Raw(Kafka::shared())
        .produce(FutureRecord::to(&topic).payload(&b"1"[..]).headers(request))
        .await;
    eventually("it is a dead letter", || {
        crate::support::count(&worker, postroad::Counter::DeadLetters) == 1
    })
    .await;
    worker.shutdown().await.unwrap();
    assert_eq!(kcat(&outside, &["-C", "-e"], ""), "");
}

#[tokio::test]
async fn commits_pass_the_gaps_that_transactions_leave() {
    let (namespace, topic, seen) = (fresh_name(), external_topic(1).await, Seen::default());
    let raw = Raw(Kafka::shared());
    let producer: FutureProducer = raw.client(&[("transactional.id", &namespace)]);
    producer.init_transactions(LIMIT).unwrap();
    for (word, commits) in [("one", true), ("aborted", false), ("two", true)] {
        producer.begin_transaction().unwrap();
        producer.send(FutureRecord::to(&topic).key("k").payload(word), LIMIT).await.unwrap();
        if commits {
            producer.commit_transaction(LIMIT)
        } else {
            producer.abort_transaction(LIMIT)
        }
        .unwrap();
    }
    let kafka = transport(Kafka::shared()).external(topic.as_str());
    let worker =
        app("worker", &namespace, kafka).routes(seen.events(&topic)).start().await.unwrap();
    let group = format!("{namespace}.service.worker");
    eventually("the commit is past the last marker", || {
        raw.commit_of(&group, &topic, 0).0 == Some(6)
    })
    .await;
    assert_eq!(seen.bodies(), ["one", "two"]);
    worker.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_key_goes_to_the_partition_that_a_java_producer_picks() {
    let topic = external_topic(7).await;
    let keys: Vec<_> = (0..30).map(|n| "ké".repeat(n % 5) + &"y".repeat(n / 5)).collect();
    let lines: String = keys.iter().map(|key| format!("{key}\tjava\n")).collect();
    Kafka::shared().console_produce(&topic, &["--reader-property", "parse.key=true"], &lines);
    let kafka = transport(Kafka::shared()).external(topic.as_str());
    let sender = app("sender", &fresh_name(), kafka).start().await.unwrap();
    let events = keys.iter().map(|key| sender.client().emit(&topic, Bytes::from("ours")).key(key));
    sender.client().emit_all(events).await.unwrap();
    sender.shutdown().await.unwrap();

    let read = kcat(&topic, &["-C", "-e", "-f", "%s %p %k\n"], "");
    let places = |by| {
        read.lines()
            .filter_map(|line| line.strip_prefix(by))
            .collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(places("java").len(), keys.len(), "{read}");
    assert_eq!(places("ours"), places("java"));
}

#[tokio::test]
async fn the_markers_of_transactions_are_neither_backlog_nor_lost_data() {
    let (topic, namespace, seen) = (external_topic(1).await, fresh_name(), Seen::default());
    let raw = Raw(Kafka::shared());
    let start = || {
        let kafka = transport(raw.0).external(topic.as_str());
        app("worker", &namespace, kafka).routes(seen.events(&topic)).start()
    };
    let worker = start().await.unwrap();
    let producer: FutureProducer = raw.client(&[("transactional.id", &topic)]);
    producer.init_transactions(LIMIT).unwrap();
    for word in ["committed", "aborted"] {
        producer.begin_transaction().unwrap();
        producer.send(FutureRecord::<(), _>::to(&topic).payload(word), LIMIT).await.unwrap();
        match word {
            "committed" => producer.commit_transaction(LIMIT).unwrap(),
            _ => producer.abort_transaction(LIMIT).unwrap(),
        }
    }
    let group = format!("{namespace}.service.worker");
    eventually("the commit passes both markers", || raw.commit_of(&group, &topic, 0).0 == Some(4))
        .await;
    assert_eq!(backlog(&worker, "worker", &topic).await, 0);
    stop([worker]).await;

    raw.delete_records(&topic, 4).await;
    let worker = start().await.unwrap();
    assert_eq!((seen.bodies(), count(&worker, Counter::DataLosses)), (vec!["committed".into()], 0));
    stop([worker]).await;
}

#[tokio::test]
async fn a_topics_size_limit_applies_to_each_event_and_not_to_a_batch() {
    let (external, namespace, seen) = (fresh_name(), fresh_name(), Seen::default());
    for topic in [&external, &format!("{namespace}.event.job")] {
        Raw(Kafka::shared()).create(topic, 1, &[("max.message.bytes", "20000")]).await;
    }
    let kafka = transport(Kafka::shared()).external(external.as_str());
    let worker = app("worker", &namespace, kafka).routes(seen.events(&external));
    let worker = worker.start().await.unwrap();
    let (client, bodies) = (worker.client(), Vec::from_iter((0..1000).map(|n| format!("{n:200}"))));
    for subject in [&external, "job.added"] {
        let emit = |body: &String| client.emit(subject, Bytes::from(body.clone()));
        // The limit of one of the namespace's topics is found by a refusal, which a later batch may pass.
        let in_order = |body| if subject == external { emit(body).key("one") } else { emit(body) };
        let emits = join_all(bodies.iter().map(|body| in_order(body).into_future())).await;
        assert_eq!(emits.into_iter().find_map(Result::err).map(|error| error.to_string()), None);
        let refusal = emit(&"x".repeat(20_000)).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::TooLarge, "{refusal}");
    }
    seen.until(1000).await;
    assert!(seen.bodies() == bodies);
    stop([worker]).await;
}
