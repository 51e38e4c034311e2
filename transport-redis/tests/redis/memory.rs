//! What Redis is left holding.

use std::time::Duration;

use postroad::{Bytes, Counter, Json, Router};
use postroad_testbed::{Redis, eventually, eventually_async};

use crate::shop::{Handled, backlog, counted, entries, place, placed, sender, service, shop};

#[tokio::test]
async fn settled_requests_and_read_replies_are_trimmed() {
    let redis = Redis::start();
    let app = shop(&redis.url(), &Handled::default()).await;
    for number in 0..50 {
        assert_eq!(app.client().send::<u32>("order.double", &number).await.unwrap(), number * 2);
    }
    let held = || entries(&redis, "postroad:calls:*") + entries(&redis, "postroad:replies:*");
    eventually("requests and replies to be trimmed", || held() == 0).await;
}

#[tokio::test]
async fn history_is_limited_by_bytes_and_by_age() {
    for limit in ["history_bytes=1", "history_seconds=0"] {
        let (redis, handled) = (Redis::start(), Handled::default());
        let app = shop(&format!("{}?batch=1&{limit}", redis.url()), &handled).await;
        place(&app.client(), "order.placed", 0..2000).await;
        handled.wait_for(0..2000).await;
        eventually(limit, || entries(&redis, "postroad:events:*") < 200).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_with_no_subscriber_keeps_256_mib_and_counts_what_goes() {
    let redis = Redis::start();
    let app = sender(&redis.url()).start().await.unwrap();
    let (client, payload) = (app.client(), Bytes::from(vec![b' '; 999_000]));
    for _ in 0..300 {
        client.emit("nobody.listens", payload.clone()).await.unwrap();
    }
    let kept = || entries(&redis, "postroad:events:*");
    let all_counted = || u64::from(kept()) + counted(&app, Counter::UnsubscribedTrimmed) == 300;
    eventually("the oldest to be trimmed", || kept() < 290 && all_counted()).await;
    assert!(kept() >= 268, "only {} were kept", kept());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_that_waits_for_its_retry_does_not_hold_up_trimming() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let url = format!("{}?batch=1&history_events=300", redis.url());
    let failing = Router::new().event("order.stuck", async || Err::<(), _>("not yet"));
    let routes = failing.event("order.placed", placed).with_state(handled.clone());
    let app = service("shop", &url).backoff(Duration::from_secs(3600));
    let app = app.routes(routes).start().await.unwrap();
    app.client().emit("order.stuck", &5000).await.unwrap();
    app.client().emit("order.stuck", &5001).key("stuck").await.unwrap();
    place(&app.client(), "order.placed", 0..5000).await;
    handled.wait_for(0..5000).await;
    // Trimming is exact to a millisecond's writes, so a burst would blur the limit.
    for number in 6000..6400 {
        app.client().emit("order.placed", &number).await.unwrap();
    }
    eventually("the limit to hold", || entries(&redis, "postroad:events:*") < 400).await;
    let only_they_wait = async || backlog(&app, "shop", "order").await.in_hand == 2;
    eventually_async("the two to be in the status", only_they_wait).await;
    app.shutdown().await.unwrap();

    let mended = Router::new().event("order.stuck", placed).with_state(handled.clone());
    let app = service("shop", &url).routes(mended).start().await.unwrap();
    handled.wait_for(5000..5002).await;
    assert_eq!(counted(&app, Counter::DataLosses), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_call_does_not_hold_up_trimming() {
    let redis = Redis::start();
    let routes = Router::new().request("order.check", async |Json(is_slow): Json<bool>| {
        if is_slow {
            std::future::pending::<()>().await;
        }
    });
    let hour = Duration::from_secs(3600);
    let app = service("shop", &redis.url()).handler_timeout(hour).call_timeout(hour);
    let app = app.routes(routes).start().await.unwrap();
    let client = app.client();
    let slow = tokio::spawn(client.send::<()>("order.check", &true).into_future());
    eventually("the slow call to be stored", || entries(&redis, "postroad:calls:*") == 1).await;
    for _ in 0..50 {
        client.send::<()>("order.check", &false).await.unwrap();
    }
    eventually("the others to go", || entries(&redis, "postroad:calls:*") == 1).await;
    assert!(!slow.is_finished());
}
