//! The backlog that `status` reports.

use std::time::Duration;

use postroad::{Client, Counter, Json, Router};
use postroad_testbed::{Redis, eventually, eventually_async};

use crate::shop::{Handled, backlog, counted, place, sender, service, shop};

/// An entry for each event.
async fn trickle(client: &Client, events: u32) {
    for number in 0..events {
        client.emit("order.placed", &number).await.unwrap();
    }
}

/// Full entries.
async fn burst(client: &Client, events: u32) {
    client.emit_all((0..events).map(|n| client.emit("order.placed", &n))).await.unwrap();
}

#[tokio::test]
async fn unread_events_are_counted_whatever_the_sizes_of_their_entries() {
    let (redis, handled) = (Redis::start(), Handled::default());
    shop(&redis.url(), &handled).await.shutdown().await.unwrap();
    let app = sender(&redis.url()).start().await.unwrap();
    let unread = async || backlog(&app, "shop", "order").await.unread;
    trickle(&app.client(), 1500).await;
    burst(&app.client(), 5500).await;
    assert_eq!(unread().await, 7000);
    trickle(&app.client(), 300).await;
    place(&app.client(), "order.placed", 0..700).await;
    assert_eq!(unread().await, 8000);

    // The same process counts again after a replica has read some, and after Redis has lost all.
    let read = "XREADGROUP GROUP shop reader COUNT 1200 NOACK STREAMS postroad:events:{order} >";
    redis.cli(read.split(' '));
    assert_eq!(unread().await, 6800);
    redis.cli(["DEL", "postroad:events:{order}"]);
    trickle(&app.client(), 10).await;
    assert_eq!(unread().await, 10 + 466);
}

#[tokio::test]
async fn events_in_hand_are_counted_without_their_settled_neighbours() {
    let redis = Redis::start();
    let odd_ones_fail = async |Json(n): Json<u32>| if n % 2 == 1 { Err("odd") } else { Ok(()) };
    let app = service("shop", &redis.url()).backoff(Duration::from_secs(3600));
    let app = app.routes(Router::new().event("order.placed", odd_ones_fail)).start().await.unwrap();
    trickle(&app.client(), 100).await;
    burst(&app.client(), 1900).await;
    eventually("each to have run", || counted(&app, Counter::EventFailures) == 1000).await;
    let is_exact = async || backlog(&app, "shop", "order").await.in_hand == 1000;
    eventually_async("the odd ones to be counted", is_exact).await;
}
