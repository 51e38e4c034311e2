//! URLs, settings, security and the creation of topics.

use std::time::Duration;

use postroad::{Bytes, ErrorKind, HandlerError, Router};
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, Port};

use crate::support::{Raw, Seen, app, fresh_name, secured, transport};

fn refusal(url: &str) -> String {
    let error = KafkaTransport::new(url).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{url}");
    error.message().into()
}

#[test]
fn hosts_get_the_usual_port_and_no_secret_shows() {
    let kafka =
        KafkaTransport::new(" KAFKA://me:hunter2@one,two:19092,[::1]/?ssl.key.password=hunter3\n");
    let shown = format!("{:?}", kafka.unwrap());
    assert_eq!(shown, r#"KafkaTransport { brokers: "one:9092,two:19092,[::1]:9092", .. }"#);
}

#[test]
fn a_wrong_url_is_refused_with_its_cause_and_without_its_password() {
    for (url, cause) in [
        ("redis://me:hunter2@host", "kafka://"),
        ("kafka://", "hosts"),
        ("kafka://me:hunter2", "hosts"),
        ("kafka://me:hunter2?x@host", "hosts"),
        ("kafka://host,", "hosts"),
        ("kafka://host/topic", "hosts"),
        ("kafka://host?sasl.password=a&hunter2", "no `=`"),
        ("kafka://host?sasl.pasword=hunter2", "sasl.pasword"),
        ("kafka://host?sasl.password=hunter2%00", "null character"),
        ("kafka://host?partitions=0", "partitions"),
        ("kafka://host?replication=three", "replication"),
        ("kafka://host?create_topics=no", "true or false"),
        ("kafka://host?compression.type=brotli", "compression"),
        ("kafka://host?external=a,a", "twice"),
        ("kafka://host?external=a..b", "a..b"),
    ] {
        let message = refusal(url);
        assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
    }
}

#[tokio::test]
async fn settings_that_would_break_a_guarantee_are_refused() {
    for setting in [
        "acks=1",
        "topic.request.required.acks=0",
        "enable.idempotence=false",
        "enable.auto.commit=true",
        "auto.offset.reset=latest",
        "partitioner=random",
        "group.id=mine",
        "group.protocol=consumer",
        "delivery.timeout.ms=0",
    ] {
        let message = refusal(&format!("kafka://host?{setting}"));
        assert!(message.contains("cannot be changed"), "{setting}: {message}");
    }
    KafkaTransport::new("kafka://host?acks=all&enable.idempotence=true").unwrap();

    let by_method = transport(Kafka::shared()).set("acks", "0");
    let error = app("worker", &fresh_name(), by_method).start().await.unwrap_err();
    assert!(error.message().contains("acks cannot be changed"), "{error}");
}

#[tokio::test]
async fn a_start_with_no_broker_fails_and_names_the_address() {
    let port = Port::reserve();
    let kafka = KafkaTransport::new(&format!("kafka://127.0.0.1:{port}")).unwrap();
    let start = app("worker", "nowhere", kafka).publish_timeout(Duration::from_millis(200)).start();
    let error = start.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains(&format!("127.0.0.1:{port}")), "{error}");
}

#[tokio::test]
async fn every_codec_is_written_and_read() {
    let (namespace, seen) = (fresh_name(), Seen::default());
    let kafka = Kafka::shared();
    let worker = app("worker", &namespace, transport(kafka)).routes(seen.events("job.added"));
    let worker = worker.start().await.unwrap();
    // Only a compressed record is small enough.
    Raw(kafka).configure(&format!("{namespace}.event.job"), "max.message.bytes", "20000").await;
    let mut sent = Vec::new();
    for codec in ["gzip", "lz4", "snappy", "zstd"] {
        let sender = app("sender", &namespace, transport(kafka).set("compression.type", codec));
        let sender = sender.start().await.unwrap();
        sent.push(codec.repeat(20_000));
        sender
            .client()
            .emit("job.added", Bytes::from(codec.repeat(20_000)))
            .key("k")
            .await
            .unwrap();
        sender.shutdown().await.unwrap();
    }
    seen.until(4).await;
    assert!(seen.bodies() == sent);
    let plain = worker.client().emit("job.added", Bytes::from(sent.remove(0))).await;
    assert_eq!(plain.unwrap_err().kind(), ErrorKind::TooLarge);
    worker.shutdown().await.unwrap();
}

