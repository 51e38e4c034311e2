//! Events for a pattern that no running replica has.

use postroad::{Admin, App, Counter, Pattern, Router};
use postroad_testbed::{Redis, eventually, eventually_async};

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
