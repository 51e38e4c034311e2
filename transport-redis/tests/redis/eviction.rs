//! Keeping out of eviction's way, and recovering where that cannot be done.

use postroad::Counter;
use postroad_testbed::{Redis, eventually, eventually_async};

use crate::shop::{Handled, counted, padded, place, sender, shop, use_everything};

const EXPIRIES: &str = "postroad:registry:{postroad}:expiries";

fn keys_with_a_ttl(redis: &Redis) -> Vec<String> {
    let keys = redis.cli(["KEYS", "*"]);
    let has_ttl = |key: &&str| !redis.cli(["PTTL", key]).starts_with('-');
    keys.lines().filter(has_ttl).map(String::from).collect()
}

#[tokio::test]
async fn no_key_has_a_ttl_and_one_that_an_earlier_release_set_is_removed() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let app = shop(&redis.url(), &handled).await;
    use_everything(&app, &handled, 0..10).await;
    assert_eq!(keys_with_a_ttl(&redis), [""; 0]);

    for pattern in ["*:replicas:*", "*:routes:*", "postroad:calls:*order.double*"] {
        for key in redis.cli(["KEYS", pattern]).lines() {
            assert_eq!(redis.cli(["EXPIRE", key, "86400"]), "1");
        }
    }
    eventually("the TTLs to go", || keys_with_a_ttl(&redis).is_empty()).await;
}

#[tokio::test]
async fn the_streams_of_calls_are_deleted_once_their_time_is_up() {
    let redis = Redis::start();
    let responder = shop(&redis.url(), &Handled::default()).await;
    // A caller that has died leaves its replies behind.
    let caller = sender(&redis.url()).start().await.unwrap();
    assert_eq!(caller.client().send::<u32>("order.double", &1).await.unwrap(), 2);
    responder.shutdown().await.unwrap();
    let left =
        || ["postroad:calls:*", "postroad:replies:*"].map(|pattern| redis.cli(["KEYS", pattern]));
    let keys = left().join("\n");
    assert!(keys.contains("replies") && keys.contains("order.double"), "{keys}");

    assert_eq!(redis.cli(["SET", "another:programs", "key"]), "OK");
    redis.cli(["HSET", EXPIRIES, "another:programs", "1"]);
    for key in keys.lines() {
        assert_eq!(redis.cli(["HEXISTS", EXPIRIES, key]), "1", "{key} never expires");
    }
    eventually_async("a start to delete them", async || {
        keys.lines().for_each(|key| drop(redis.cli(["HSET", EXPIRIES, key, "1"])));
        let sweeper = sender(&redis.url()).start().await.unwrap();
        eventually("a sweep", || !redis.cli(["HVALS", EXPIRIES]).lines().any(|at| at == "1")).await;
        sweeper.shutdown().await.unwrap();
        left() == ["", ""]
    })
    .await;
    assert_eq!(redis.cli(["GET", "another:programs"]), "key");
}

#[tokio::test(flavor = "multi_thread")]
async fn under_allkeys_policies_a_loss_is_counted_and_the_replica_recovers() {
    for policy in ["allkeys-lru", "allkeys-lfu", "allkeys-random"] {
        let redis = Redis::with_args(["--maxmemory", "4mb", "--maxmemory-policy", policy]);
        let (url, handled) = (format!("{}?allow_eviction=true", redis.url()), Handled::default());
        shop(&url, &handled).await.shutdown().await.unwrap();
        let app = sender(&url).start().await.unwrap();
        for number in 1000..1500 {
            app.client().emit("order.placed", padded(number, 20_000)).key(number).await.unwrap();
        }
        redis.cli(["CONFIG", "SET", "maxmemory", "0"]);
        let consumer = shop(&url, &handled).await;
        let losses = || [&app, &consumer].map(|app| counted(app, Counter::DataLosses));
        eventually("the loss to be counted", || losses() != [0, 0]).await;
        place(&app.client(), "order.placed", 2000..2100).await;
        handled.wait_for(2000..2100).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_recovers_from_the_eviction_of_each_kind_of_key() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let (app, other) = (shop(&redis.url(), &handled).await, sender(&redis.url()));
    let other = other.start().await.unwrap();
    let kinds = ["*:meta", "*of16", "*:families", "*:subscriptions", "*:owners:*", "*:replicas:*"];
    for (round, pattern) in (1..).zip(kinds) {
        let first = round * 100;
        place(&other.client(), "parcel.placed", first..first + 50).await;
        handled.wait_for(first..first + 50).await;
        let keys = redis.cli(["KEYS", pattern]);
        assert_ne!(redis.cli(["DEL"].into_iter().chain(keys.lines())), "0");
        eventually(pattern, || !redis.cli(["KEYS", pattern]).is_empty()).await;
        place(&other.client(), "parcel.placed", first + 50..first + 100).await;
        handled.wait_for(first + 50..first + 100).await;
    }
    assert!(counted(&app, Counter::DataLosses) > 0);
}
