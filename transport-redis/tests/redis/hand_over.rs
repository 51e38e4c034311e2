//! Events for a pattern that no running replica has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use postroad::{Admin, App, Context, Counter, Json, Pattern, Router};
use postroad_testbed::{Redis, RedisCluster, eventually, eventually_async};

use crate::shop::{Handled, backlog, counted, entries, padded, place, placed, service};

const SOURCE: &str = "(hand-over order.paid)";

async fn replica(redis: &Redis, pattern: &str, handled: &Handled) -> App {
    let routes = Router::new().event(pattern, placed).with_state(handled.clone());
    service("shop", &redis.url()).routes(routes).start().await.unwrap()
}

#[tokio::test]
async fn they_wait_until_the_pattern_runs_again_or_is_removed() {
    let (redis, handled) = (Redis::start(), Handled::default());
    replica(&redis, "order.paid", &handled).await.shutdown().await.unwrap();
    let old = replica(&redis, "order.placed", &handled).await;
    let strand = async |numbers| {
        place(&old.client(), "order.paid", numbers).await;
        let all_wait = async || backlog(&old, "shop", SOURCE).await.unread == 50;
        eventually_async("the hand-overs", all_wait).await;
        assert!(!backlog(&old, "shop", SOURCE).await.is_read);
    };
    strand(0..50).await;
    let new = replica(&redis, "order.paid", &handled).await;
    handled.wait_for(0..50).await;
    new.shutdown().await.unwrap();

    strand(50..100).await;
    let pattern = Pattern::new("order.paid").unwrap();
    Admin::new(&old.client()).remove_pattern("shop", &pattern).await.unwrap();
    old.client().emit("order.paid", &100).await.unwrap();
    eventually("it to be skipped", || counted(&old, Counter::EventsSkipped) == 1).await;
    assert_eq!(entries(&redis, "postroad:handover:*"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn they_are_bounded_like_events_that_no_service_subscribes_to() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let old = replica(&redis, "order.placed", &handled).await;
    // The hand-over has been read before, so it has the service's group.
    replica(&redis, "order.paid", &handled).await.shutdown().await.unwrap();
    old.client().emit("order.paid", &0).await.unwrap();
    eventually("a hand-over", || counted(&old, Counter::EventsHandedOver) == 1).await;
    let new = replica(&redis, "order.paid", &handled).await;
    handled.wait_for(0..1).await;
    new.shutdown().await.unwrap();

    for number in 0..300 {
        old.client().emit("order.paid", padded(number, 999_000)).await.unwrap();
    }
    let kept = || u64::from(entries(&redis, "postroad:handover:*"));
    // The settled event may be counted with its neighbours.
    let all_counted =
        || (300..=301).contains(&(kept() + counted(&old, Counter::UnsubscribedTrimmed)));
    eventually("the oldest to be trimmed", || kept() < 290 && all_counted()).await;
    assert!(kept() >= 268, "only {} were kept", kept());
}

/// Which replicas run each key now, and which ever ran an event.
#[derive(Default)]
struct Runs {
    running: BTreeMap<String, usize>,
    overlaps: usize,
    replicas: BTreeSet<usize>,
    finished: BTreeSet<(String, u32)>,
}

/// Sets events of `subjects` aside, and starts three replicas with `pattern` while more are emitted.
/// The senders ask for 16 shards, and the service for `shards`.
async fn roll_forward(server: &str, pattern: &str, subjects: &[(&str, Option<&str>)], shards: u16) {
    const KEYS: u32 = 12;
    let (url, handled) = (format!("{server}?shards={shards}"), Handled::default());
    let web = service("web", server).start().await.unwrap();
    let emit = async |numbers: std::ops::Range<u32>| {
        let client = web.client();
        let mut events = Vec::new();
        for (number, key) in numbers.flat_map(|n| (0..KEYS).map(move |key| (n, key))) {
            for &(subject, target) in subjects {
                let client = target.map_or(client.clone(), |target| client.to(target));
                // Events sent with `to` keep order only among themselves.
                events.push(client.emit(subject, &number).key(format!("{target:?}{key}")));
            }
        }
        client.emit_all(events).await.unwrap();
    };
    let new = service("shop", &url).routes(Router::new().event(pattern, async || {}));
    new.start().await.unwrap().shutdown().await.unwrap();
    let routes = Router::new().event("*.placed", placed).with_state(handled);
    let old = service("shop", &url).routes(routes).start().await.unwrap();
    emit(0..40).await;
    let each_number = KEYS as usize * subjects.len();
    let set_aside = || counted(&old, Counter::EventsHandedOver) == 40 * each_number as u64;
    eventually("the hand-overs", set_aside).await;
    old.shutdown().await.unwrap();

    let (runs, mut replicas) = (Arc::<Mutex<Runs>>::default(), Vec::new());
    for replica in 0..3 {
        let runs = Arc::clone(&runs);
        let handler = async move |context: Context, Json(number): Json<u32>| {
            let key = format!("{} {:?}", context.subject(), context.key());
            {
                let mut runs = runs.lock().unwrap();
                runs.overlaps += usize::from(runs.running.insert(key.clone(), replica).is_some());
                runs.replicas.insert(replica);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
            let mut runs = runs.lock().unwrap();
            runs.running.remove(&key);
            runs.finished.insert((key, number));
        };
        // With such a lease no shard can be left to the next renewal.
        let app = service("shop", &url).lease(Duration::from_secs(3600));
        replicas.push(app.routes(Router::new().event(pattern, handler)).start().await.unwrap());
    }
    // The events trickle in, so that some come before the shards have moved and some after.
    let mut pace = tokio::time::interval(Duration::from_millis(50));
    for number in 40..70 {
        pace.tick().await;
        emit(number..number + 1).await;
    }
    let all_finished = || runs.lock().unwrap().finished.len() == 70 * each_number;
    eventually("all to be handled", all_finished).await;
    let runs = runs.lock().unwrap();
    assert_eq!(runs.overlaps, 0, "a key ran in two replicas at once");
    assert!(runs.replicas.len() > 1 || shards % 2 == 1, "one replica did all the work");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_runs_in_one_replica_after_a_roll_forward() {
    roll_forward(&Redis::start().url(), "order.paid", &[("order.paid", None)], 16).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_does_a_key_of_a_hand_over_that_has_several_sources() {
    let subjects = [("order.paid", None), ("bill.paid", None), ("order.paid", Some("shop"))];
    roll_forward(&Redis::start().url(), "*.paid", &subjects, 16).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_does_a_key_of_a_hand_over_that_has_another_shard_count() {
    for shards in [12, 5] {
        roll_forward(&Redis::start().url(), "order.paid", &[("order.paid", None)], shards).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn so_does_a_key_whose_hand_over_is_in_another_slot() {
    let subjects = [("order.paid", None), ("order.paid", Some("shop"))];
    let cluster = RedisCluster::start();
    let url = format!("redis+cluster://{}", cluster.addresses());
    roll_forward(&url, "order.paid", &subjects, 16).await;
}
