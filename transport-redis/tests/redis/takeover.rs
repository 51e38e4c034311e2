//! Moving unsettled entries from one holder to the next.

use std::time::Duration;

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
