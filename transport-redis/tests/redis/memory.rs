//! What Redis is left holding.

use postroad::{Bytes, Counter, ErrorKind};
use postroad_testbed::{Redis, eventually};

use crate::shop::{Handled, dead_letters, place, sender, shop};

fn entries(redis: &Redis, pattern: &str) -> u32 {
    let keys = redis.cli(["KEYS", pattern]);
    keys.lines().filter_map(|key| redis.cli(["XLEN", key]).parse::<u32>().ok()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn at_maxmemory_emits_fail_and_consuming_frees_memory() {
    let (redis, handled) = (Redis::with_args(["--maxmemory", "8mb"]), Handled::default());
    shop(&redis.url(), &handled).await.shutdown().await.unwrap();
    let app = sender(&redis.url()).start().await.unwrap();
    let client = app.client();
    for key in 0..20 {
        client.emit("order.refused", ()).key(key).await.unwrap();
    }
    let padded = |number: u32| {
        let event = client.emit("order.placed", Bytes::from(format!("{number:20000}")));
        if number.is_multiple_of(2) { event.key(number % 20) } else { event }
    };
    let mut confirmed = 0;
    let error = loop {
        match padded(confirmed).await {
            Ok(_) => confirmed += 1,
            Err(error) => break error,
        }
        assert!(confirmed < 1000, "Redis never filled");
    };
    assert_eq!(error.kind(), ErrorKind::PublishFailed);
    assert!(error.message().contains("OOM"), "{error}");

    // Well over the limit, so that no write fits by chance.
    redis.cli(["CONFIG", "SET", "maxmemory", "5mb"]);
    let consumer = shop(&redis.url(), &handled).await;
    handled.wait_for(0..confirmed).await;
    handled.assert_keys_in_order();
    assert_eq!(dead_letters(&consumer, 20).await.len(), 20);
    eventually("memory to be freed", || redis.cli(["SET", "room", "1"]) == "OK").await;
    eventually("the sender to be ready", || app.health().is_ready()).await;
    postroad_testbed::eventually_async("emits to work", async || padded(confirmed).await.is_ok())
        .await;
}

#[tokio::test]
async fn settled_requests_and_read_replies_are_trimmed() {
    let redis = Redis::start();
    let app = shop(&redis.url(), &Handled::default()).await;
    for number in 0..50 {
        assert_eq!(app.client().send::<u32>("order.double", &number).await.unwrap(), number * 2);
    }
    let held = || entries(&redis, "postroad:calls:*") + entries(&redis, "postroad:replies:*");
    eventually("requests and replies to be trimmed", || held() == 0).await;
    for pattern in ["postroad:calls:*", "postroad:replies:*"] {
        for key in redis.cli(["KEYS", pattern]).lines() {
            assert!(redis.cli(["TTL", key]).parse::<i64>().unwrap() > 0, "{key} never expires");
        }
    }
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
    let counters = client.outlet().unwrap().identity().counters.clone();
    let kept = || entries(&redis, "postroad:events:*");
    let all_counted = || u64::from(kept()) + counters.get(Counter::UnsubscribedTrimmed) == 300;
    eventually("the oldest to be trimmed", || kept() < 290 && all_counted()).await;
    assert!(kept() >= 268, "only {} were kept", kept());
}
