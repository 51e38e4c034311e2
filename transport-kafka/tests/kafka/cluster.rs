//! Three nodes on Kafka's default settings.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use postroad::{App, AppBuilder, Bytes, Counter, Envelope, ErrorKind, HandlerError, Router};
use postroad_core::Outlet;
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, KafkaCluster, KafkaNode, LIMIT, eventually, eventually_async};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use crate::support::{Raw, Seen, app, count, fresh_name, logged, stop};

static CLUSTER: LazyLock<KafkaCluster> = LazyLock::new(KafkaCluster::start);
/// A test that harms a node, or needs the machine to itself, writes. The others read, and each of
/// them has its own routes.
static TURN: RwLock<()> = RwLock::const_new(());

fn at(url: &str, partitions: u16) -> KafkaTransport {
    KafkaTransport::new(url).unwrap().partitions(partitions).request_partitions(partitions)
}

fn direct() -> Kafka {
    Kafka::at(&CLUSTER.addresses())
}

/// An app with the default publish timeout.
fn plain_app(service: &str, namespace: &str, transport: KafkaTransport) -> AppBuilder {
    App::builder(service).namespace(namespace).transport(transport)
}

/// Counts the runs of a handler that never ends by itself.
#[derive(Clone, Default)]
struct Runs {
    started: Arc<AtomicUsize>,
    running: Arc<AtomicUsize>,
    overlaps: Arc<AtomicUsize>,
    /// Ends the runs for the payload `brief`, which are not counted.
    end_brief: CancellationToken,
    end_all: CancellationToken,
}

struct Run(Runs);

impl Drop for Run {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Runs {
    async fn run(self, body: Bytes) -> Result<(), HandlerError> {
        if body == "brief" {
            self.end_brief.cancelled().await;
            return Ok(());
        }
        self.overlaps.fetch_add(self.running.fetch_add(1, SeqCst), SeqCst);
        self.started.fetch_add(1, SeqCst);
        let run = Run(self);
        run.0.end_all.cancelled().await;
        Ok(())
    }

    fn worker(&self, namespace: &str, url: &str) -> AppBuilder {
        let runs = self.clone();
        let handler = move |body: Bytes| runs.clone().run(body);
        let routes = Router::new().event("job.added", handler.clone()).request("job.ask", handler);
        app("worker", namespace, at(url, 1)).routes(routes).handler_timeout(10 * LIMIT)
    }

