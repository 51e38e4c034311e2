//! Failures that other outboxes are known for, on Redis and on Kafka.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use postroad::{HandlerError, Router, outbox::Inbox};
use postroad_testbed::{Kafka, Postgres, Redis, eventually, eventually_async};

use crate::support::{Fault, Shop, numbered};

macro_rules! on_each_broker {
    ($($scenario:ident),*) => {$(
        mod $scenario {
            use super::*;

            #[tokio::test]
            async fn redis() {
                let redis = Redis::start();
                $scenario(Shop::with(Postgres::shared(), Some(redis.url())).await).await;
            }

            #[tokio::test]
            async fn kafka() {
                $scenario(Shop::with(Postgres::shared(), Some(Kafka::shared().url())).await).await;
            }
        }
    )*};
}

on_each_broker!(death_before_delete, late_commit, failed_publishes, unsendable_rows);

async fn death_before_delete(shop: Shop) {
    async fn apply(mut inbox: Inbox) -> Result<(), HandlerError> {
        sqlx::query("INSERT INTO effects DEFAULT VALUES").execute(&mut *inbox).await?;
        Ok(())
    }
    shop.sql(&format!("CREATE TABLE effects (); {}", numbered(1, 20))).await;
    let routes = Router::new().event("order.created", shop.outbox.once("apply", apply));
    let _ledger = shop.app("ledger").routes(routes).start().await.unwrap();
    let (_audit, seen) = shop.audit().await;

    // The first relay's deletes are held up, and it dies with its runtime, its lease unreleased.
    let mut lock = shop.outbox.pool().begin().await.unwrap();
    sqlx::query("LOCK postroad_outbox IN SHARE MODE").execute(&mut *lock).await.unwrap();
    let doomed = tokio::runtime::Runtime::new().unwrap();
    let (url, app) = (shop.database.url(), shop.app("orders").lease(Duration::from_secs(2)));
    doomed.spawn(async move {
        let relay = postroad::outbox::Outbox::connect(&url).await.unwrap().relay();
        std::mem::forget(app.component(relay).start().await.unwrap());
    });
    seen.events(20).await;
    let blocked = "SELECT count(*) FROM pg_locks WHERE relation = 'postroad_outbox'::regclass
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                   AND mode = 'RowExclusiveLock' AND NOT granted";
    eventually_async("the delete to wait", || async { shop.number(blocked).await > 0 }).await;
    tokio::task::spawn_blocking(|| drop(doomed)).await.unwrap();
    let waiting = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE datname = current_database() AND query LIKE '%DELETE FROM ' || 'postroad_outbox %'";
    eventually_async("the delete to end", || async { shop.number(waiting).await == 0 }).await;
    lock.rollback().await.unwrap();

    shop.sql(&numbered(21, 21)).await;
    let _orders = shop.orders().await;
    assert_eq!(seen.numbers(21).await, Vec::from_iter(1..=21));
    assert!(seen.deliveries() >= 41, "the first twenty came twice, under the same ids");
    let handled = "SELECT count(*) FROM postroad_inbox";
    eventually_async("the last effect", || async { shop.number(handled).await >= 21 }).await;
    assert_eq!(shop.number("SELECT count(*) FROM effects").await, 21);
}

async fn late_commit(shop: Shop) {
    let ((_audit, seen), _orders) = (shop.audit().await, shop.orders().await);
    let mut slow = shop.outbox.pool().begin().await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(numbered(2, 2))).execute(&mut *slow).await.unwrap();
    shop.sql(&numbered(1, 1)).await;
    assert_eq!(seen.numbers(1).await, [1]);
    slow.commit().await.unwrap();
    shop.sql(&numbered(3, 3)).await;
    assert_eq!(seen.numbers(3).await, [1, 2, 3]);
}

async fn failed_publishes(shop: Shop) {
    let (_audit, seen) = shop.audit().await;
    let emits = Arc::new(AtomicUsize::new(0));
    let mut relays = Vec::new();
    for emits in [Arc::clone(&emits), emits] {
        let relay = shop.faulty_orders(move |_| match emits.fetch_add(1, SeqCst) {
            100 => Fault::Refuse,
            200 => Fault::LoseAnswer,
            _ => Fault::None,
        });
        relays.push(relay.start().await.unwrap());
    }
    shop.sql(&numbered(1, 500)).await;
    seen.events(150).await;
    // Both relays may now believe that they hold the lease, as after a freeze.
    shop.sql("DELETE FROM postroad_outbox_lease").await;
    assert_eq!(seen.numbers(500).await, Vec::from_iter(1..=500));
}

async fn unsendable_rows(shop: Shop) {
    let (_audit, seen) = shop.audit().await;
    let bad = "INSERT INTO postroad_outbox (service, subject, key)
               SELECT 'orders', 'order created', 'k' FROM generate_series(1, 2500);";
    shop.sql(&format!("{bad} {}", numbered(1, 3))).await;
    let emits = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&emits);
    let outage =
        move |_: &_| if count.fetch_add(1, SeqCst) < 3 { Fault::Refuse } else { Fault::None };
    let _orders = shop.faulty_orders(outage).start().await.unwrap();
    eventually("the outage to end", || emits.load(SeqCst) > 3).await;
    assert_eq!(seen.numbers(3).await, [1, 2, 3]);
    shop.drained().await;
    let status = shop.status().await;
    assert_eq!((status.parked, status.parked_rows.len()), (2500, 100));
    assert!(status.parked_rows[0].reason.starts_with("INVALID_SUBJECT"), "{status:?}");
}
