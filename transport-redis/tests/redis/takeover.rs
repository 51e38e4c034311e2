//! Moving unsettled entries from one holder to the next.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use futures::future::join_all;

use postroad::{Counter, Router};
use postroad_testbed::{Proxy, Redis, eventually};

use crate::shop::{Handled, counted, placed, sender, service};

#[tokio::test(flavor = "multi_thread")]
async fn a_long_pending_list_moves_in_short_steps_and_in_order() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let url = format!("{}?batch=1", redis.url());
    let failing = Router::new().event("order.placed", async || Err::<(), _>("not yet"));
    let app = service("shop", &url).backoff(Duration::from_secs(3600)).attempts(3);
    let app = app.routes(failing).start().await.unwrap();
    let client = app.client();
    let keyed = (0..3000).map(|number| client.emit("order.placed", &number).key("k"));
    let unkeyed = (3000..6000).map(|number| client.emit("order.placed", &number));
    client.emit_all(keyed.chain(unkeyed)).await.unwrap();
    eventually("all to be read", || counted(&app, Counter::InHand) == 6000).await;

    let mut monitor = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    app.shutdown().await.unwrap();
    let routes = Router::new().event("order.placed", placed).with_state(handled.clone());
    let _next = service("shop", &url).routes(routes).start().await.unwrap();
    handled.wait_for(0..6000).await;
    handled.assert_keys_in_order();

    redis.cli(["ECHO", "the end"]);
    let (mut claims, mut most) = (0, 0);
    loop {
        let line: String = redis::from_redis_value(monitor.recv_response().unwrap()).unwrap();
        if line.contains("the end") {
            break;
        }
        claims =
            if line.contains(" lua]") { claims + u32::from(line.contains("XCLAIM")) } else { 0 };
        most = most.max(claims);
    }
    assert!((1..=1000).contains(&most), "one script moved {most} entries");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_replica_held_when_it_lost_its_lease_comes_back_as_taken_over() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let routes = Router::new().event("order.placed", std::future::pending::<()>);
    let app = service("shop", &format!("redis://{}", proxy.address()));
    let app = app.lease(Duration::from_secs(2)).handler_timeout(Duration::from_secs(3600));
    let app = app.routes(routes).start().await.unwrap();
    let direct = sender(&redis.url()).start().await.unwrap();
    direct.client().emit("order.placed", &0).await.unwrap();
    direct.client().emit("order.placed", &1).key("k").await.unwrap();
    eventually("both to be read", || counted(&app, Counter::InHand) == 2).await;

    proxy.silence();
    eventually("both to be given up", || counted(&app, Counter::InHand) == 0).await;
    proxy.heal();
    eventually("both to be taken over", || counted(&app, Counter::Takeovers) >= 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_among_many_replicas_leaves_the_other_shards_where_they_are() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let start = async || {
        let routes = Router::new().event("order.placed", placed).with_state(handled.clone());
        // With such a lease no shard can be left to the next renewal.
        let app = service("shop", &redis.url()).lease(Duration::from_secs(3600));
        app.routes(routes).start().await.unwrap()
    };
    let mut replicas = VecDeque::from(join_all((0..24).map(|_| start())).await);
    let app = sender(&redis.url()).start().await.unwrap();
    let mut emitted = 0;
    // Gives each shard's owner, once each has a different one and has delivered an event.
    let mut settled_owners = async || {
        // That nothing more moves shows only with time. Replicas hear of a change within 200 ms.
        tokio::time::sleep(Duration::from_millis(600)).await;
        let owners = || redis.cli(["HVALS", "postroad:events:{order}:owners:shop"]);
        let events =
            (emitted..emitted + 64).map(|n| app.client().emit("order.placed", &n).key(n % 64));
        app.client().emit_all(events).await.unwrap();
        emitted += 64;
        handled.wait_for(0..emitted).await;
        let mut distinct = BTreeSet::new();
        eventually("sixteen owners", || {
            distinct = owners().lines().map(String::from).collect();
            distinct.len() == 16
        })
        .await;
        distinct
    };
    let (mut owners, mut moves) = (settled_owners().await, 0);
    for change in 0..8 {
        if change < 4 {
            replicas.push_back(start().await);
        } else {
            replicas.pop_front().unwrap().shutdown().await.unwrap();
        }
        let next = settled_owners().await;
        moves += next.difference(&owners).count();
        owners = next;
    }
    assert!(moves <= 8, "8 replicas came or went, and {moves} shards moved");
    handled.assert_keys_in_order();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_odd_shard_is_taken_if_the_replica_that_should_have_it_does_not() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let url = format!("{}?shards=1", redis.url());
    // These are alive, but count the shares in another way, as release 0.1.0 does.
    for other in 0..50 {
        let replica = format!("{other:016x}");
        redis.cli(["HSET", "postroad:events:{order}:replicas:shop", &replica, "9000000000000"]);
    }
    let routes = Router::new().event("order.placed", placed).with_state(handled.clone());
    let app = service("shop", &url).routes(routes).start().await.unwrap();
    app.client().emit("order.placed", &0).key("k").await.unwrap();
    handled.wait_for(0..1).await;
}
