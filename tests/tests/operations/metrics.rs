//! The snapshot, Prometheus's text and the alert rules.

use std::{future::pending, io::Write, process::Command, time::Duration};

use postroad::{
    App, Backoff, Context, Handler, HandlerError, Router,
    memory::MemoryBroker,
    metrics::prometheus_client::{
        encoding::{prometheus_text, text},
        metrics::counter::Counter,
        registry::Registry,
    },
};
use postroad_testbed::{Kafka, Process, Redis, eventually_async};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{ANY_PORT, get, get_json, millis, nothing, shop, unique_name};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const RULES: &str = include_str!("../../../deploy/alerts.yml");

/// `page` is valid, and has each metric of the alert rules that `is_expected` picks.
pub fn assert_alerts_use_only(page: &str, is_expected: fn(&str) -> bool) {
    promtool(&["check", "metrics"], page);
    let words = RULES.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("postroad_") && is_expected(word)) {
        assert!(page.contains(&format!("\n{name}{{")), "no metric is called {name}");
    }
}

fn promtool(args: &[&str], input: &str) {
    let (process, mut stdin) =
        Process::spawn_with_stdin(Command::new("promtool").args(args).current_dir(DEPLOY));
    stdin.write_all(input.as_bytes()).unwrap();
    drop(stdin);
    assert!(process.wait().success(), "{}\n{input}", process.output());
}