    async fn until_started(&self, runs: usize) {
        eventually("the handler starts", || self.started.load(SeqCst) >= runs).await;
    }
}

/// Cuts a busy replica off from the coordinator of its group of this `kind`, and from no other node.
async fn lose_coordinator(kind: &str, route: usize) {
    let (namespace, runs) = (fresh_name(), Runs::default());
    let sender = app("worker", &namespace, at(&CLUSTER.url(), 1)).start().await.unwrap();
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
    let cut_off = runs.worker(&namespace, &CLUSTER.proxied_url(route)).start().await.unwrap();
    if kind == "calls" {
        for body in bodies {
            tokio::spawn(
                client.send_as::<Bytes>("job.ask", body).timeout(10 * LIMIT).into_future(),
            );
        }
    }
    runs.until_started(1).await;

    let group = format!("{namespace}.{kind}.worker");
    let coordinator = tokio::task::spawn_blocking(move || CLUSTER.coordinator_of(&group));
    let link = CLUSTER.nodes()[coordinator.await.unwrap()].proxy(route);
    link.silence();
    // The replica now has something to commit, and its commit hangs.
    runs.end_brief.cancel();
    let sibling = runs.worker(&namespace, &CLUSTER.url()).drain(Duration::from_secs(1));
    let sibling = sibling.start().await.unwrap();
    runs.until_started(2).await;
    let was_ready = cut_off.health().is_ready();
    link.heal();
    assert_eq!(runs.overlaps.load(SeqCst), 0, "the {kind} group ran it in two replicas");
    assert!(!was_ready, "the replica was ready without its {kind} group");
    assert!(count(&sibling, Counter::Takeovers) > 0);
    stop([cut_off, sibling, sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_that_loses_its_coordinator_stops_before_its_sibling_starts() {
    let _turn = TURN.read().await;
    let kinds = ["service", "handover", "calls"].into_iter().enumerate();
    join_all(kinds.map(|(route, kind)| lose_coordinator(kind, route))).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rebalance_that_outlasts_the_lease_cancels_nothing() {
    const ROUTE: usize = 3;
    let _turn = TURN.read().await;
    let (namespace, runs) = (fresh_name(), Runs::default());
    let start = |url: String, lease| {
        runs.worker(&namespace, &url).lease(Duration::from_secs(lease)).start()
    };
    let busy = start(CLUSTER.url(), 6).await.unwrap();
    busy.client().emit("job.added", ()).await.unwrap();
    runs.until_started(1).await;
    let silent = start(CLUSTER.proxied_url(ROUTE), 10).await.unwrap();
    CLUSTER.nodes().iter().for_each(|node| node.proxy(ROUTE).silence());
    // This join waits for the silent member to time out, and the busy one's commits wait with it.
    let joining = start(CLUSTER.url(), 10).await.unwrap();
    CLUSTER.nodes().iter().for_each(|node| node.proxy(ROUTE).heal());
    assert_eq!((runs.started.load(SeqCst), runs.running.load(SeqCst)), (1, 1));
    stop([busy, silent, joining]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_that_cannot_reach_a_partitions_leader_says_so() {
    let _turn = TURN.write().await;
    let (namespace, seen) = (fresh_name(), Seen::default());
    let worker = app("worker", &namespace, at(&CLUSTER.proxied_url(0), 3));
    let worker = worker.routes(seen.events("job.added")).start().await.unwrap();
    // Each node leads one of the three partitions. Without its coordinator it would give them up.
    let coordinator = CLUSTER.coordinator_of(&format!("{namespace}.service.worker"));
    let link = CLUSTER.nodes()[(coordinator + 1) % 3].proxy(0);
    link.silence();
    let is_reported = || logged(&["reading for", &namespace, "reach the leader"]) > 0;
    eventually("the reader reports it", is_reported).await;
    assert!(!worker.health().is_ready());
    link.heal();
    eventually("the app is ready", || worker.health().is_ready()).await;
    stop([worker]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_takes_over_from_one_that_went_down_with_their_coordinator() {
    let _turn = TURN.write().await;
    let (namespace, runs) = (fresh_name(), Runs::default());
    let doomed = runs.worker(&namespace, &CLUSTER.proxied_url(0)).start().await.unwrap();
    doomed.client().emit("job.added", ()).await.unwrap();
    runs.until_started(1).await;
    let node = &CLUSTER.nodes()[CLUSTER.coordinator_of(&format!("{namespace}.service.worker"))];
    let survivor = runs.worker(&namespace, &CLUSTER.url()).start().await.unwrap();

    CLUSTER.nodes().iter().for_each(|node| node.proxy(0).silence());
    node.freeze();
    let has_taken_over = tokio::spawn({
        let runs = runs.clone();
        async move { runs.until_started(2).await }
    });
    let has_taken_over = has_taken_over.await.is_ok();
    node.thaw();
    CLUSTER.nodes().iter().for_each(|node| node.proxy(0).heal());
    assert!(has_taken_over);
    assert_eq!(runs.overlaps.load(SeqCst), 0);
    runs.end_all.cancel();
    let is_whole = || Raw(&direct()).copies(&format!("{namespace}.event.job")) == 3;
    eventually("the node has caught up", is_whole).await;
    stop([doomed, survivor]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_forgets_a_leader_that_has_frozen() {
    let _turn = TURN.write().await;
    let (namespace, seen) = (fresh_name(), Seen::default());
    let worker = app("worker", &namespace, at(&CLUSTER.url(), 1));
    let worker = worker.routes(seen.events("job.added")).start().await.unwrap();
    let routes = format!("{namespace}.routes.worker");
    let node = &CLUSTER.nodes()[Raw(&direct()).leader(&routes)];

    node.freeze();
    // Left to itself, a client keeps a leader for 90 s.
    let recovered = tokio::time::timeout(Duration::from_secs(75), async {
        let transport = Outlet::of(&worker.client()).unwrap().transport().clone();
        while transport.sibling_patterns().await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    let recovered = recovered.await;
    node.thaw();

    eventually("the node has caught up", || Raw(&direct()).copies(&routes) == 3).await;
    assert!(recovered.is_ok(), "the replica went on asking the frozen node");
    stop([worker]).await;
}

#[tokio::test]
async fn new_topics_get_three_copies_unless_replication_is_set() {
    let _turn = TURN.read().await;
    let kafka = direct();
    for (transport, copies) in [(at(&kafka.url(), 1), 3), (at(&kafka.url(), 1).replication(2), 2)] {
        let namespace = fresh_name();
        let worker = app("worker", &namespace, transport).routes(Seen::default().worker());
        stop([worker.start().await.unwrap()]).await;
        let topics = Raw(&kafka).topics(&namespace);
        assert!(topics.contains(&format!("{namespace}.dead.worker")));
        for topic in topics {
            assert_eq!(Raw(&kafka).copies(&topic), copies, "{topic}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_that_start_together_on_a_new_cluster_report_nothing_false() {
    let _turn = TURN.write().await;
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

#[tokio::test]
async fn a_forbidden_topic_fails_alone() {
    let _turn = TURN.read().await;
    let namespace = fresh_name();
    CLUSTER.allow(&format!("{namespace}."));
    CLUSTER.deny("All", &format!("{namespace}.event.hidden"));
    CLUSTER.deny("Write", &format!("{namespace}.event.sealed"));
    let sender = app("sender", &namespace, at(&CLUSTER.restricted_url(), 1)).start().await.unwrap();
    let client = sender.client();
    for forbidden in ["hidden", "sealed"] {
        for _ in 0..16 {
            let refusal = client.emit(format!("{forbidden}.x"), ()).await.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::PublishFailed, "{refusal}");
            assert!(refusal.message().contains(forbidden), "{refusal}");
            assert!(std::error::Error::source(&refusal).is_some(), "{refusal}");
        }
        client.emit("open.x", ()).await.unwrap();
    }
    stop([sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_topic_that_may_no_longer_be_read_is_named_and_holds_up_no_other() {
    let _turn = TURN.read().await;
    let (namespace, seen) = (fresh_name(), Seen::default());
    let topic = format!("{namespace}.event.mail");
    CLUSTER.allow(&format!("{namespace}."));
    let worker = app("worker", &namespace, at(&CLUSTER.restricted_url(), 1));
    let routes = seen.events("job.added").merge(seen.events("mail.sent"));
    let worker = worker.routes(routes).start().await.unwrap();
    CLUSTER.deny("Read", &topic);
    let is_named = || {
        let problem = worker.health().transports["default"].problem.clone();
        problem.is_some_and(|problem| problem.contains(&topic))
    };
    eventually("health names the topic", is_named).await;
    for subject in ["mail.sent", "job.added"] {
        worker.client().emit(subject, Bytes::from(subject)).await.unwrap();
    }
    seen.until(1).await;
    CLUSTER.lift_denial("Read", &topic);
    seen.until(2).await;
    assert_eq!(seen.bodies(), ["job.added", "mail.sent"]);
    assert_eq!(count(&worker, Counter::DataLosses), 0);
    stop([worker]).await;
}

/// Emits through the failover of a partition's leader, on the default publish timeout.
async fn ride_out(harm: fn(&KafkaNode), mend: fn(&KafkaNode)) {
    let _turn = TURN.write().await;
    let (namespace, kafka) = (fresh_name(), direct());
    let sender = plain_app("sender", &namespace, at(&kafka.url(), 3).replication(3));
    let sender = sender.start().await.unwrap();
    let client = sender.client();
    let emits = || join_all((0..30).map(|n| client.emit("job.added", &n).key(n).into_future()));
    eventually_async("the topic takes writes", async || emits().await.iter().all(Result::is_ok))
        .await;
    // The failover is slowest when the node is the active controller too.
    let node = &CLUSTER.nodes()[CLUSTER.active_controller()];
    harm(node);
    let failures: Vec<_> = emits().await.into_iter().filter_map(Result::err).collect();
    mend(node);
    let is_whole = || Raw(&kafka).copies(&format!("{namespace}.event.job")) == 3;
    eventually("the node has caught up", is_whole).await;
    assert!(failures.is_empty(), "{} failed: {}", failures.len(), failures[0]);
    stop([sender]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn emits_ride_out_a_killed_node() {
    ride_out(KafkaNode::kill, KafkaNode::restart).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn emits_ride_out_a_frozen_node() {
    ride_out(KafkaNode::freeze, KafkaNode::thaw).await;
}
