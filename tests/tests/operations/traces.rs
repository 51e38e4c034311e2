//! Traces and logs of real processes: see `src/bin/traced.rs` for what they do.

use std::process::Command;

use postroad_testbed::{Kafka, Port, Postgres, Process, Redis};
use serde_json::Value;

use crate::{
    collector::{Collector, Span},
    metrics::assert_alerts_use_only,
    support::unique_name,
};

const MEMORY: &str = "memory://shared";
const PRODUCER: u8 = 4;
const CONSUMER: u8 = 5;

/// Runs the gateway and the worker, in a process each unless on memory, and returns their logs.
fn run(url: &str, options: &[&str]) -> String {
    let (database, namespace) = (Postgres::shared(), unique_name());
    let start = |roles: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_traced"));
        command.env("NO_PROXY", "127.0.0.1").env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
        Process::spawn(command.args([url, &namespace]).args(options).args(roles))
    };
    let processes = if url == MEMORY {
        vec![start(&["--worker", &database.url(), "--gateway"])]
    } else {
        let worker = start(&["--worker", &database.url()]);
        worker.wait_for_line("the worker is ready");
        vec![start(&["--gateway"]), worker]
    };
    let logs = processes.iter().map(|process| {
        assert!(process.wait().success(), "{}", process.output());
        process.stdout() + "\n"
    });
    logs.collect()
}

/// The six lines in which the services say what they see, with the word after `trace=` of each.
fn reports(logs: &str) -> Vec<(&str, &str)> {
    let reports =
        logs.lines().filter_map(|line| Some((line, line.split_once(" trace=")?.1.get(..32)?)));
    let reports: Vec<_> = reports.collect();
    assert_eq!(reports.len(), 6, "{logs}");
    reports
}

fn assert_logs_carry_the_message_id(logs: &str) {
    for (line, _) in reports(logs) {
        if let Some((_, id)) = line.split_once("at audit of ") {
            assert!(line.contains(&format!("message{{id={}", &id[..36])), "{line}");
        }
        assert!(line.contains("message{id=") || line.contains("at checkout"), "{line}");
    }
}

/// Returns the id of the trace.
fn assert_one_trace_with_baggage(logs: &str) -> &str {
    let reports = reports(logs);
    let first = reports[0].1;
    assert_ne!(first, "0".repeat(32));
    for (line, trace) in reports {
        assert!(trace == first && line.contains("tenant=\"acme inc\""), "{logs}");
    }
    assert_logs_carry_the_message_id(logs);
    first
}

fn assert_describes(span: &Span, kind: u8, system: &str, operation: &str, subject: &str) {
    assert_eq!(span.0["kind"], kind, "{span:?}");
    assert_eq!(span.attribute("messaging.system"), Some(system));
    assert_eq!(span.attribute("messaging.operation.type"), Some(operation));
    assert_eq!(span.attribute("messaging.operation.name"), span.text("name").split(' ').next());
    assert_eq!(span.attribute("messaging.destination.name"), Some(subject));
    assert!(span.attribute("messaging.message.id").is_some());
}

/// Checks the whole tree, and returns the span of the call's handler.
fn assert_tree(collector: &Collector, system: &str) -> Span {
    let [checkout] = collector.named("checkout");
    let [call] = collector.named("send order.create");
    let [answer] = collector.named("process order.create");
    let [staged] = collector.named("create order.created");
    let attempts: [_; 3] = collector.named("process order.*");
    let own: [_; 3] = collector.named("own work");
    let [bridged] = collector.named("publish audit.recorded");
    let [audit] = collector.named("process audit.recorded");
    for pair in [&checkout, &call, &answer, &staged, &attempts[2], &bridged, &audit].windows(2) {
        assert!(pair[1].is_child_of(pair[0]) && !pair[1].has_failed(), "{pair:?}");
    }
    for (attempt, own) in attempts.iter().zip(&own) {
        assert!(attempt.is_child_of(&staged) && own.is_child_of(attempt));
        assert_describes(attempt, CONSUMER, system, "process", "order.created");
        assert_eq!(
            attempt.attribute("messaging.message.id"),
            staged.attribute("messaging.message.id")
        );
        assert_eq!(attempt.attribute("messaging.destination.template"), Some("order.*"));
        assert_eq!(attempt.attribute("messaging.consumer.group.name"), Some("orders"));
    }
    let of_attempts = |name| attempts.each_ref().map(|attempt| attempt.attribute(name));
    assert_eq!(of_attempts("messaging.redelivery_count"), [None, Some("1"), Some("2")]);
    assert_eq!(of_attempts("error.type"), [Some("HANDLER_ERROR"), Some("INTERRUPTED"), None]);
    assert!(attempts[0].has_event("exception") && attempts[1].has_failed());
    assert_eq!(attempts[0].0["status"]["message"], "the ledger is busy");
    assert_describes(&call, PRODUCER, system, "send", "order.create");
    assert_describes(&staged, PRODUCER, system, "create", "order.created");
    assert_describes(&bridged, PRODUCER, "memory", "send", "audit.recorded");
    assert_describes(&audit, CONSUMER, "memory", "process", "audit.recorded");
    assert!(answer.attribute("messaging.message.conversation_id").is_some());
    answer
}

