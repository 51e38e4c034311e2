//! A table whose sequence is behind its rows, as after logical replication or a restore.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use postroad::transport::StallKind;
use postroad_testbed::eventually;

use crate::support::{Fault, Shop, numbered};

fn restart_at(value: u32) -> String {
    format!("ALTER TABLE postroad_outbox ALTER COLUMN seq RESTART WITH {value}")
}

/// Writes `old` rows of one key from the value `first` on, and `new` more from the value 1 on.
async fn assert_all_in_order(first: u32, old: u32, new: u32) {
    let shop = Shop::new().await;
    for step in [restart_at(first), numbered(1, old), restart_at(1), numbered(old + 1, old + new)] {
        shop.sql(&step).await;
    }
    let (_audit, seen) = shop.audit().await;
    let _orders = shop.orders().await;

    shop.drained().await;
    shop.sql(&numbered(old + new + 1, old + new + 1)).await;
    let count = old + new + 1;
    assert_eq!(seen.numbers(count as usize).await, Vec::from_iter(1..=count));
}

#[tokio::test]
async fn rows_with_lower_values_come_after_the_older_ones() {
    assert_all_in_order(5000, 10, 10).await;
}

#[tokio::test]
async fn rows_with_repeated_values_are_all_sent_in_order() {
    assert_all_in_order(2, 1500, 1501).await;
}

#[tokio::test]
async fn a_sequence_that_has_passed_the_older_rows_again_is_noticed() {
    assert_all_in_order(2500, 10, 2600).await;
}

#[tokio::test]
async fn a_sequence_that_goes_back_under_a_running_relay_is_noticed() {
    let shop = Shop::new().await;
    let (_audit, seen) = shop.audit().await;
    let (is_down, refusals) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    let (down, refused) = (Arc::clone(&is_down), Arc::clone(&refusals));
    let orders = shop.faulty_orders(move |_| {
        refused.fetch_add(1, SeqCst);
        if down.load(SeqCst) { Fault::Refuse } else { Fault::None }
    });
    let orders = orders.start().await.unwrap();
    shop.sql(&restart_at(100)).await;
    shop.sql(&numbered(1, 10)).await;
    eventually("the relay has tried the old rows", || refusals.load(SeqCst) > 0).await;
    let stalls = || Vec::from_iter(orders.health().stalls.iter().map(|stall| stall.kind));
    eventually("the refusal is a stall", || stalls() == [StallKind::Outbox]).await;

    shop.sql(&restart_at(1)).await;
    shop.sql(&numbered(11, 20)).await;
    is_down.store(false, SeqCst);

    assert_eq!(seen.numbers(20).await, Vec::from_iter(1..=20));
    eventually("the stall ends", || stalls().is_empty()).await;
}
