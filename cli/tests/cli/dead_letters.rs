use std::{collections::BTreeSet, time::Duration};

use postroad::{Admin, App, HandlerError, Router};
use postroad_testbed::{Proxy, eventually, eventually_async};

use crate::sandbox::{Sandbox, column, fails, sorted_numbers, stop, succeeds};

async fn refuse() -> Result<(), HandlerError> {
    Err(HandlerError::from("bad \x1b[2J\nluck").permanent())
}

async fn refusing(sandbox: &Sandbox) -> App {
    sandbox.app("billing").routes(Router::new().event("order.*", refuse)).start().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn letters_are_shown_as_text_and_chosen_by_subject_time_and_id() {
    let sandbox = Sandbox::on_redis();
    let _billing = refusing(&sandbox).await;
    let created = sandbox.run("emit order.created 1");
    sandbox.has_dead_letters("billing", 1).await;
    sandbox.run("emit order.paid 2");
    sandbox.has_dead_letters("billing", 2).await;

    let text = sandbox.run("dlq list --service billing");
    for expected in [created.trim(), "after 1 attempt", "refuse", r"bad \u{1b}[2J\nluck"] {
        assert!(text.contains(expected), "no {expected} in: {text}");
    }
    let list = |filter: &str| sandbox.run(&format!("dlq list --service billing --json {filter}"));
    let times = column(&list("--all"), "failed_at");
    let second = times[1].as_str().unwrap();
    assert_eq!(column(&list("--subject *.paid"), "data"), [2]);
    assert_eq!(column(&list(&format!("--since {second}")), "data"), [2]);
    assert_eq!(column(&list(&format!("--until {second}")), "data"), [1]);
    assert_eq!(column(&list(created.trim()), "data"), [1]);
    assert_eq!(column(&list("--since 1h"), "data"), [1, 2]);
    assert_eq!(list("--until 1h"), "");

    fails(&sandbox.spawn("dlq purge --service billing --all", &[]), 2, "pass --yes");
    fails(&sandbox.spawn("dlq purge --service billing --yes", &[]), 2, "required");
    fails(&sandbox.spawn("dlq replay --service billing typo", &[]), 1, "NOT_FOUND");
    sandbox.run("dlq purge --service billing --subject order.paid --yes");
    assert_eq!(column(&list("--all"), "data"), [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_reaches_only_the_service_and_handler_that_failed() {
    let sandbox = Sandbox::on_redis();
    let (ran, mut runs) = tokio::sync::mpsc::unbounded_channel();
    let content = async move || ran.send(());
    let routes = Router::new().event("order.*", refuse).event("order.*", content);
    let billing = sandbox.app("billing").routes(routes).start().await.unwrap();
    sandbox.run("emit order.created 1");
    sandbox.run("listen order.* --service audit --count 1");
    sandbox.has_dead_letters("billing", 1).await;
    runs.recv().await.unwrap();

    sandbox.run("dlq replay --service billing --all");
    sandbox.has_dead_letters("billing", 1).await;
    billing.shutdown().await.unwrap();
    assert!(runs.try_recv().is_err());
    assert_eq!(sandbox.status_of("audit")["backlog"], 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_letter_that_is_no_message_outlasts_a_replay() {
    let sandbox = Sandbox::on_redis();
    let billing = refusing(&sandbox).await;
    sandbox.run("emit order.created 1");
    sandbox.has_dead_letters("billing", 1).await;
    let keys = sandbox.redis().cli(["scan", "0", "count", "1000", "type", "stream"]);
    let stream = keys.lines().filter(|key| key.contains("order")).min_by_key(|key| key.len());
    sandbox.redis().cli(["xadd", stream.unwrap(), "*", "garbage", "here"]);
    sandbox.has_dead_letters("billing", 2).await;
    billing.shutdown().await.unwrap();

    let replay = sandbox.spawn("dlq replay --service billing --all", &[]);
    fails(&replay, 1, "kept 1 dead letter that cannot be replayed");
    assert_eq!(replay.stdout(), "replayed 1 dead letter\n");
    let left = sandbox.run("dlq list --service billing --json");
    assert_eq!(column(&left, "subject"), ["postroad.undecodable"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_that_is_killed_halfway_loses_nothing() {
    const COUNT: u64 = 5000;
    let sandbox = Sandbox::on_redis();
    let billing = refusing(&sandbox).await;
    sandbox.emit_numbers("order.created", COUNT);
    sandbox.has_dead_letters("billing", COUNT).await;
    billing.shutdown().await.unwrap();

    let head = sandbox.shell(r#""$POSTROAD" dlq list --service billing --json | head -n 1"#);
    assert_eq!((succeeds(&head).lines().count(), head.stderr()), (1, String::new()));

    // The replay runs only in short steps, so that it cannot end before it is killed.
    let watcher = sandbox.app("watcher").start().await.unwrap();
    let admin = Admin::new(&watcher.client());
    let proxy = Proxy::start(sandbox.redis().port());
    proxy.delay(Duration::from_millis(100));
    let url = format!("redis://{}", proxy.address());
    let replay = sandbox.spawn("dlq replay --service billing --all --url", &[&url]);
    let left = async || admin.service("billing").await.unwrap().dead_letters;
    eventually_async("the first deletes", || async {
        replay.thaw();
        tokio::time::sleep(Duration::from_millis(20)).await;
        replay.freeze();
        left().await < COUNT
    })
    .await;
    replay.kill();
    assert!(left().await > 0);

    sandbox.run("dlq replay --service billing --all");
    assert_eq!(sandbox.status_of("billing")["dead_letters"], 0);
    let mended = sandbox.start("listen order.* --service billing");
    let distinct = || BTreeSet::from_iter(sorted_numbers(&column(&mended.stdout(), "data")));
    eventually("every event", || distinct() == BTreeSet::from_iter(0..COUNT)).await;
    stop(&mended);
}
