//! Asena's format. The other side is played by rdkafka alone, with no encoder of ours.

use std::{collections::BTreeMap, time::Duration};

use futures::{TryStreamExt, future::join};
use postroad::{
    Admin, App, AppBuilder, Bytes, Context, Counter, DeadLetterFilter, Envelope, ErrorKind,
    HandlerError, transport::DeadLetter,
};
use postroad_kafka::{Dialect, KafkaTransport};
use postroad_testbed::{Kafka, LIMIT, eventually, eventually_async};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
    message::{Header, Headers, OwnedHeaders},
    producer::FutureRecord,
};
use serde_json::{Value, json};

use crate::support::{Raw, Seen, app, count, fresh_name, transport};

const ODD_PAYLOAD: &str = r#"{"big":18446744073709551617,"text":"Zoë 注文","n":1.50}"#;

/// A record's value and headers.
type Stored = (String, BTreeMap<String, String>);

/// A fleet whose topics have one partition each, but for its replies.
struct Fleet {
    prefix: String,
    raw: Raw<'static>,
}

impl Fleet {
    async fn new() -> Self {
        let fleet = Self { prefix: fresh_name(), raw: Raw(Kafka::shared()) };
        for (topic, partitions) in [("evt", 1), ("dlq", 1), ("req.job.ask", 1), ("reply", 3)] {
            fleet.raw.create(&fleet.name(topic), partitions, &[]).await;
        }
        fleet
    }

    fn name(&self, rest: &str) -> String {
        format!("{}.{rest}", self.prefix)
    }

    fn app(&self, service: &str) -> AppBuilder {
        let transport = transport(self.raw.0).dialect(Dialect::asena().prefix(&self.prefix));
        app(service, &self.prefix, transport)
    }

    async fn add(
        &self,
        (topic, partition): (&str, i32),
        value: Option<&str>,
        headers: &[(&str, &str)],
    ) {
        let add = |all: OwnedHeaders, &(key, value): &(&str, &str)| {
            all.insert(Header { key, value: Some(value) })
        };
        let (topic, headers) = (self.name(topic), headers.iter().fold(OwnedHeaders::new(), add));
        let record = FutureRecord::to(&topic).partition(partition).headers(headers);
        self.raw.produce(FutureRecord { payload: value.map(str::as_bytes), ..record }).await;
    }

    /// The first records of a topic's first partition.
    async fn read(&self, topic: &str, count: usize) -> Vec<Stored> {
        let reader: BaseConsumer = self.raw.client(&[("group.id", "raw")]);
        let mut start = TopicPartitionList::new();
        start.add_partition_offset(&self.name(topic), 0, Offset::Beginning).unwrap();
        reader.assign(&start).unwrap();
        let text =
            |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap_or_default().into()).unwrap();
        let next = move |_| {
            let record = reader.poll(LIMIT).unwrap().unwrap();
            assert_eq!(record.key(), None);
            let headers = record.headers().into_iter().flat_map(|all| all.iter());
            (text(record.payload()), headers.map(|h| (h.key.into(), text(h.value))).collect())
        };
        tokio::task::spawn_blocking(move || (0..count).map(next).collect()).await.unwrap()
    }
}

async fn letters(app: &App, service: &str, count: usize) -> Vec<DeadLetter> {
    let list = async || {
        let letters =
            Admin::new(&app.client()).dead_letters(service, &DeadLetterFilter::all()).await;
        letters.unwrap().try_collect::<Vec<_>>().await.unwrap()
    };
    eventually_async("the dead letters", async || list().await.len() == count).await;
    list().await
}

