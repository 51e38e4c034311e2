use postroad_testbed::{Port, Process, Redis};

use crate::sandbox::{Sandbox, binary, fails, succeeds};

const SECRET: &str = "hunter2";

#[test]
fn misuse_is_status_2_and_a_failure_status_1_with_its_code() {
    let sandbox = Sandbox::on_redis();
    let cases = [
        ("emit order..created", 1, "INVALID_SUBJECT"),
        ("emit order.*", 1, "INVALID_SUBJECT"),
        ("emit order.created {id:1}", 1, "INVALID_PAYLOAD"),
        ("emit order.created --header postroad-id=1", 1, "INVALID_PAYLOAD"),
        ("emit order.created 123456 --max-message-size 5", 1, "TOO_LARGE"),
        ("emit order.created --file absent.jsonl", 1, "cannot open absent.jsonl"),
        ("send order.get --to *", 1, "INVALID_TARGET"),
        ("listen order* --service audit", 1, "INVALID_SUBJECT"),
        ("listen order.* --service audit -- no-such-program", 1, "no-such-program"),
        ("serve order.* --service orders", 1, "INVALID_SUBJECT"),
        ("dlq list --service a:b", 1, "service name"),
        ("service remove nobody --yes", 1, "NOT_FOUND"),
        ("status --url localhost:6379", 1, "INVALID_CONFIG"),
        ("emit", 2, "<SUBJECT>"),
        ("emit order.created 1 --file -", 2, "cannot be used with"),
        ("emit order.created --header tenant", 2, "NAME=VALUE"),
        ("send order.get --timeout 5", 2, "--timeout"),
        ("listen order.*", 2, "--service"),
        ("listen order.* --service audit --concurrency 0", 2, "concurrency"),
        ("service remove audit", 2, "pass --yes"),
    ];
    for (words, status, expected) in cases {
        let process = sandbox.spawn(words, &[]);
        fails(&process, status, expected);
        assert_eq!(process.stdout(), "");
    }
    assert_eq!(sandbox.redis().cli(["keys", "*order*"]), "");
    fails(&Process::spawn(binary().arg("status")), 2, "POSTROAD_URL");
}

#[test]
fn a_broker_that_is_absent_or_refuses_is_named_without_the_password() {
    let (redis, absent) = (Redis::with_args(["--requirepass", "another"]), Port::reserve());
    let refused = format!("redis://:{SECRET}@{}", redis.address());
    let absent = format!("redis://:{SECRET}@127.0.0.1:{}", absent.number());
    let sites = [Sandbox::at(&refused), Sandbox::at(&absent)];
    let attempts = sites.each_ref().map(|sandbox| sandbox.spawn("emit order.created", &[]));
    for attempt in attempts {
        fails(&attempt, 1, "127.0.0.1");
        assert!(!attempt.output().contains(SECRET), "{}", attempt.output());
    }
}

#[test]
fn help_and_refused_arguments_show_no_secret_and_no_control_character() {
    let url = format!("redis://user:{SECRET}@127.0.0.1:1");
    let (assigned, header) = (format!("--timeout={url}"), format!("Authorization: {SECRET}"));
    let cases: [(&[&str], i32); 7] = [
        (&["--help"], 0),
        (&["emit", "--help"], 0),
        (&[&url, "status"], 2),
        (&["status", &url], 2),
        (&["send", "ping", &assigned], 2),
        (&["send", "ping", "--header", &header], 2),
        (&["\u{9b}2J"], 2),
    ];
    for (arguments, status) in cases {
        let process = Process::spawn(binary().env("POSTROAD_URL", &url).args(arguments));
        fails(&process, status, "");
        let output = process.output();
        assert!(!output.contains(SECRET) && !output.contains('\u{9b}'), "{output}");
    }
}

#[test]
fn help_has_examples_and_completions_have_the_commands() {
    for command in
        ["emit", "send", "listen", "serve", "tail", "status", "bench", "dlq replay", "outbox"]
    {
        let help = succeeds(&Process::spawn(binary().args(command.split(' ')).arg("--help")));
        assert!(help.contains(&format!("Examples:\n  postroad {command}")), "{help}");
    }
    let script = succeeds(&Process::spawn(binary().args(["completions", "bash"])));
    assert!(script.contains("--key-field"));
}
