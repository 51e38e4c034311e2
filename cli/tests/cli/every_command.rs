//! One walk through every command that needs a broker, the same on each.

use postroad_testbed::eventually;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, column, fails, json_lines, sorted_numbers, stop, succeeds};

macro_rules! on_each_broker {
    ($($scenario:ident),*) => {
        mod redis {
            $(#[tokio::test] async fn $scenario() { super::$scenario(super::Sandbox::on_redis()).await; })*
        }
        mod nats {
            $(#[tokio::test] async fn $scenario() { super::$scenario(super::Sandbox::on_nats()).await; })*
        }
        mod kafka {
            $(#[tokio::test] async fn $scenario() { super::$scenario(super::Sandbox::on_kafka()).await; })*
        }
    };
}

on_each_broker!(events_are_counted_out, calls_are_answered, failures_are_mended, bench_measures);

async fn events_are_counted_out(sandbox: Sandbox) {
    let id = sandbox.run(r#"emit order.created {"id":1} --key o-1 --header tenant=acme"#);
    let expected = json!({
        "id": id.trim(), "subject": "order.created", "key": "o-1", "source": "postroad-cli",
        "attempt": 1, "headers": {"tenant": "acme"}, "data": {"id": 1},
    });
    assert_eq!(json_lines(&sandbox.run("listen order.* --service audit --count 1")), [expected]);

    let tail = sandbox.start("tail order.paid --count 1");
    sandbox.emit_numbers("order.created", 600);
    let mut printed = String::new();
    for count in [7, 593] {
        let words = format!("listen order.* --service audit --max-attempts 1 --count {count}");
        let lines = sandbox.run(&words);
        assert_eq!(lines.lines().count(), count);
        printed += &lines;
    }
    assert_eq!(sorted_numbers(&column(&printed, "data")), Vec::from_iter(0..600));
    assert!(column(&printed, "attempt").iter().all(|attempt| attempt == 1));
    let status = sandbox.status_of("audit");
    assert_eq!([&status["backlog"], &status["in_hand"], &status["dead_letters"]], [0, 0, 0]);

    sandbox.run("emit order.paid -5");
    assert_eq!(column(&succeeds(&tail), "data"), [-5]);
    let table = sandbox.run("status");
    assert!(table.contains("audit has 1 event in order that no live replica reads"), "{table}");
}

async fn calls_are_answered(sandbox: Sandbox) {
    fails(&sandbox.spawn("send order.get", &[]), 1, "NOT_FOUND");
    let server = sandbox.start("serve order.get order.list --service orders");
    assert_eq!(sandbox.run(r#"send order.get {"id":1}"#), "{\"id\":1}\n");
    assert_eq!(sandbox.run("send order.list --to orders"), "null\n");
    assert_eq!(sandbox.status_of("orders")["requests"], json!(["order.get", "order.list"]));
    assert_eq!(stop(&server), "");
}

async fn failures_are_mended(sandbox: Sandbox) {
    let words = "listen order.* --service billing --max-attempts 2 --backoff 1ms";
    let billing =
        sandbox.start_with_script(words, "test -e mended || { echo no ledger >&2; exit 3; }");
    let ids = sandbox.emit_numbers("order.created --header tenant=acme", 3);
    let ids: Vec<_> = ids.lines().collect();
    sandbox.has_dead_letters("billing", 3).await;
    let letters = json_lines(&sandbox.run("dlq list --service billing --json"));
    assert_eq!(letters.len(), 3);
    for letter in letters {
        assert_eq!((&letter["error"], &letter["attempt"]), (&json!("no ledger"), &json!(2)));
    }

    std::fs::write(sandbox.path("mended"), "").unwrap();
    let purge = format!("dlq purge --service billing {} --yes", ids[0]);
    assert_eq!(sandbox.run(&purge), "purged 1 dead letter\n");
    let replay = format!("dlq replay --service billing {}", ids[2]);
    assert_eq!(sandbox.run(&replay), "replayed 1 dead letter\n");
    let replayed = json_lines(&billing.wait_for_line(r#""data":2"#)).remove(0);
    assert_eq!((&replayed["id"], &replayed["attempt"]), (&json!(ids[2]), &json!(1)));
    assert_eq!(replayed["headers"], json!({"tenant": "acme"}));
    assert_eq!(column(&sandbox.run("dlq list --service billing --json"), "id"), [ids[1]]);
    let tally = sandbox.run("dlq purge --service billing --all --yes --json");
    assert_eq!(column(&tally, "purged"), [1]);

    fails(&sandbox.spawn("service remove billing --yes", &[]), 1, "running replicas");
    assert_eq!(stop(&billing).lines().count(), 1);
    eventually("no replica", || sandbox.status_of("billing")["replicas"] == json!([])).await;
    sandbox.run("service remove billing --yes");
    assert_eq!(sandbox.status_of("billing"), Value::Null);
}

async fn bench_measures(sandbox: Sandbox) {
    for workload in ["events", "drain", "calls"] {
        let run = sandbox.spawn("bench --count 300 --callers 7 --json", &[workload]);
        let report = json_lines(&succeeds(&run)).remove(0);
        assert_eq!((&report["workload"], &report["count"]), (&json!(workload), &json!(300)));
        assert!(report["per_second"].is_u64());
        assert_eq!(report["p50_us"].is_u64() && report["p99_us"].is_u64(), workload == "calls");
        assert!(!run.stderr().contains("is left on the broker"), "{}", run.stderr());
    }
}

#[test]
fn bench_and_tail_leave_nothing_behind() {
    let sandbox = Sandbox::on_redis();
    for workload in ["events", "drain", "calls"] {
        sandbox.run(&format!("bench {workload} --count 100"));
    }
    stop(&sandbox.start("tail *"));
    assert_eq!(sandbox.redis().cli(["keys", "*"]), "");
}

#[test]
fn bench_runs_in_memory() {
    assert!(Sandbox::at("memory://").run("bench drain --count 100").starts_with("100 events in "));
}
