//! A node fails, or the whole cluster is new.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures::future::{join_all, try_join_all};
use postroad::{App, AppBuilder, Counter};
use postroad_core::Outlet;
use postroad_kafka::KafkaTransport;
use postroad_testbed::{KafkaCluster, LIMIT, Proxy, eventually, eventually_async};

use super::{
    at,
    runs::Runs,
    turn::{Route, SoleTurn, leaders_of},
};
use crate::support::{OnDrop, Seen, app, count, fresh_name, stop};

/// An app with the default publish timeout.
fn plain_app(service: &str, namespace: &str, transport: KafkaTransport) -> AppBuilder {
    App::builder(service).namespace(namespace).transport(transport)
}

/// Beside its connection to the coordinator, a group's member has one to a node of its own choice,
/// which it asks who the coordinator is. This makes it choose `node`.
async fn steer_member_to(node: usize, route: &Route) {
    const MEMBER: &str = "postroad-member";
    eventually("the member has both connections to one node", || {
        let elsewhere: usize = route.links_except(node).map(|link| link.cut_matching(MEMBER)).sum();
        elsewhere == 0 && route.link_to(node).connections_matching(MEMBER) >= 2
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_takes_over_from_one_that_went_down_with_their_coordinator() {
    let mut cluster = SoleTurn::take().await;
    let (doomed_route, survivor_route) = (Route::take().await, Route::take().await);
    let (namespace, runs) = (fresh_name(), Runs::default());
    let doomed = runs.worker(&namespace, &doomed_route.url()).start().await.unwrap();
    doomed.client().emit("job.added", ()).await.unwrap();
    runs.until_started(1).await;
    // The survivor was told of no other node, and its drain is longer than this test waits.
    let coordinator = cluster.coordinator_of(&format!("{namespace}.service.worker"));
    let survivor = runs.worker(&namespace, &survivor_route.url_of(coordinator)).drain(2 * LIMIT);
    let survivor = survivor.start().await.unwrap();
    steer_member_to(coordinator, &survivor_route).await;
    assert_eq!(runs.started.load(SeqCst), 1);

    doomed_route.links().for_each(Proxy::silence);
    let frozen = cluster.freeze(coordinator);
    runs.until_started(2).await;
    assert_eq!(runs.overlaps.load(SeqCst), 0);
    drop((frozen, doomed_route));
    runs.end_all.cancel();
    stop([doomed, survivor]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_forgets_a_leader_that_has_frozen_though_its_url_names_no_other() {
    let mut cluster = SoleTurn::take().await;
    let namespace = fresh_name();
    let start = |url: String| {
        app("worker", &namespace, at(&url, 1)).routes(Seen::default().events("job.added")).start()
    };
    // The first replica creates the topic, so that its leader is known.
    let first = start(cluster.url()).await.unwrap();
    let leader = leaders_of(&format!("{namespace}.routes.worker"))[0];
    let worker = start(format!("kafka://{}", cluster.nodes()[leader].address())).await.unwrap();
    stop([first]).await;

    let frozen = cluster.freeze(leader);
    let transport = Outlet::of(&worker.client()).unwrap().transport().clone();
    let reads_routes = async || transport.sibling_patterns().await.is_ok();
    // Left to itself, a client keeps a leader for 90 s.
    let recovery = eventually_async("the replica reads its routes", reads_routes);
    let recovered = tokio::time::timeout(Duration::from_secs(75), recovery).await;
    assert!(recovered.is_ok(), "the replica went on asking the frozen node");
    drop(frozen);
    stop([worker]).await;
}

/// Emits through the failover of a partition's leader, on the default publish timeout.
async fn ride_out(harm: fn(&mut SoleTurn, usize) -> OnDrop<'_>) {
    let (mut cluster, namespace) = (SoleTurn::take().await, fresh_name());
    let sender = plain_app("sender", &namespace, at(&cluster.url(), 3).replication(3));
    let sender = sender.start().await.unwrap();
    let client = sender.client();
    let emits = || join_all((0..30).map(|n| client.emit("job.added", &n).key(n).into_future()));
    eventually_async("the topic takes writes", async || emits().await.iter().all(Result::is_ok))
        .await;
    // The failover is slowest when the node is the active controller too.
    let node = cluster.active_controller();
    let leaders = leaders_of(&format!("{namespace}.event.job"));
    assert!(leaders.contains(&node), "node {node} is not among the leaders {leaders:?}");

    let _harmed = harm(&mut cluster, node);
    let failures: Vec<_> = emits().await.into_iter().filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{} failed: {}", failures.len(), failures[0]);
    stop([sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn emits_ride_out_a_killed_node() {
    ride_out(SoleTurn::kill).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn emits_ride_out_a_frozen_node() {
    ride_out(SoleTurn::freeze).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_that_start_together_on_a_new_cluster_report_nothing_false() {
    // Two busy clusters would be too much for a small machine.
    let _turn = SoleTurn::take().await;
    let (cluster, namespace, seen) = (KafkaCluster::start(), fresh_name(), Seen::default());
    let start = |_| {
        let kafka = KafkaTransport::new(&cluster.url()).unwrap();
        plain_app("worker", &namespace, kafka).routes(seen.worker()).start()
    };
    let replicas = try_join_all((0..6).map(start)).await.unwrap();
    join_all(replicas.iter().map(|replica| seen.assert_working(replica, "ready"))).await;
    let losses: Vec<_> = replicas.iter().map(|app| count(app, Counter::DataLosses)).collect();
    assert_eq!(losses, [0; 6]);
    stop(replicas).await;
}
