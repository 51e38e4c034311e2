use std::io::Write;

use serde_json::json;

use crate::sandbox::{Sandbox, column, fails, numbers, prints_lines, succeeds};

#[test]
fn a_file_is_emitted_in_order_with_the_ids_that_are_printed() {
    let sandbox = Sandbox::on_redis();
    let ids = sandbox.emit_numbers("count.up --key one", 5000);
    let lines = sandbox.run("listen count.up --service audit --count 5000");
    assert_eq!(column(&lines, "data"), Vec::from_iter(0..5000));
    assert_eq!(column(&lines, "id"), Vec::from_iter(ids.lines()));
}

#[test]
fn a_file_from_windows_arrives_with_its_numbers_and_the_order_of_its_keys() {
    let sandbox = Sandbox::on_redis();
    let text = "\u{feff}{\r\n  \"z\": 1.10,\r\n  \"id\": 123456789012345678901234567890\r\n}\r\n\r\n\
                {\"id\": \"caf\\u00e9\"}";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(sandbox.path("orders.json"), utf16).unwrap();
    sandbox.run("emit order.created --file orders.json --key-field id");
    let lines = sandbox.run("listen order.* --service audit --count 2");
    assert!(lines.contains(r#""data":{"z":1.10,"id":123456789012345678901234567890}}"#), "{lines}");
    let mut keys = column(&lines, "key");
    keys.sort_by_key(ToString::to_string);
    assert_eq!(keys, ["123456789012345678901234567890", "café"]);
}

#[tokio::test]
async fn a_slow_pipe_has_no_value_held_back_and_a_signal_says_how_far_it_got() {
    let sandbox = Sandbox::on_redis();
    let (emit, mut stdin) = sandbox.spawn_with_stdin("emit tick --file -");
    stdin.write_all(b"{\"n\":1}\n{\"n\"").unwrap();
    prints_lines(&emit, 1).await;
    stdin.write_all(b":2}").unwrap();
    prints_lines(&emit, 2).await;
    emit.terminate();
    fails(&emit, 1, "SHUTDOWN: stopped by a signal; 2 events already sent");
}

#[test]
fn a_bad_value_is_reported_with_its_line_and_what_was_sent() {
    let sandbox = Sandbox::on_redis();
    let huge = json!("x".repeat(1_000_000)).to_string();
    let nearly = json!({"id": 1, "text": "x".repeat(999_980)}).to_string();
    let cases = [
        ("{oops}", "INVALID_PAYLOAD: line 4: the value is not JSON"),
        ("{\"id\":null}", "INVALID_PAYLOAD: line 4: the value has no string or number"),
        (&huge, "TOO_LARGE: line 4: "),
        (&nearly, "TOO_LARGE: line 4: the message, headers included,"),
    ];
    sandbox.run("emit order.first");
    sandbox.run("listen order.* --service audit --count 1");
    for (bad, expected) in cases {
        let input = format!("{{\"id\":1}}\n\n{{\"id\":2}}\n{bad}\n{{\"id\":3}}\n");
        let emit =
            sandbox.feed("emit order.created --file - --key-field id --header a=bcdefg", input);
        fails(&emit, 1, expected);
        fails(&emit, 1, "; 2 events already sent");
        assert_eq!(emit.stdout().lines().count(), 2);
    }
    let lines = sandbox.run("listen order.* --service audit --count 8");
    assert!(!lines.contains(r#"{"id":3}"#), "{lines}");
    assert_eq!(sandbox.status_of("audit")["backlog"], 0);
}

#[test]
fn the_whole_file_is_emitted_though_nobody_reads_the_ids() {
    let sandbox = Sandbox::on_redis();
    std::fs::write(sandbox.path("numbers"), numbers(10_000)).unwrap();
    let emit = sandbox.shell(r#""$POSTROAD" emit count.up --key one --file numbers | head -n 1"#);
    assert_eq!((succeeds(&emit).lines().count(), emit.stderr()), (1, String::new()));
    let lines = sandbox.run("listen count.up --service audit --count 10000");
    assert_eq!(column(&lines, "data").last(), Some(&json!(9999)));
}

#[test]
fn a_run_that_fills_redis_is_resumed_with_nothing_skipped_repeated_or_out_of_order() {
    const LINES: u64 = 12_000;
    let sandbox = Sandbox::on_redis();
    let line = |n| format!("{}\n", json!({"n": n, "k": n % 100, "text": "x".repeat(500)}));
    std::fs::write(sandbox.path("orders"), String::from_iter((0..LINES).map(line))).unwrap();
    let emit = "emit order.created --file orders --key-field k --from-line";
    let mut from_line = 1;
    for limit in ["4mb", "5mb", "6mb", "7mb"] {
        sandbox.redis().cli(["CONFIG", "SET", "maxmemory", limit]);
        let run = sandbox.spawn(&format!("{emit} {from_line}"), &[]);
        fails(&run, 1, "already sent; resume with --from-line ");
        from_line += run.stdout().lines().count();
        assert!(run.stderr().trim_end().ends_with(&format!(" {from_line}")), "{}", run.stderr());
    }
    sandbox.redis().cli(["CONFIG", "SET", "maxmemory", "0"]);
    sandbox.run(&format!("{emit} {from_line}"));

    let lines = sandbox.run(&format!("listen order.* --service audit --count {LINES}"));
    let mut next_of_key = Vec::from_iter(0..100);
    for event in column(&lines, "data") {
        let next = &mut next_of_key[event["k"].as_u64().unwrap() as usize];
        assert_eq!(event["n"], *next);
        *next += 100;
    }
    assert_eq!(sandbox.status_of("audit")["backlog"], 0);
}
