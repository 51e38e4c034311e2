//! A replica loses its links to some nodes, while the cluster itself is well.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures::future::join_all;
use postroad::{Bytes, Counter, Envelope};
use postroad_core::Outlet;
use postroad_testbed::{KafkaCluster, LIMIT, Proxy, eventually, eventually_async};

use super::{
    at,
    runs::Runs,
    turn::{Route, SharedTurn, leaders_of},
};
use crate::support::{Seen, app, count, fresh_name, logged, stop};

/// Cuts a busy replica off from the coordinator of its group of this `kind`, and from no other node.
async fn lose_coordinator(cluster: &KafkaCluster, kind: &str) {
    let route = Route::take().await;
    let (namespace, runs) = (fresh_name(), Runs::default());
    let sender = app("worker", &namespace, at(&cluster.url(), 1)).start().await.unwrap();
    let client = sender.client();
    let bodies = ["brief", "endless"].map(Bytes::from);
    for body in bodies.clone() {
        if kind == "service" {
            client.emit("job.added", body).await.unwrap();
        } else if kind == "handover" {
            let subject = "job.added".parse().unwrap();
            let event = Envelope::received(
                fresh_name().as_str().into(),
                subject,
                "shop".into(),
                0,
                Some(body),
            );
            let transport = Outlet::of(&client).unwrap().transport();
            transport.hand_over(&"job.added".parse().unwrap(), event).await.unwrap();
        }
    }
    let cut_off = runs.responder(&namespace, &route.url()).start().await.unwrap();
    if kind == "requests" {
        for body in bodies {
            tokio::spawn(
                client.send_as::<Bytes>("job.ask", body).timeout(10 * LIMIT).into_future(),
            );
        }
    }
    runs.until_started(1).await;

    let group = format!("{namespace}.{kind}.worker");
    let coordinator = cluster.coordinator_of(&group);
    route.link_to(coordinator).silence();
    // The replica now has something to commit, and its commit hangs.
    runs.end_brief.cancel();
    let sibling = runs.responder(&namespace, &cluster.url()).drain(Duration::from_secs(1));
    let sibling = sibling.start().await.unwrap();
    runs.until_started(2).await;
    let was_ready = cut_off.health().is_ready();
    route.heal();
    assert_eq!(cluster.coordinator_of(&group), coordinator, "Kafka has moved the {kind} group");
    assert_eq!(runs.overlaps.load(SeqCst), 0, "the {kind} group ran it in two replicas");
    assert!(!was_ready, "the replica was ready without its {kind} group");
    assert!(count(&sibling, Counter::Takeovers) > 0);
    runs.end_all.cancel();
    stop([cut_off, sibling, sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_that_loses_its_coordinator_stops_before_its_sibling_starts() {
    let cluster = SharedTurn::take().await;
    join_all(["service", "handover", "requests"].map(|kind| lose_coordinator(&cluster, kind)))
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rebalance_that_outlasts_the_lease_cancels_nothing() {
    let (cluster, route) = (SharedTurn::take().await, Route::take().await);
    let (namespace, runs) = (fresh_name(), Runs::default());
    let start = |url: String, lease| {
        runs.worker(&namespace, &url).lease(Duration::from_secs(lease)).drain(LIMIT).start()
    };
    let busy = start(cluster.url(), 6).await.unwrap();
    busy.client().emit("job.added", ()).await.unwrap();
    runs.until_started(1).await;
    let silent = start(route.url(), 20).await.unwrap();
    route.links().for_each(Proxy::silence);
    // This join waits for the silent member to time out. The busy member's commit waits with it, for
    // so long that the commit times out and takes its connection with it.
    let joining = start(cluster.url(), 10).await.unwrap();
    route.heal();
    assert_eq!((runs.started.load(SeqCst), runs.running.load(SeqCst)), (1, 1));
    runs.end_all.cancel();
    stop([busy, silent, joining]).await;
}

/// Does `harm` to a replica's link to a node that leads one of its partitions.
async fn lose_leader(harm: fn(&Proxy)) {
    let (cluster, route) = (SharedTurn::take().await, Route::take().await);
    let (namespace, seen) = (fresh_name(), Seen::default());
    let worker = app("worker", &namespace, at(&route.url(), 3));
    let worker = worker.routes(seen.events("job.added")).start().await.unwrap();
    // These take the partitions in turn. Once they have come, the replica fetches from every leader.
    for _ in 0..3 {
        worker.client().emit("job.added", ()).await.unwrap();
    }
    seen.until(3).await;
    // The replica must keep its coordinator, or it would give its partitions up.
    let coordinator = cluster.coordinator_of(&format!("{namespace}.service.worker"));
    let leaders = leaders_of(&format!("{namespace}.event.job"));
    let leader = leaders.into_iter().find(|&leader| leader != coordinator);
    harm(route.link_to(leader.expect("the coordinator leads every partition")));

    let is_reported = || logged(&["reading for", &namespace, "reach the leader"]) > 0;
    eventually("the reader reports it", is_reported).await;
    assert!(!worker.health().is_ready());
    route.heal();
    eventually("the app is ready", || worker.health().is_ready()).await;
    stop([worker]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_that_cannot_reach_a_partitions_leader_says_so() {
    lose_leader(Proxy::silence).await;
}

/// No fetch times out here, because none is ever sent.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_that_cannot_connect_to_a_partitions_leader_says_so() {
    lose_leader(|link| {
        link.silence();
        link.cut();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_app_comes_back_from_an_outage_without_the_node_in_its_url() {
    const NAMED: usize = 0;
    let (_cluster, route) = (SharedTurn::take().await, Route::take().await);
    let sender = app("sender", &fresh_name(), at(&route.url_of(NAMED), 1)).start().await.unwrap();
    route.links().for_each(Proxy::refuse);
    route.links().for_each(Proxy::cut);
    eventually("the app is not ready", || !sender.health().is_ready()).await;

    route.links_except(NAMED).for_each(Proxy::heal);
    eventually("the app is ready", || sender.health().is_ready()).await;
    let transport = Outlet::of(&sender.client()).unwrap().transport().clone();
    eventually_async("the producer reaches Kafka", async || transport.probe().await.is_ok()).await;
    stop([sender]).await;
}
