use std::{
    io::{Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use postroad::Bytes;
use postroad_testbed::{Port, Signal, eventually};
use serde_json::json;

use crate::sandbox::{
    Sandbox, column, fails, json_lines, prints_lines, sorted_numbers, stop, succeeds,
};

#[tokio::test]
async fn any_event_is_one_line_that_a_terminal_does_not_obey() {
    let sandbox = Sandbox::on_redis();
    let app = sandbox.app("sender").start().await.unwrap();
    let emit = |payload: &'static [u8]| {
        app.client().emit("odd.one", Bytes::from_static(payload)).key_bytes(&b"\xff"[..])
    };
    let text = "{\n \"a b\": \"\u{9b}2J \u{7f} \u{2028} \\\" é\"\r\n}\n";
    emit(text.as_bytes()).header("h", "\x1b[31m").header("raw", b"\xfe").await.unwrap();
    emit(b"\x1b[2J").await.unwrap();
    emit(b"").tombstone().await.unwrap();

    let printed = sandbox.run("listen odd.* --service audit --count 3");
    assert!(!printed.contains(|c: char| c != '\n' && (c.is_control() || c == '\u{2028}')));
    let lines = json_lines(&printed);
    assert_eq!(lines[0]["data"], json!({"a b": "\u{9b}2J \u{7f} \u{2028} \" é"}));
    assert_eq!(lines[0]["headers"], json!({"h": "\x1b[31m", "raw": {"base64": "/g=="}}));
    assert_eq!(lines[0]["key"], json!({"base64": "/w=="}));
    assert_eq!((lines[1].get("data"), &lines[1]["data_base64"]), (None, &json!("G1sySg==")));
    assert_eq!(lines[2]["tombstone"], true);
}

#[test]
fn overlapping_patterns_print_an_event_once_and_leave_the_rest_to_any_of_them() {
    let sandbox = Sandbox::on_redis();
    sandbox.emit_numbers("order.created", 20);
    let first = sandbox.run("listen order.created order.* *.created --service audit --count 5");
    let rest = sandbox.run("listen order.created --service audit --count 15");
    assert_eq!(sorted_numbers(&column(&(first + &rest), "data")), Vec::from_iter(0..20));
}

#[test]
fn what_could_not_be_printed_is_not_settled() {
    let sandbox = Sandbox::on_redis();
    // Otherwise the start has a warning for standard error.
    sandbox.redis().cli(["CONFIG", "SET", "appendonly", "yes"]);
    sandbox.emit_numbers("order.created", 50);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut closed = sandbox.command("listen order.* --service audit --max-attempts 1", &[]);
    let ended = closed.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((ended.status.code(), &ended.stderr[..]), (Some(0), &b"ready\n"[..]));
    let lines = sandbox.run("listen order.* --service audit --count 50");
    assert!(column(&lines, "attempt").iter().all(|attempt| attempt == 1));
}

#[test]
fn a_command_gets_the_message_and_only_its_successes_count() {
    let sandbox = Sandbox::on_redis();
    let script = r#"echo "$POSTROAD_ID $POSTROAD_SUBJECT $POSTROAD_KEY $POSTROAD_ATTEMPT $(cat)" >> runs
                    echo chatter; test "$POSTROAD_ATTEMPT" = 2"#;
    let ids = sandbox.emit_numbers("order.created --key k", 2);
    let words = "listen order.* --service audit --backoff 1ms --count 1";
    let lines = succeeds(&sandbox.start_with_script(words, script));
    assert_eq!(column(&lines, "attempt"), [2]);
    let id = ids.lines().next().unwrap();
    let runs = std::fs::read_to_string(sandbox.path("runs")).unwrap();
    assert_eq!(runs, format!("{id} order.created k 1 0\n{id} order.created k 2 0\n"));
}

#[tokio::test]
async fn a_command_that_times_out_is_killed_with_its_children() {
    let sandbox = Sandbox::on_redis();
    assert!(Command::new("mkfifo").arg(sandbox.path("held")).status().unwrap().success());
    let words = "listen job --service worker --max-attempts 1 --handler-timeout 3s";
    let worker = sandbox.start_with_script(words, "sleep 300 > held; true");
    // The read ends when the last writer has died.
    let reader = sandbox.shell("cat held");
    sandbox.run("emit job");
    succeeds(&reader);
    sandbox.has_dead_letters("worker", 1).await;
    let errors = column(&sandbox.run("dlq list --service worker --json"), "error");
    assert_eq!(errors, ["the handler timed out after 3s"]);
    assert_eq!(stop(&worker), "");
}

#[tokio::test]
async fn a_signal_lets_a_running_command_finish() {
    let sandbox = Sandbox::on_redis();
    let port = Port::reserve();
    let address = format!("127.0.0.1:{}", port.number());
    let readiness = || {
        let (mut stream, mut response) = (TcpStream::connect(&address).unwrap(), String::new());
        stream.write_all(b"GET /healthz/ready HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        response.split(' ').nth(1).unwrap().to_owned()
    };
    let words = format!("listen job --service worker --drain 90s --health {address}");
    let script = "echo started; for i in $(seq 900); do test -e go && exit; sleep 0.1; done";
    let worker = sandbox.start_with_script(&words, script);
    assert_eq!(readiness(), "200");
    sandbox.run("emit job 1");
    worker.wait_for_line("started");
    worker.signal(Signal::SIGINT);
    eventually("the stop to begin", || readiness() == "503").await;
    std::fs::write(sandbox.path("go"), "").unwrap();
    assert_eq!(column(&succeeds(&worker), "data"), [1]);
    let status = sandbox.status_of("worker");
    assert_eq!([&status["backlog"], &status["in_hand"]], [0, 0]);
}

#[tokio::test]
async fn a_retired_pattern_is_removed_only_once_no_replica_has_it() {
    let sandbox = Sandbox::on_redis();
    let remove = "service remove shop --yes --pattern";
    let old = sandbox.start("listen cart.* order.* --service shop");
    fails(&sandbox.spawn(remove, &["cart.*"]), 1, "still listens to cart.*");
    fails(&sandbox.spawn(remove, &["typo.*"]), 1, "NOT_FOUND");
    stop(&old);
    let new = sandbox.start("listen order.* --service shop");
    succeeds(&sandbox.spawn(remove, &["cart.*"]));
    assert_eq!(sandbox.status_of("shop")["patterns"], json!(["order.*"]));
    sandbox.run("emit order.created");
    prints_lines(&new, 1).await;
}
