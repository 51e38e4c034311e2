//! Saying what Redis has lost, may lose, or no longer holds.

use postroad::{Counter, Router};
use postroad_testbed::{Redis, eventually, eventually_async};

use crate::{
    log::Log,
    shop::{Handled, counted, entries, place, placed, sender, service, shop, use_everything},
};

#[tokio::test]
async fn a_restart_from_an_old_snapshot_is_logged_and_counted() {
    let (redis, handled, log) = (Redis::start(), Handled::default(), Log::capture());
    let consumer = shop(&redis.url(), &handled).await;
    let app = sender(&redis.url()).start().await.unwrap();
    place(&app.client(), "order.placed", 0..100).await;
    handled.wait_for(0..100).await;
    assert_eq!(redis.cli(["SAVE"]), "OK");
    place(&app.client(), "order.placed", 100..200).await;
    handled.wait_for(100..200).await;
    redis.restart();

    // Later events must not hide the gap.
    place(&app.client(), "order.placed", 200..500).await;
    handled.wait_for(200..500).await;
    eventually("the sender to count it", || counted(&app, Counter::DataLosses) > 0).await;
    eventually("the replica to count it", || counted(&consumer, Counter::DataLosses) > 0).await;
    assert_ne!(log.lines("Redis has lost data"), [""; 0]);
}

#[tokio::test]
async fn a_restart_that_loses_nothing_is_no_loss_though_history_was_trimmed() {
    let redis = Redis::with_args(["--appendonly", "yes", "--appendfsync", "always"]);
    let (url, handled) = (format!("{}?history_events=0", redis.url()), Handled::default());
    let app = shop(&url, &handled).await;
    for first in [0, 100, 200] {
        use_everything(&app, &handled, first..first + 100).await;
        eventually("trimming", || entries(&redis, "postroad:events:*") == 0).await;
        redis.restart();
        let answers = async || app.client().send::<u32>("order.double", &1).await.is_ok();
        eventually_async("calls to work", answers).await;
    }
    assert_eq!(counted(&app, Counter::DataLosses), 0);
}

#[tokio::test]
async fn a_start_warns_once_where_redis_has_no_append_only_file() {
    for (appendonly, warnings) in [("no", 1), ("yes", 0)] {
        let (redis, log) = (Redis::with_args(["--appendonly", appendonly]), Log::capture());
        let handled = Handled::default();
        use_everything(&shop(&redis.url(), &handled).await, &handled, 0..10).await;
        assert_eq!(log.lines("appendonly yes").len(), warnings);
    }
}

#[tokio::test]
async fn a_first_start_says_how_far_back_the_history_reaches_if_some_is_gone() {
    let (redis, handled, log) = (Redis::start(), Handled::default(), Log::capture());
    let url = format!("{}?batch=1&history_events=300", redis.url());
    let start = async |name| {
        let routes = Router::new().event("order.placed", placed).with_state(handled.clone());
        service(name, &url).routes(routes).start().await.unwrap()
    };
    let first = start("first").await;
    place(&first.client(), "order.placed", 0..100).await;
    start("second").await.shutdown().await.unwrap();
    postroad::Admin::new(&first.client()).remove_service("second").await.unwrap();
    assert_eq!(log.lines("reaches back").len(), 0);

    place(&first.client(), "order.placed", 100..2000).await;
    eventually("trimming", || entries(&redis, "postroad:events:*") < 2000).await;
    for _ in 0..2 {
        start("third").await.shutdown().await.unwrap();
        assert_eq!(log.lines("the history of order reaches back to 20").len(), 1);
    }
}

#[tokio::test]
async fn what_the_earlier_release_has_trimmed_is_no_loss() {
    let (redis, stream) = (Redis::start(), "postroad:events:{order}");
    let app = sender(&redis.url()).start().await.unwrap();
    app.client().emit("order.placed", &0).await.unwrap();
    redis.cli(["XTRIM", stream, "MAXLEN", "0"]);
    redis.cli(["HSET", &format!("{stream}:meta"), "cut", "9000000000000-0"]);
    let checks = || redis.cli(["INFO", "commandstats"]).contains("cmdstat_xrevrange");
    redis.cli(["CLIENT", "KILL", "TYPE", "normal"]);
    eventually("the sender to look for its entry", checks).await;
    // The answer to that comes before this confirmation.
    app.client().emit("order.placed", &1).await.unwrap();
    assert_eq!(counted(&app, Counter::DataLosses), 0);
}
