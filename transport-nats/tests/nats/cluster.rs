//! Three servers, of which one fails or gives up its lead.

use std::cell::Cell;

use postroad::{Admin, App};
use postroad_testbed::{LIMIT, Nats, eventually, eventually_async};
use serde_json::{Value, json};

use crate::support::{EVENTS_STREAM, Seen, app, jetstream};

/// Starts a cluster, and a service on its first node.
async fn start(seen: &Seen) -> ([Nats; 3], App) {
    let nodes = Nats::cluster();
    let url = nodes[0].url();
    eventually_async("the cluster has its streams", async || {
        app("probe", &url).start().await.is_ok()
    })
    .await;
    (nodes, app("worker", &url).routes(seen.routes()).start().await.unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_key_keeps_its_order_while_the_leader_changes() {
    const BATCH: u32 = 500;
    let seen = Seen::default();
    let (nodes, _worker) = start(&seen).await;
    // One election after another can take longer than an emit waits by default.
    let sender = app("sender", &nodes[0].url()).publish_timeout(LIMIT).start().await.unwrap();
    let (client, jetstream) = (sender.client(), jetstream(&nodes[0]).await);
    let (step_down, nothing) = (format!("STREAM.LEADER.STEPDOWN.{EVENTS_STREAM}"), json!({}));
    let leader = async || {
        let stream = jetstream.get_stream(EVENTS_STREAM).await.ok()?;
        stream.cached_info().cluster.clone()?.leader
    };
    let (batches, is_over, mut sent) = (Cell::new(0), Cell::new(false), 0);
    let change_leaders = async {
        for _ in 0..3 {
            let asks = async || {
                let answer = jetstream.request::<_, _, Value>(step_down.clone(), &nothing).await;
                answer.is_ok_and(|answer| answer["success"] == true)
            };
            eventually_async("the leader steps down", asks).await;
            let before = batches.get();
            eventually("emits go on", || batches.get() > before + 2).await;
            eventually_async("there is a leader", async || leader().await.is_some()).await;
        }
        is_over.set(true);
    };
    let emit = async {
        while !is_over.get() {
            let emits = (sent..sent + BATCH).map(|n| client.emit("job.added", &n).key("one"));
            client.emit_all(emits).await.unwrap();
            sent += BATCH;
            batches.set(batches.get() + 1);
        }
    };
    tokio::join!(change_leaders, emit);

    eventually("all are handled", || seen.numbers().len() as u32 == sent).await;
    assert!(seen.numbers().is_sorted(), "{:?}", seen.numbers());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn new_callers_and_the_status_work_while_a_node_is_down() {
    let (nodes, worker) = start(&Seen::default()).await;
    nodes[2].kill();
    let (client, url) = (worker.client(), nodes[0].url());
    let admin = Admin::new(&client);
    eventually_async("the others have taken over", async || {
        let works = client.emit("job.added", &0).await.is_ok()
            && client.send::<()>("job.ask", ()).await.is_ok();
        works && admin.service("worker").await.is_ok()
    })
    .await;

    for _ in 0..6 {
        let caller = app("caller", &url).start().await.unwrap();
        caller.client().send::<()>("job.ask", ()).await.unwrap();
        admin.service("worker").await.unwrap();
    }
}
