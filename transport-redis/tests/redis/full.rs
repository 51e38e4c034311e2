//! A Redis at `maxmemory`.

use postroad::{Client, Counter, ErrorKind, Router};
use postroad_testbed::{Redis, eventually, eventually_async};

use crate::shop::{
    Handled, counted, dead_letters, entries, padded, place, placed, sender, service, shop,
};

fn small_redis(policy: &str) -> Redis {
    Redis::with_args(["--maxmemory", "8mb", "--maxmemory-policy", policy])
}

/// Emits large events, half of them keyed, until one is refused. Returns how many were confirmed.
async fn fill(redis: &Redis, client: &Client) -> u32 {
    for number in 0..1000 {
        let event = client.emit("order.placed", padded(number, 20_000));
        let event = if number.is_multiple_of(2) { event.key(number % 20) } else { event };
        if let Err(error) = event.await {
            assert_eq!(error.kind(), ErrorKind::PublishFailed);
            assert!(error.message().contains("OOM"), "{error}");
            // Well over the limit, so that no write fits by chance.
            redis.cli(["CONFIG", "SET", "maxmemory", "5mb"]);
            return number;
        }
    }
    panic!("Redis never filled");
}

async fn emits_fail_and_consuming_frees_memory(policy: &str) {
    let (redis, handled) = (small_redis(policy), Handled::default());
    shop(&redis.url(), &handled).await.shutdown().await.unwrap();
    let app = sender(&redis.url()).start().await.unwrap();
    let client = app.client();
    for key in 0..20 {
        client.emit("order.refused", ()).key(key).await.unwrap();
    }
    let confirmed = fill(&redis, &client).await;

    let replicas = [shop(&redis.url(), &handled).await, shop(&redis.url(), &handled).await];
    handled.wait_for(0..confirmed).await;
    handled.assert_keys_in_order();
    let letters = dead_letters(&replicas[0], 20).await;
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| &letter.error)), ["refused"; 20]);
    eventually("memory to be freed", || redis.cli(["SET", "room", "1"]) == "OK").await;
    eventually("the sender to be ready", || app.health().is_ready()).await;
    eventually_async("emits to work", async || client.emit("order.placed", &0).await.is_ok()).await;
    assert!(replicas.iter().all(|replica| counted(replica, Counter::DataLosses) == 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_drains_under_noeviction() {
    emits_fail_and_consuming_frees_memory("noeviction").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_drains_under_volatile_lru() {
    emits_fail_and_consuming_frees_memory("volatile-lru").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_drains_under_the_other_volatile_policies() {
    for policy in ["volatile-lfu", "volatile-random", "volatile-ttl"] {
        emits_fail_and_consuming_frees_memory(policy).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_are_handed_over_and_calls_answered_while_it_is_full() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let listening = |pattern| {
        let routes = Router::new().event(pattern, placed).request("order.ping", async || ());
        service("shop", &redis.url()).routes(routes.with_state(handled.clone())).start()
    };
    listening("order.placed").await.unwrap().shutdown().await.unwrap();
    let app = sender(&redis.url()).start().await.unwrap();
    place(&app.client(), "order.placed", 0..100).await;
    let call = tokio::spawn(app.client().send::<()>("order.ping", ()).into_future());
    eventually("the call to be stored", || entries(&redis, "postroad:calls:*") == 1).await;
    redis.cli(["CONFIG", "SET", "maxmemory", "1"]);

    let old = listening("order.paid").await.unwrap();
    call.await.unwrap().unwrap();
    eventually("the hand-overs", || counted(&old, Counter::EventsHandedOver) == 100).await;
    let _new = listening("order.placed").await.unwrap();
    handled.wait_for(0..100).await;
}