async fn forms_one_trace_sampled_or_not(url: &str, system: &str) {
    let collector = Collector::start().await;
    let logs = run(url, &["--collector", &collector.endpoint, "--ratio", "0"]);
    assert_one_trace_with_baggage(&logs);
    assert_eq!(collector.all().len(), 0);

    let logs = run(url, &["--collector", &collector.endpoint]);
    let answer = assert_tree(&collector, system);
    assert_eq!(answer.text("traceId"), assert_one_trace_with_baggage(&logs));
    assert!(answer.has_event("at create"));
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_on_memory() {
    forms_one_trace_sampled_or_not(MEMORY, "memory").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_on_redis() {
    forms_one_trace_sampled_or_not(&Redis::start().url(), "redis").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_on_kafka() {
    forms_one_trace_sampled_or_not(&Kafka::shared().url(), "kafka").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_trace_is_the_same_whatever_the_filter_of_the_layer() {
    for filter in ["info", "traced=info"] {
        let collector = Collector::start().await;
        let options = ["--collector", &collector.endpoint, "--filter", filter, "--ratio", "0"];
        assert_one_trace_with_baggage(&run(MEMORY, &options));
        assert_eq!(collector.all().len(), 0);
        assert_one_trace_with_baggage(&run(MEMORY, &options[..4]));
        assert_tree(&collector, "memory");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn linked_events_start_traces_of_their_own_and_keep_their_baggage() {
    let collector = Collector::start().await;
    let logs = run(MEMORY, &["--collector", &collector.endpoint, "--link-events"]);
    assert!(reports(&logs).iter().all(|(line, _)| line.contains("acme inc")), "{logs}");

    let ([call], [answer]) =
        (collector.named("send order.create"), collector.named("process order.create"));
    assert!(answer.is_child_of(&call));
    let [staged] = collector.named("create order.created");
    for attempt in collector.named::<3>("process order.*") {
        assert_ne!(attempt.text("traceId"), staged.text("traceId"));
        assert_eq!(attempt.text("parentSpanId"), "");
        assert_eq!(attempt.0["links"][0]["spanId"], staged.text("spanId"));
    }
}

#[test]
fn a_collector_that_is_down_affects_no_message() {
    let closed = Port::reserve();
    let logs = run(MEMORY, &["--collector", &format!("http://127.0.0.1:{closed}/v1/traces")]);
    assert_one_trace_with_baggage(&logs);
}

#[test]
fn with_tracing_off_logs_carry_the_message_id_and_the_outbox_is_measured() {
    let logs = run(MEMORY, &[]);
    assert_logs_carry_the_message_id(&logs);

    let snapshot = logs.lines().find(|line| line.starts_with('{')).unwrap();
    let snapshot: Value = serde_json::from_str(snapshot).unwrap();
    assert_eq!(snapshot["emit"], serde_json::json!({ "direct": 1, "outbox": 1, "failed": 0 }));
    assert_eq!(
        (&snapshot["outbox"]["claimed"], &snapshot["outbox"]["published"]),
        (&1.into(), &1.into())
    );
    let page = logs.lines().filter(|line| line.starts_with("# ") || line.starts_with("postroad_"));
    let page: String = page.flat_map(|line| [line, "\n"]).collect();
    assert_alerts_use_only(&page, |name| name.contains("outbox"));
}
