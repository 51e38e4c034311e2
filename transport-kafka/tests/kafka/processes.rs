//! Replicas in processes of their own. Each test starts itself again to play the replica.

use std::{env, process::Command, time::Duration};

use futures::future::try_join_all;
use postroad::{App, AppBuilder, Bytes, Counter, HandlerError, Json, Router};
use postroad_core::Outlet;
use postroad_testbed::{Kafka, LIMIT, Process, eventually};

use crate::support::{Raw, Seen, app, count, fresh_name, transport};

const NAMESPACE_VARIABLE: &str = "POSTROAD_TEST_REPLICA_OF";

fn worker(namespace: &str) -> AppBuilder {
    let kafka = transport(Kafka::shared()).partitions(1);
    app("worker", namespace, kafka).lease(Duration::from_secs(3)).handler_timeout(LIMIT)
}

/// In the replica's process, runs `routes` until it is killed.
async fn play_replica(routes: Router) {
    if let Ok(namespace) = env::var(NAMESPACE_VARIABLE) {
        let _replica = worker(&namespace).routes(routes).start().await.unwrap();
        std::future::pending().await
    }
}

fn start_replica(test: &str, namespace: &str) -> Process {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("processes::{test}"), "--nocapture"]);
    command
        .env(NAMESPACE_VARIABLE, namespace)
        .env(Kafka::SHARED_URL_VARIABLE, Kafka::shared().url());
    Process::spawn(&mut command)
}

#[tokio::test]
async fn a_kill_repeats_the_unfinished_first_record_and_not_the_nine_after_it() {
    play_replica(Router::new().event("job.added", async |Json(n): Json<u32>| {
        if n == 0 {
            std::future::pending::<()>().await;
        }
        Ok::<_, HandlerError>(())
    }))
    .await;
    let (namespace, seen) = (fresh_name(), Seen::default());
    let sender = worker(&namespace).start().await.unwrap();
    let client = sender.client();
    client.emit_all((0..10).map(|n| client.emit("job.added", &n))).await.unwrap();
    let doomed = start_replica(
        "a_kill_repeats_the_unfinished_first_record_and_not_the_nine_after_it",
        &namespace,
    );
    let (group, topic) = (format!("{namespace}.service.worker"), format!("{namespace}.event.job"));
    // One unsettled and nine settled are the bits 1 and 0001001.
    let is_committed = || {
        let (offset, metadata) = Raw(Kafka::shared()).commit_of(&group, &topic, 0);
        offset == Some(0) && metadata.contains(r#""runs":"iQ""#)
    };
    eventually("nine are committed as settled", is_committed).await;
    doomed.kill();

    let survivor = worker(&namespace).routes(seen.events("job.added")).start().await.unwrap();
    seen.until(1).await;
    client.emit("job.added", &10).await.unwrap();
    let all = seen.until(2).await;
    assert_eq!((seen.bodies(), all[0].0.attempt()), (vec!["0".into(), "10".into()], 1));
    assert_eq!(count(&survivor, Counter::Takeovers), 1);
    futures::try_join!(sender.shutdown(), survivor.shutdown()).unwrap();
}

#[tokio::test]
async fn memory_levels_off_before_a_backlog_of_one_hot_key() {
    const BACKLOG_MEGABYTES: usize = 1000;
    const BOUND: u64 = 160 << 20;
    play_replica(Router::new().event("job.added", async |context: postroad::Context| {
        tokio::time::sleep(Duration::from_millis(5)).await;
        println!("handled {}.", context.headers().get("n").unwrap());
        Ok::<_, HandlerError>(())
    }))
    .await;
    let namespace = fresh_name();
    let sender = worker(&namespace).start().await.unwrap();
    let (client, body) = (sender.client(), Bytes::from(vec![b'x'; 50_000]));
    let event =
        |n: usize| client.emit("job.added", body.clone()).key("hot").header("n", n.to_string());
    client.emit_all((0..BACKLOG_MEGABYTES * 20).map(event)).await.unwrap();

    let replica = start_replica("memory_levels_off_before_a_backlog_of_one_hot_key", &namespace);
    // By then the waiting events have filled their allowance, and reading has paused and resumed.
    replica.wait_for_line("handled 1000.");
    let peak = replica.peak_resident_bytes();
    replica.kill();
    Outlet::of(&client)
        .unwrap()
        .transport()
        .operations()
        .unwrap()
        .remove_namespace()
        .await
        .unwrap();
    sender.shutdown().await.unwrap();
    assert!(peak < BOUND, "the replica took {} MB", peak >> 20);
}

#[tokio::test]
async fn a_process_that_exits_while_its_clients_close_does_not_abort() {
    if let Ok(namespace) = env::var(NAMESPACE_VARIABLE) {
        let senders = try_join_all((0..12).map(|_| worker(&namespace).start())).await.unwrap();
        try_join_all(senders.into_iter().map(App::shutdown)).await.unwrap();
        std::process::exit(0);
    }
    for _ in 0..20 {
        let test = "a_process_that_exits_while_its_clients_close_does_not_abort";
        let process = start_replica(test, &fresh_name());
        assert!(process.wait().success(), "{}", process.output());
    }
}