/// The value of the one series of `name` that has all of `labels`.
fn sample(page: &str, name: &str, labels: &[&str]) -> f64 {
    let start = format!("postroad_{name}{{");
    let matches = |line: &&str| line.starts_with(&start) && labels.iter().all(|l| line.contains(l));
    let lines: Vec<_> = page.lines().filter(matches).collect();
    assert_eq!(lines.len(), 1, "{name} {labels:?} in:\n{page}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

async fn fail_once(context: Context) -> Result<(), &'static str> {
    if context.attempt() == 1 { Err("busy") } else { Ok(()) }
}

async fn refuse() -> Result<(), HandlerError> {
    Err(HandlerError::new("NO", "never").permanent())
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_counts_everything_once() {
    let broker = MemoryBroker::new();
    let routes = Router::new()
        .event("order.flaky", fail_once)
        .event("order.bad", refuse)
        .request("ping", nothing)
        .request("refuse", refuse)
        .request("slow", (|| sleep(millis(200))).concurrency(1));
    let app = shop(&broker).routes(routes).start().await.unwrap();
    let client = app.client();
    for subject in ["order.flaky", "order.bad", "order.unwanted"] {
        client.emit(subject, ()).await.unwrap();
    }
    broker.fail_next_publishes(1);
    client.emit("order.lost", ()).await.unwrap_err();
    client.send::<()>("ping", ()).await.unwrap();
    client.send::<()>("refuse", ()).await.unwrap_err();
    for _ in 0..2 {
        client.send::<()>("slow", ()).timeout(millis(50)).await.unwrap_err();
    }
    sleep(millis(1000)).await;
    assert_eq!(app.metrics().backlog, None, "nobody has asked for it before");
    sleep(millis(1)).await;

    let expected = json!({
        "emit": { "direct": 3, "outbox": 0, "failed": 1 },
        "events": { "received": 3, "handled": 1, "handlerFailed": 2, "retried": 1, "noHandler": 1, "dlq": 1 },
        "rpc": {
            "called": 4, "succeeded": 1, "failed": 1, "timedOut": 2,
            "handlerExecuted": 2, "handlerFailed": 1, "pastDeadline": 1,
        },
        "outbox": { "claimed": 0, "published": 0, "publishFailed": 0, "pending": 0, "parked": 0, "lagSeconds": 0.0 },
        "circuitBreaker": { "state": "closed", "failures": 0, "trips": 0, "rejected": 0 },
        "inHand": 0,
        "takeovers": 0,
        "backlog": { "unread": 0, "inHand": 0, "stranded": 0, "ageSeconds": 0.0, "deadLetters": 1 },
    });
    assert_eq!(json!(app.metrics()), expected);
}

#[tokio::test(start_paused = true)]
async fn durations_fall_in_their_buckets() {
    let routes = Router::new()
        .event("job.*", (|| sleep(millis(30))).named("work"))
        .event("stuck", pending::<()>.named("hang").timeout(millis(2000)).attempts(1))
        .request("slow", || sleep(millis(300)));
    let app = shop(&MemoryBroker::new()).routes(routes).start().await.unwrap();
    app.client().emit("stuck", ()).await.unwrap();
    // Enough for the engine to go from a task for each run to starting them in place.
    for _ in 0..40 {
        app.client().emit("job.one", ()).await.unwrap();
        app.client().send::<()>("slow", ()).await.unwrap();
    }

    let page = app.monitor().prometheus();
    let handler = |name: &str, labels: &[&str]| sample(&page, &format!("handler_{name}"), labels);
    assert_eq!(handler("duration_seconds_bucket", &["work", "le=\"0.025\""]), 0.0);
    assert_eq!(handler("duration_seconds_bucket", &["work", "le=\"0.05\""]), 40.0);
    assert_eq!(handler("duration_seconds_count", &["pattern=\"job.*\""]), 40.0);
    assert!((1.2..1.3).contains(&handler("duration_seconds_sum", &["work"])));
    assert_eq!(handler("duration_seconds_count", &["kind=\"request\""]), 40.0);
    assert_eq!(handler("duration_seconds_bucket", &["hang", "le=\"1\""]), 0.0);
    assert_eq!(handler("failures_total", &["hang"]), 1.0);
    assert_eq!(handler("failures_total", &["work"]), 0.0);
    assert_eq!(sample(&page, "call_duration_seconds_bucket", &["le=\"0.25\""]), 0.0);
    assert_eq!(sample(&page, "call_duration_seconds_bucket", &["le=\"0.5\""]), 40.0);
}

#[tokio::test(start_paused = true)]
async fn no_subject_adds_a_series_and_any_name_is_valid_text() {
    let routes = Router::new().event("*", nothing.named("say \"hi\"\\\né"));
    let app = shop(&MemoryBroker::new()).named_transport("a\"b", MemoryBroker::new().transport());
    let app = app.routes(routes).start().await.unwrap();
    let page_soon = async || {
        app.monitor().prometheus();
        sleep(millis(6000)).await;
        app.monitor().prometheus()
    };
    let before = page_soon().await;
    for n in 0..200 {
        app.client().emit(format!("user{n}.seen"), ()).await.unwrap();
        app.client().send::<()>(format!("user{n}.get"), ()).await.unwrap_err();
    }
    let after = page_soon().await;
    assert_eq!(sample(&after, "handler_duration_seconds_count", &[]), 200.0);
    assert_eq!(after.lines().count(), before.lines().count());
    promtool(&["check", "metrics"], &after);
}

#[tokio::test(start_paused = true)]
async fn a_registry_of_the_users_own_reads_the_app_at_each_scrape() {
    let app = shop(&MemoryBroker::new()).routes(Router::new().request("ping", nothing));
    let app = app.start().await.unwrap();
    let mut registry = Registry::with_labels([("region".into(), "north".into())].into_iter());
    registry.register("baskets", "Baskets filled", Counter::<u64>::default());
    registry.register_collector(Box::new(app.monitor()));

    for calls in [1, 2] {
        app.client().send::<()>("ping", ()).await.unwrap();
        let mut page = String::new();
        prometheus_text::encode(&mut page, &registry).unwrap();
        promtool(&["check", "metrics"], &page);
        let labels = r#"region="north",service="shop",transport="default""#;
        assert!(page.contains(&format!("\npostroad_calls_total{{{labels}}} {calls}\n")), "{page}");
        assert!(page.contains("\nbaskets_total{"), "{page}");

        let mut open_metrics = String::new();
        text::encode(&mut open_metrics, &registry).unwrap();
        assert_eq!(sample(&open_metrics, "call_duration_seconds_count", &[]), f64::from(calls));
    }
}

#[tokio::test(start_paused = true)]
async fn the_buckets_keep_the_labels_that_dashboards_select() {
    let app = shop(&MemoryBroker::new()).start().await.unwrap();
    let page = app.monitor().prometheus();
    let bounds = page.lines().filter_map(|line| line.split_once(",le=\"")?.1.split('"').next());
    assert_eq!(
        bounds.collect::<Vec<_>>().join(" "),
        "0.0001 0.0005 0.001 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 30 +Inf"
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_can_be_turned_off() {
    let app = shop(&MemoryBroker::new()).routes(Router::new().request("ping", nothing));
    let app = app.metrics(false).start().await.unwrap();
    app.client().send::<()>("ping", ()).await.unwrap();
    assert_eq!(app.metrics().rpc.called, 0);
    let page = app.monitor().prometheus();
    assert!(page.contains("postroad_ready") && !page.contains("call_duration"), "{page}");
}

#[tokio::test(start_paused = true)]
async fn the_alert_rules_are_valid_fire_when_due_and_are_documented() {
    promtool(&["check", "rules", "alerts.yml"], "");
    promtool(&["test", "rules", "alerts.test.yml"], "");

    let app = shop(&MemoryBroker::new()).routes(Router::new().event("a", nothing));
    let app = app.start().await.unwrap();
    app.metrics();
    sleep(millis(1)).await;
    // The outbox's are checked where an outbox runs.
    assert_alerts_use_only(&app.monitor().prometheus(), |name| !name.contains("outbox"));
    for (_, alert) in RULES.lines().filter_map(|line| line.split_once("alert: ")) {
        assert!(include_str!("../../../docs/operations.md").contains(alert), "{alert}");
    }
}

async fn backlog_and_dead_letters_are_reported_and_leave_the_app_ready(url: &str) {
    let stuck = (|| async { Err::<(), _>("not yet") }).backoff(Backoff::fixed(Duration::MAX));
    let app = App::builder("shop")
        .namespace(unique_name())
        .transport(postroad::transport(url).unwrap())
        .routes(Router::new().event("order.stuck", stuck).event("refund.bad", refuse))
        .health_server(ANY_PORT);
    let app = app.start().await.unwrap();
    let address = app.health_address().unwrap();
    for subject in ["refund.bad", "order.stuck", "order.stuck", "order.stuck"] {
        app.client().emit(subject, ()).await.unwrap();
    }

    eventually_async("the backlog shows", || async {
        let metrics = &get_json(address, "/metrics").await.1["remote"];
        let count = |name| metrics["backlog"][name].as_u64().unwrap_or(0);
        let is_aged = metrics["backlog"]["ageSeconds"].as_f64() > Some(0.0);
        is_aged
            && count("deadLetters") == 1
            && count("unread") + count("inHand") == 3
            && metrics["inHand"] == 3
    })
    .await;
    eventually_async("it is ready", || async { get_json(address, "/healthz").await.0 == 200 })
        .await;
    let (_, report) = get_json(address, "/health/remote").await;
    assert_eq!(report["checks"]["dlq"]["length"], 1);
    assert_eq!(report["checks"]["consumer"]["pelCount"], 3);
    assert_eq!(report["checks"]["outbox"]["pendingCount"], 0);
    assert_eq!(report["checks"][url.split(':').next().unwrap()]["ok"], true);
    assert!(report["timestamp"].as_str().unwrap().ends_with('Z'));
    let page = get(address, "/metrics", "text/plain").await.body;
    assert_eq!(sample(&page, "dead_letters", &[]), 1.0);
    assert_eq!(sample(&page, "backlog_stranded", &[]), 0.0);
    promtool(&["check", "metrics"], &page);
    app.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn backlog_on_memory() {
    backlog_and_dead_letters_are_reported_and_leave_the_app_ready("memory://").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn backlog_on_redis() {
    let redis = Redis::start();
    backlog_and_dead_letters_are_reported_and_leave_the_app_ready(&redis.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn backlog_on_kafka() {
    backlog_and_dead_letters_are_reported_and_leave_the_app_ready(&Kafka::shared().url()).await;
}
