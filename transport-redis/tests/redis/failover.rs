//! Sentinel, Cluster, replicas and silent connections.

use std::time::Duration;

use postroad::{Admin, Counter, ErrorKind};
use postroad_core::Outlet;
use postroad_testbed::{Proxy, Redis, RedisCluster, RedisSentinel, eventually, eventually_async};

use crate::shop::{Handled, place, sender, shop, use_everything};

/// Long enough for any failover on a loaded machine.
const PATIENT: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_failover_loses_nothing_that_a_replica_confirmed() {
    let set = RedisSentinel::start();
    let url = format!("redis+sentinel://{}/{}", set.addresses(), RedisSentinel::NAME);
    let handled = Handled::default();
    let app = shop(&url, &handled).await;
    let careful = sender(&format!("{url}?replicas=1")).start().await.unwrap();
    let patient = sender(&url).publish_timeout(PATIENT).start().await.unwrap();
    use_everything(&app, &handled, 0..100).await;

    place(&careful.client(), "order.placed", 100..3000).await;
    set.primary().kill();
    place(&patient.client(), "order.placed", 3000..4000).await;
    handled.wait_for(0..4000).await;
    eventually("the app to be ready", || app.health().is_ready()).await;
    use_everything(&app, &handled, 4000..4100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_planned_failover_is_followed() {
    let set = RedisSentinel::start();
    let url = format!("redis+sentinel://{}/{}", set.addresses(), RedisSentinel::NAME);
    let handled = Handled::default();
    let app = shop(&url, &handled).await;
    use_everything(&app, &handled, 0..100).await;
    let (old, new) = (set.primary(), set.replica());
    // A new replica can lag by a second. Promoted empty, it would have no shards to read.
    old.cli(["SET", "marker", "1"]);
    eventually("the replica to catch up", || new.cli(["GET", "marker"]) == "1").await;
    let ask = || set.sentinels()[0].cli(["SENTINEL", "FAILOVER", RedisSentinel::NAME]) == "OK";
    eventually("Sentinel to begin", ask).await;
    let reads = |node: &Redis| node.cli(["CLIENT", "LIST"]).matches("cmd=xreadgroup").count();
    eventually("the readers to move", || reads(old) == 0 && reads(new) == 3).await;
    eventually("the app to be ready", || app.health().is_ready()).await;
    use_everything(&app, &handled, 100..200).await;
}

#[tokio::test]
async fn an_emit_fails_if_too_few_replicas_have_it() {
    let redis = Redis::start();
    let app =
        sender(&format!("{}?replicas=1", redis.url())).publish_timeout(Duration::from_secs(4));
    let error = app.start().await.unwrap().client().emit("order.placed", &1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PublishFailed);
    assert!(error.message().contains("0 of 1"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_spreads_first_segments_and_survives_slot_moves() {
    let cluster = RedisCluster::start();
    let url = format!("redis+cluster://{}", cluster.nodes()[0].address());
    let handled = Handled::default();
    let (app, _sibling) = (shop(&url, &handled).await, shop(&url, &handled).await);
    let patient = sender(&url).publish_timeout(PATIENT).start().await.unwrap();
    let client = patient.client();
    for segment in 0..12 {
        place(&client, &format!("s{segment}.placed"), segment * 10..segment * 10 + 10).await;
    }
    use_everything(&app, &handled, 120..200).await;
    handled.wait_for(0..200).await;
    for node in cluster.nodes() {
        assert!(node.cli(["KEYS", "postroad:events:{s*}"]).contains("postroad"), "a node has none");
    }

    for (round, tag) in (1..).zip(["order", "shop", "postroad"]) {
        let (slot, first) = (cluster.slot_of(tag), round * 1000);
        place(&client, "order.placed", first..first + 500).await;
        let moving = cluster.begin_move(slot, (cluster.owner_of(slot) + 1) % 3);
        moving.move_keys(3);
        let meanwhile = client.clone();
        let meanwhile = tokio::spawn(async move {
            place(&meanwhile, "order.placed", first + 500..first + 900).await
        });
        moving.finish();
        meanwhile.await.unwrap();
        handled.wait_for(first..first + 900).await;
        use_everything(&app, &handled, first + 900..first + 1000).await;
    }
    eventually("the app to be ready", || app.health().is_ready()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn operations_follow_a_slot_that_has_moved() {
    let cluster = RedisCluster::start();
    let url = format!("redis+cluster://{}", cluster.nodes()[0].address());
    let handled = Handled::default();
    let app = shop(&url, &handled).await;
    use_everything(&app, &handled, 0..10).await;
    app.shutdown().await.unwrap();

    // It reads no stream of these slots, so only the operation itself can learn of the move.
    let operator = sender(&url).start().await.unwrap();
    let admin = Admin::new(&operator.client());
    for tag in ["shop", "order", "postroad"] {
        let slot = cluster.slot_of(tag);
        cluster.begin_move(slot, (cluster.owner_of(slot) + 1) % 3).finish();
        assert_eq!(admin.service("shop").await.unwrap().dead_letters, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_that_a_silenced_reader_took_are_handled_in_order() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let handled = Handled::default();
    let app = shop(&format!("redis://{}", proxy.address()), &handled).await;
    let direct = sender(&redis.url()).start().await.unwrap();
    use_everything(&app, &handled, 0..100).await;
    assert_eq!(proxy.silence_matching("XREADGROUP"), 3);
    for first in (100..400).step_by(10) {
        place(&direct.client(), "order.placed", first..first + 10).await;
    }
    handled.wait_for(0..400).await;
    proxy.heal();
    use_everything(&app, &handled, 400..500).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reply_that_a_silenced_reader_missed_still_arrives() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let _app = shop(&redis.url(), &Handled::default()).await;
    let caller = sender(&format!("redis://{}", proxy.address())).start().await.unwrap();
    let client = caller.client();
    assert_eq!(client.send::<u32>("order.double", &1).await.unwrap(), 2);
    assert_eq!(proxy.silence_matching("\r\nXREAD\r\n"), 1);
    assert_eq!(client.send::<u32>("order.double", &2).timeout(PATIENT).await.unwrap(), 4);
    eventually("the caller to be ready", || caller.health().is_ready()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_app_is_not_ready_for_as_long_as_its_replies_are_refused() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let caller = sender(&format!("redis://{}", proxy.address())).start().await.unwrap();
    // So that each new connection is open for a while before its first read fails.
    proxy.delay(Duration::from_millis(25));
    assert_eq!(redis.cli(["ACL", "SETUSER", "default", "-xread"]), "OK");
    let refusals = || redis.cli(["ACL", "LOG"]).lines().nth(1).map(|n| n.parse::<u32>().unwrap());
    eventually("the reader to have seen a refusal", || refusals() >= Some(2)).await;
    eventually("the reader to try several times", || {
        assert!(!caller.health().is_ready());
        refusals() >= Some(6)
    })
    .await;
    redis.cli(["ACL", "SETUSER", "default", "+xread"]);
    eventually("the app to be ready", || caller.health().is_ready()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_groups_are_made_again_and_counted() {
    let redis = Redis::start();
    let handled = Handled::default();
    let app = shop(&redis.url(), &handled).await;
    use_everything(&app, &handled, 0..100).await;
    assert_eq!(redis.cli(["XGROUP", "DESTROY", "postroad:events:{order}", "shop"]), "1");
    for shard in 0..8 {
        redis.cli(["DEL", &format!("postroad:events:{{order}}:{shard}of16")]);
    }
    use_everything(&app, &handled, 100..200).await;
    assert!(Outlet::of(&app.client()).unwrap().identity().counters.get(Counter::DataLosses) > 0);

    redis.kill();
    redis.restart();
    let answers = async || app.client().send::<u32>("order.double", &1).await.is_ok();
    eventually_async("calls to work after an empty restart", answers).await;
    use_everything(&app, &handled, 200..300).await;
}