fn secured_url(password: &str, mechanism: &str) -> String {
    let (kafka, user) = (secured(), Kafka::USER);
    let (address, ca) = (kafka.address(), kafka.ca_path().display());
    format!(
        "kafka://{user}:{password}@{address}?sasl.mechanisms={mechanism}&ssl.ca.location={ca}\
         &partitions=1&request_partitions=1"
    )
}

#[tokio::test]
async fn tls_works_with_each_mechanism_and_a_wrong_password_fails_the_start() {
    let namespace = fresh_name();
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let start = |password, routes| {
            let kafka = KafkaTransport::new(&secured_url(password, mechanism)).unwrap();
            app("worker", &namespace, kafka).routes(routes).start()
        };
        let seen = Seen::default();
        let worker = start(Kafka::PASSWORD, seen.worker()).await.unwrap();
        seen.assert_working(&worker, mechanism).await;
        worker.shutdown().await.unwrap();

        let error = start("hunter2", Router::new()).await.unwrap_err();
        assert!(error.message().contains("refused the user name or password"), "{error}");
        assert!(!error.message().contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_certificate_that_is_not_trusted_fails_the_start() {
    let url = format!("kafka://{}:{}@{}", Kafka::USER, Kafka::PASSWORD, secured().address());
    let start = app("worker", &fresh_name(), KafkaTransport::new(&url).unwrap()).start();
    let error = start.await.unwrap_err();
    assert!(error.message().contains("certificate verify failed"), "{error}");
}

#[tokio::test]
async fn a_topic_that_may_not_be_created_is_named_and_works_once_it_exists() {
    let (namespace, kafka, seen) = (fresh_name(), Kafka::shared(), Seen::default());
    let forbidden = || app("worker", &namespace, transport(kafka).create_topics(false));
    let error = forbidden().routes(seen.worker()).start().await.unwrap_err();
    assert!(error.message().contains(&format!("{namespace}.inbox.worker")), "{error}");

    let sender = forbidden().start().await.unwrap();
    let error = sender.client().emit("job.added", &1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PublishFailed);
    assert!(error.message().contains(&format!("{namespace}.event.job")), "{error}");
    assert_eq!(Raw(kafka).topics(&namespace), [""; 0]);

    for topic in [
        "event.job",
        "inbox.worker",
        "dead.worker",
        "routes.worker",
        "reply.worker",
        "requests.worker",
        "store",
    ] {
        let appended = [("message.timestamp.type", "LogAppendTime")];
        Raw(kafka).create(&format!("{namespace}.{topic}"), 1, &appended).await;
    }
    let worker = forbidden().routes(seen.worker()).start().await.unwrap();
    seen.assert_working(&sender, "made by hand").await;
    futures::try_join!(sender.shutdown(), worker.shutdown()).unwrap();
}

#[tokio::test]
async fn what_the_broker_refuses_fails_the_start_with_the_cause() {
    let (namespace, kafka) = (fresh_name(), Kafka::shared());
    let routes = || Router::new().event("job.added", async || Ok::<_, HandlerError>(()));
    let replicated = app("worker", &namespace, transport(kafka).replication(3)).routes(routes());
    let error = replicated.start().await.unwrap_err();
    assert!(
        error.message().contains(&namespace) && error.message().contains("replication"),
        "{error}"
    );

    let hasty = app("worker", &namespace, transport(kafka)).lease(Duration::from_millis(490));
    let error = hasty.routes(routes()).start().await.unwrap_err();
    assert!(error.message().contains("group.min.session.timeout.ms"), "{error}");
}
