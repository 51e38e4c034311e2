//! Entries as other programs see and write them.

use postroad::{Admin, transport::StallKind};
use postroad_testbed::{Redis, eventually_async};

use crate::shop::{Handled, dead_letters, sender, shop};

const ORDERS: &str = "postroad:events:{order}";

#[tokio::test]
async fn a_plain_entry_is_an_event() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let id = redis.cli(["XADD", ORDERS, "*", "subject", "order.placed", "data", "0", "id", ""]);
    let full = ["subject", "order.placed", "data", "1", "id", "mine", "source", "cron", "key", "k"];
    redis.cli(["XADD", ORDERS, "*"].into_iter().chain(full));
    redis.cli(["HSETNX", "postroad:registry:{postroad}:families", "events order", "0"]);
    let _app = shop(&redis.url(), &handled).await;
    handled.wait_for(0..2).await;
    let mut events = handled.all();
    events.sort_by_key(|(number, _)| *number);
    assert_eq!(events[0].1.id().to_string(), format!("{ORDERS}:{id}"));
    let second = &events[1].1;
    assert_eq!(
        (&*second.id().to_string(), second.source(), second.key()),
        ("mine", "cron", Some("k"))
    );
}

#[tokio::test]
async fn entries_that_cannot_be_delivered_become_dead_letters() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let app = shop(&redis.url(), &handled).await;
    redis.cli(["XADD", ORDERS, "*", "postroad", "\x01\x01cut"]);
    redis.cli(["XADD", ORDERS, "*", "subject", "other.placed", "data", "0"]);
    let requests = "postroad:calls:{order}:order.double";
    redis.cli(["XADD", requests, "*", "postroad", "\x01", "reply", "elsewhere"]);
    let errors: Vec<_> =
        dead_letters(&app, 3).await.into_iter().map(|letter| letter.error).collect();
    for cause in ["cut short", "does not belong", "no replica id"] {
        assert!(errors.iter().any(|error| error.contains(cause)), "{cause} not in {errors:?}");
    }
    assert!(handled.all().is_empty());
    assert_eq!(redis.cli(["KEYS", "*elsewhere*"]), "");
    assert_eq!(app.client().send::<u32>("order.double", &2).await.unwrap(), 4);
}

#[tokio::test]
async fn queued_events_share_entries_unless_the_batch_is_one() {
    for (options, entries) in [("", "10"), ("?batch=1", "320")] {
        let redis = Redis::start();
        let client = sender(&format!("{}{options}", redis.url())).start().await.unwrap().client();
        // One thread, so that all are queued before the writer runs.
        let emits = (0..320).map(|number| client.emit("order.placed", &number).into_future());
        tokio::task::unconstrained(futures::future::try_join_all(emits)).await.unwrap();
        let stored = redis.cli(["XLEN", ORDERS]);
        assert_eq!(stored, entries);
    }
}

#[tokio::test]
async fn an_entry_of_a_newer_format_waits_and_shows_in_the_status() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let app = shop(&redis.url(), &handled).await;
    let mut connection = redis::Client::open(redis.url()).unwrap();
    let (newer_version, newer_flag) = (b"\x02\x03more", b"\x01\x01\x80more");
    for batch in [&newer_version[..], newer_flag] {
        redis::cmd("XADD").arg((ORDERS, "*", "postroad", batch)).exec(&mut connection).unwrap();
    }
    app.client().emit("order.placed", &0).await.unwrap();
    handled.wait_for(0..1).await;
    let operator = sender(&redis.url()).start().await.unwrap();
    eventually_async("the stall to be listed", async || {
        let stalls = Admin::new(&operator.client()).service("shop").await.unwrap().stalls;
        stalls.iter().any(|stall| (stall.kind, stall.count) == (StallKind::NewerFormat, 2))
    })
    .await;
    app.shutdown().await.unwrap();
    assert!(redis.cli(["XPENDING", ORDERS, "shop"]).starts_with("2\n"));
    assert_eq!(redis.cli(["EXISTS", "postroad:dead:{shop}"]), "0");
}