#[tokio::test]
async fn events_cross_both_ways_from_where_their_group_stopped() {
    let (fleet, seen) = (Fleet::new().await, Seen::default());
    let full = [("p", "job.é"), ("mid", "m-1"), ("h", r#"{"traceparent":"00-1"}"#), ("new", "1")];
    fleet.add(("evt", 0), Some("0"), &[("p", "job.handled")]).await;
    fleet.add(("evt", 0), Some(ODD_PAYLOAD), &full).await;
    fleet.add(("evt", 0), None, &[("p", "job.empty"), ("h", "["), ("ts", "soon")]).await;
    let mut commit = TopicPartitionList::new();
    let mut marker = commit.add_partition(&fleet.name("evt"), 0);
    marker.set_offset(Offset::Offset(1)).unwrap();
    marker.set_metadata(r#"{"a":1}"#);
    let theirs: BaseConsumer = fleet.raw.client(&[("group.id", &fleet.name("mailer"))]);
    eventually("their commit", || theirs.commit(&commit, CommitMode::Sync).is_ok()).await;

    let app = fleet.app("mailer").routes(seen.events("job.*")).start().await.unwrap();
    let mut events = seen.until(2).await;
    events.sort_by_key(|(_, payload)| payload.len());
    let [(empty, null), (full, odd)] = &events[..] else { panic!("{events:?}") };
    assert_eq!((empty.id().to_string(), &null[..]), (fleet.name("evt:0:2"), &b"null"[..]));
    assert_eq!((full.id(), full.subject().as_str()), (&"m-1".into(), "job.é"));
    assert_eq!((full.headers().get("traceparent"), full.headers().len()), (Some("00-1"), 1));
    assert_eq!(odd, ODD_PAYLOAD);

    let client = app.client();
    for refused in [
        client.to("a").emit("a", ()),
        client.emit("a", ()).key(1),
        client.emit("a", Bytes::from("?")),
    ] {
        assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let id = client.emit("cart.é", Bytes::from(ODD_PAYLOAD)).header("a", "ü").await.unwrap();
    let (value, headers) = fleet.read("evt", 4).await.remove(3);
    assert_eq!(Vec::from_iter(headers.keys()), ["h", "mid", "p", "ts"]);
    let written = [&value, &headers["p"], &headers["h"], &headers["mid"]];
    assert_eq!(written, [ODD_PAYLOAD, "cart.é", r#"{"a":"ü"}"#, &id.to_string()]);
}

#[tokio::test]
async fn they_call_us() {
    let fleet = Fleet::new().await;
    let answer = async |body: Bytes| match &body[..] {
        b"0" => Err(HandlerError::new("NO_SKU", "unknown sku")),
        _ => Ok(body),
    };
    let routes = postroad::Router::new().request("job.ask", answer);
    let app = fleet.app("pricing").routes(routes).start().await.unwrap();
    let (replies, events, now) =
        (fleet.name("reply"), fleet.name("evt"), Envelope::now().to_string());
    for (id, payload, sent, address) in [
        ("expired", "1", "5", &replies),
        ("astray", "1", &now, &events),
        ("a", ODD_PAYLOAD, &now, &replies),
        ("b", "0", &now, &replies),
    ] {
        let headers = [("p", "job.ask"), ("c", id), ("ts", sent), ("r", address), ("to", "600000")];
        fleet.add(("req.job.ask", 0), Some(payload), &headers).await;
    }
    let mut replies =
        Vec::from_iter(fleet.read("reply", 2).await.into_iter().map(|(body, _)| body));
    replies.sort();
    assert_eq!(replies[0], format!(r#"{{"c":"a","ok":true,"d":{ODD_PAYLOAD}}}"#));
    assert_eq!(
        replies[1],
        r#"{"c":"b","ok":false,"e":{"name":"NO_SKU","message":"NO_SKU: unknown sku"}}"#
    );
    assert!(letters(&app, "pricing", 1).await[0].error.contains("reply address"));
    assert_eq!(count(&app, Counter::RequestsExpired), 1);
}

#[tokio::test]
async fn we_call_them_and_hear_every_partition() {
    let fleet = Fleet::new().await;
    let app = fleet.app("web").start().await.unwrap();
    let mut outcomes = Vec::new();
    let failure = json!({"ok": false, "e": {"name": 404, "message": "unknown sku"}});
    for (nth, mut reply) in [json!({"ok": true, "d": [1], "new": 1}), json!({"ok": true}), failure]
        .into_iter()
        .enumerate()
    {
        let respond = async {
            let (value, headers) = fleet.read("req.job.ask", nth + 1).await.remove(nth);
            assert_eq!(Vec::from_iter(headers.keys()), ["c", "h", "mid", "p", "r", "to", "ts"]);
            assert_eq!((&*value, &headers["r"]), ("null", &fleet.name("reply")));
            reply["c"] = headers["c"].clone().into();
            fleet.add(("reply", nth as i32), Some(&reply.to_string()), &[]).await;
        };
        let call = app.client().send::<Value>("job.ask", ()).into_future();
        outcomes
            .push(join(call, respond).await.0.map_or_else(|e| e.to_string(), |v| v.to_string()));
    }
    assert_eq!(outcomes, ["[1]", "null", "404: unknown sku"]);
    let misnamed = app.client().send::<()>("job.é", ()).await;
    assert_eq!(misnamed.unwrap_err().kind(), ErrorKind::InvalidSubject);
}

#[tokio::test]
async fn dead_letters_share_their_topic_and_are_replayed_only_to_a_service_that_has_moved() {
    let (fleet, seen) = (Fleet::new().await, Seen::default());
    let events = fleet.name("evt");
    for (service, topic) in [("mailer", &*events), ("mailer", "job.ledger"), ("audit", &events)] {
        let origin = [("origin_stream", topic), ("origin_group", service), ("delivery_count", "4")];
        let headers = [&[("p", "job.added"), ("mid", topic)], &origin[..]].concat();
        fleet.add(("dlq", 0), Some("7"), &headers).await;
    }
    let routes = seen.events("job.*").event("mail.send", async || Err::<(), _>("no mailbox"));
    let app = fleet.app("mailer").attempts(2).backoff(Duration::from_millis(1));
    let app = app.routes(routes).start().await.unwrap();
    let id = app.client().emit("mail.send", &8).await.unwrap();
    let (value, headers) = fleet.read("dlq", 4).await.remove(3);
    let names = ["p", "origin_stream", "origin_group", "origin_offset", "delivery_count", "error"];
    let expected = ["mail.send", &events, "mailer", &fleet.name("evt:0:0"), "3", "no mailbox"];
    assert_eq!((&*value, names.map(|name| &*headers[name])), ("8", expected));

    let admin = Admin::new(&app.client());
    let replay =
        async |service| admin.replay(service, &DeadLetterFilter::all(), |_| {}).await.unwrap();
    assert_eq!(admin.service("mailer").await.unwrap().dead_letters, 3);
    assert_eq!((replay("mailer").await.done, replay("audit").await.kept), (3, 1));
    let mut subjects =
        Vec::from_iter(seen.until(2).await.iter().map(|(c, _)| c.subject().to_string()));
    subjects.sort();
    assert_eq!(subjects, ["job.added", "job.ledger"]);
    assert_eq!(letters(&app, "mailer", 1).await[0].envelope.id, id);
    assert_eq!(letters(&app, "audit", 1).await[0].attempts, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_does_not_decode_keeps_its_headers_as_a_dead_letter() {
    let fleet = Fleet::new().await;
    let _app = fleet.app("mailer").routes(Seen::default().events("job.*")).start().await.unwrap();
    fleet.add(("evt", 0), Some("7"), &[("p", "job..added"), ("h", r#"{"tenant":"t1"}"#)]).await;
    let (value, headers) = fleet.read("dlq", 1).await.remove(0);
    let kept = ["p", "h", "origin_group"].map(|name| &*headers[name]);
    assert_eq!((&*value, kept), ("7", ["job..added", r#"{"tenant":"t1"}"#, "mailer"]));
}

#[test]
fn settings_that_asena_cannot_follow_are_refused() {
    for (query, fault) in [
        ("dialect=bunsane", "asena or native"),
        ("prefix=a", "needs dialect=asena"),
        ("prefix=a/b&dialect=asena", "prefix"),
        ("dialect=asena&compression.type=zstd", "gzip"),
    ] {
        let error = KafkaTransport::new(&format!("kafka://localhost?{query}")).unwrap_err();
        assert!(error.message().contains(fault), "{error}");
    }
}

mod conformance {
    use postroad_conformance::{Fixture, Timings, suite};
    use postroad_core::transport::{DynTransport, IntoTransport};

    use super::*;

    struct Asena;

    impl Fixture for Asena {
        fn transport(&self, namespace: &str) -> DynTransport {
            transport(Kafka::shared()).dialect(Dialect::asena().prefix(namespace)).into_transport()
        }

        fn timings(&self) -> Timings {
            Timings { lease: Duration::from_secs(3), ..Timings::default() }
        }
    }

    suite! {
        Asena => events, retries, stops, progress, history, start_from_now, fan_out, ids, headers,
            size_limit, calls, not_found, durable_calls, takeover, fencing, poison;
    }
}

#[tokio::test]
async fn replicas_of_asena_count_after_a_rollback() {
    let fleet = Fleet::new().await;
    let ours = fleet.app("mailer").routes(Seen::default().events("job.*")).start().await.unwrap();
    ours.shutdown().await.unwrap();
    let theirs: BaseConsumer = fleet.raw.client(&[("group.id", &fleet.name("mailer"))]);
    theirs.subscribe(&[&fleet.name("evt")]).unwrap();
    let has_joined =
        || theirs.poll(Duration::ZERO).is_none() && theirs.assignment().unwrap().count() > 0;
    eventually("their replica has joined", has_joined).await;

    let operator = fleet.app("operator").start().await.unwrap();
    let admin = Admin::new(&operator.client());
    assert_eq!(admin.service("mailer").await.unwrap().replicas.len(), 1);
    admin.remove_service("mailer").await.unwrap_err();
    operator.shutdown().await.unwrap();
}

#[tokio::test]
async fn one_partition_keeps_the_fleets_order_unless_that_is_lifted() {
    for (query, expected) in [("", ["1", "2"]), ("&in_order=false", ["2", "1"])] {
        let (fleet, seen) = (Fleet::new().await, Seen::default());
        fleet.add(("evt", 0), Some("1"), &[("p", "order.created")]).await;
        fleet.add(("evt", 0), Some("2"), &[("p", "payment.made")]).await;
        let slow = {
            let seen = seen.clone();
            move |context: Context, body: Bytes| {
                let seen = seen.clone();
                async move {
                    // It gives the second event time to overtake it.
                    let patience = if query.is_empty() { Duration::from_secs(1) } else { LIMIT };
                    let _ = tokio::time::timeout(patience, seen.until(1)).await;
                    seen.note(context, body);
                }
            }
        };
        let url = format!("{}?dialect=asena&prefix={}{query}", fleet.raw.0.url(), fleet.prefix);
        let ours = app("mailer", &fleet.prefix, KafkaTransport::new(&url).unwrap().partitions(1));
        let routes = seen.events("payment.made").event("order.created", slow);
        let ours = ours.routes(routes).start().await.unwrap();
        seen.until(2).await;
        assert_eq!(seen.bodies(), expected);
        ours.shutdown().await.unwrap();
    }
}
