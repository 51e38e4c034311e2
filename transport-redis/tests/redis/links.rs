//! Slow links, and a Cluster node that does not answer.

use std::time::Duration;

use postroad::{Bytes, ErrorKind, Router};
use postroad_testbed::{Proxy, Redis, RedisCluster, eventually};

use crate::shop::{
    Handled, dead_letters, entries, padded, place, sender, service, shop, use_everything,
};

/// A message of this size takes five seconds, which is longer than Redis may be silent.
const LARGE: usize = 990_000;
const BYTES_PER_SECOND: u32 = 200_000;

fn slow_link(redis: &Redis) -> (Proxy, String) {
    let proxy = Proxy::start(redis.port());
    proxy.throttle(BYTES_PER_SECOND);
    let url = format!("redis://{}", proxy.address());
    (proxy, url)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_event_crosses_a_slow_link_once_in_each_direction() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let (_link, url) = slow_link(&redis);
    let app = shop(&url, &handled).await;
    app.client().emit("order.placed", padded(0, LARGE)).key("k").await.unwrap();
    handled.wait_for(0..1).await;
    assert_eq!((entries(&redis, "postroad:events:*"), handled.all().len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_call_and_its_reply_cross_a_slow_link() {
    let redis = Redis::start();
    let (_link, url) = slow_link(&redis);
    let routes = Router::new().request("order.echo", async |payload: Bytes| payload);
    let _responder = service("shop", &redis.url()).routes(routes).start().await.unwrap();
    let caller = sender(&url).start().await.unwrap();
    let reply = caller.client().send::<u32>("order.echo", padded(7, LARGE)).await;
    assert_eq!(reply.unwrap(), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_dead_letter_crosses_a_slow_link_once() {
    let redis = Redis::start();
    let (_link, url) = slow_link(&redis);
    let _app = shop(&url, &Handled::default()).await;
    let direct = sender(&redis.url()).start().await.unwrap();
    direct.client().emit("order.refused", padded(0, LARGE)).await.unwrap();
    let pending = || redis.cli(["XPENDING", "postroad:events:{order}", "shop"]);
    dead_letters(&direct, 1).await;
    eventually("the event to be settled", || pending().starts_with('0')).await;
    assert_eq!(entries(&redis, "postroad:dead:*"), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_primary_does_not_hold_up_emits_to_the_others() {
    // With Redis's 15 s, a slow machine would see the whole cluster go down meanwhile.
    let cluster = RedisCluster::with_replicas(&["--cluster-node-timeout", "120000"]);
    let url = format!("redis+cluster://{}", cluster.addresses());
    let subject_on = |node| {
        let is_there = |segment: &String| cluster.owner_of(cluster.slot_of(segment)) == node;
        (0..).map(|n| format!("s{n}")).find(is_there).unwrap() + ".placed"
    };
    let subjects = [0, 1, 2].map(subject_on);
    // One of the two has the registry, and the other is asked first where the slots are.
    for frozen in [0, cluster.owner_of(cluster.slot_of("postroad"))] {
        let app = sender(&url).publish_timeout(Duration::from_secs(2)).start().await.unwrap();
        let client = app.client();
        for subject in &subjects {
            client.emit(subject.as_str(), &0).await.unwrap();
        }
        cluster.nodes()[frozen].freeze();
        let failing = (0..8).map(|n| {
            let emit = client.emit(subjects[frozen].as_str(), &n);
            async move {
                tokio::time::sleep(Duration::from_millis(200) * n).await;
                emit.await.unwrap_err().kind()
            }
        });
        let failing = tokio::spawn(futures::future::join_all(failing.collect::<Vec<_>>()));
        let healthy = subjects[(frozen + 1) % 3].as_str();
        while !failing.is_finished() {
            client.emit(healthy, &0).await.unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        client.emit(healthy, &0).await.unwrap();
        assert_eq!(failing.await.unwrap(), [ErrorKind::PublishFailed; 8]);
        cluster.nodes()[frozen].thaw();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_failover_is_followed_through_a_proxy_for_each_node() {
    let cluster = RedisCluster::with_replicas(&["--cluster-node-timeout", "3000"]);
    let (proxies, handled) = (cluster.proxies(), Handled::default());
    let url = format!("redis+cluster://{}?replicas=1", proxies[0].address());
    let app = shop(&url, &handled).await;
    use_everything(&app, &handled, 0..100).await;
    let primary = cluster.owner_of(cluster.slot_of("order"));
    assert!(proxies[primary].connections() >= 3);

    cluster.nodes()[primary].kill();
    assert_ne!(cluster.owner_of(cluster.slot_of("order")), primary);
    cluster.nodes()[primary].restart();
    cluster.wait_until_whole();
    place(&app.client(), "order.placed", 100..200).await;
    handled.wait_for(0..200).await;
    handled.assert_keys_in_order();
}

#[tokio::test]
async fn an_emit_that_times_out_takes_the_waiting_emits_of_its_key_with_it() {
    let redis = Redis::start();
    let app = sender(&redis.url()).publish_timeout(Duration::from_secs(4)).start().await.unwrap();
    let emit = |key| tokio::spawn(app.client().emit("order.placed", &0).key(key).into_future());
    redis.kill();
    let first = emit("k");
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (second, other_key) = (emit("k"), emit("other"));
    first.await.unwrap().unwrap_err();
    // Were the second stored now, the first would follow it when its sender tries again.
    redis.restart();
    assert_eq!(second.await.unwrap().unwrap_err().kind(), ErrorKind::PublishFailed);
    other_key.await.unwrap().unwrap();
}
