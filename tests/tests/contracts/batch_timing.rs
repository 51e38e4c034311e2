//! Batches under a paused clock: waits, timeouts and cancellation.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use postroad::{
    App, Backoff, Endpoint, ErrorKind, Handler, HandlerError, Inbound, Json, Next, Router, State,
    batch, from_fn, memory::MemoryBroker,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::broker::{Broker, Log, dead_letters, emit_rows, sorted};

const SECOND: Duration = Duration::from_secs(1);

/// The rows of each batch that was written, and when.
type Writes = Log<(Vec<u32>, Instant)>;

async fn write(State(writes): State<Writes>, rows: Vec<Json<u32>>) {
    writes.add([(sorted(rows.into_iter().map(|Json(row)| row).collect()), Instant::now())]);
}

async fn sink<G>(handler: Endpoint<Writes, G>) -> (App, Writes) {
    let writes = Writes::new();
    let routes = Router::new().event("row", handler).with_state(writes.clone());
    (Broker::memory().app("sink").routes(routes).start().await.unwrap(), writes)
}

/// The first `count` batches, each with its whole seconds from now.
async fn timeline(writes: &Writes, count: usize) -> Vec<(Vec<u32>, u64)> {
    let start = Instant::now();
    let writes = writes.wait_for(count).await.into_iter();
    writes.map(|(rows, at)| (rows, (at - start + SECOND / 2).as_secs())).collect()
}

#[tokio::test(start_paused = true)]
async fn the_wait_runs_from_the_first_event_and_is_no_part_of_the_timeout() {
    let (app, writes) = sink(batch(write, 10, 60 * SECOND).timeout(SECOND).attempts(1)).await;
    emit_rows(&app, [0]).await;
    sleep(40 * SECOND).await;
    emit_rows(&app, [1]).await;
    assert_eq!(timeline(&writes, 1).await, [(vec![0, 1], 20)]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_pays_the_wait_once() {
    let (app, writes) = sink(batch(write, 10, 5 * SECOND)).await;
    let client = app.client();
    client.emit_all((0..6).map(|row| client.emit("row", &row).key(row % 2))).await.unwrap();
    assert_eq!(timeline(&writes, 3).await, [(vec![0, 1], 5), (vec![2, 3], 5), (vec![4, 5], 5)]);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_key_waits_for_others() {
    let (app, writes) = sink(batch(write, 10, 5 * SECOND)).await;
    app.client().emit("row", &0).key("same").await.unwrap();
    sleep(6 * SECOND).await;
    app.client().emit("row", &1).key("same").await.unwrap();
    sleep(SECOND).await;
    emit_rows(&app, [2]).await;
    assert_eq!(writes.wait_for(2).await[1].0, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_full_when_it_has_every_slot() {
    let (app, writes) = sink(batch(write, 10, 5 * SECOND).concurrency(2)).await;
    emit_rows(&app, 0..4).await;
    assert_eq!(timeline(&writes, 2).await, [(vec![0, 1], 0), (vec![2, 3], 0)]);
}

#[tokio::test(start_paused = true)]
async fn an_event_that_hangs_its_batch_times_out_alone() {
    async fn hangs(writes: State<Writes>, rows: Vec<Json<u32>>) {
        if rows.contains(&Json(0)) {
            pending::<()>().await;
        }
        write(writes, rows).await;
    }
    let (app, writes) = sink(batch(hangs, 8, SECOND).timeout(2 * SECOND).attempts(1)).await;
    emit_rows(&app, 0..8).await;
    assert_eq!(timeline(&writes, 3).await, [(vec![4, 5, 6, 7], 2), (vec![2, 3], 4), (vec![1], 6)]);
    let letters = dead_letters(&app, 1).await;
    assert_eq!((letters.len(), &*letters[0].error), (1, "the handler timed out after 2s"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_stays_out_of_fresh_batches() {
    async fn refuses_zero(writes: State<Writes>, rows: Vec<Json<u32>>) -> Result<(), &'static str> {
        let has_zero = rows.contains(&Json(0));
        write(writes, rows).await;
        if has_zero { Err("zero") } else { Ok(()) }
    }
    let handler = batch(refuses_zero, 10, 4 * SECOND).attempts(2).backoff(Backoff::fixed(SECOND));
    let (app, writes) = sink(handler).await;
    emit_rows(&app, [0]).await;
    sleep(6 * SECOND).await;
    emit_rows(&app, [1, 2]).await;
    let batches: Vec<_> = writes.wait_for(3).await.into_iter().map(|(rows, _)| rows).collect();
    assert_eq!(batches, [vec![0], vec![0], vec![1, 2]]);
}

/// Row 0 is cancelled after two seconds. Row 1 has its key, and row 2 shares its batch.
async fn cancel_the_first_row(wait: Duration) -> Vec<u32> {
    async fn slow(writes: State<Writes>, rows: Vec<Json<u32>>) {
        sleep(5 * SECOND).await;
        write(writes, rows).await;
    }
    let impatient = from_fn(|message: Inbound, next: Next<Inbound>| async move {
        let limit = if message.envelope().body() == "0" { 2 * SECOND } else { 60 * SECOND };
        timeout(limit, next.run(message)).await.map_err(HandlerError::from)?
    });
    let (app, writes) = sink(batch(slow, 10, wait).attempts(1).layer(impatient)).await;
    let client = app.client();
    client.emit_all((0..3).map(|row| client.emit("row", &row).key(row / 2))).await.unwrap();
    sleep(120 * SECOND).await;
    assert_eq!(dead_letters(&app, 1).await.len(), 1);
    sorted(writes.now().into_iter().flat_map(|(rows, _)| rows).collect())
}

#[tokio::test(start_paused = true)]
async fn an_event_cancelled_while_it_waits_is_never_written() {
    assert_eq!(cancel_the_first_row(3 * SECOND).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_event_cancelled_while_its_batch_runs_is_never_written() {
    assert_eq!(cancel_the_first_row(SECOND).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_a_drain_cuts_off_goes_to_the_next_replica() {
    async fn slow(writes: State<Writes>, rows: Vec<Json<u32>>) {
        sleep(20 * SECOND).await;
        write(writes, rows).await;
    }
    let (broker, writes) = (Broker::memory(), Writes::new());
    let routes = Router::new().event("row", batch(slow, 2, SECOND).attempts(1));
    let routes: Router = routes.with_state(writes.clone());
    let first = broker.app("sink").routes(routes.clone()).start().await.unwrap();
    let sender = broker.app("sender").start().await.unwrap();
    emit_rows(&sender, 0..2).await;
    sleep(SECOND).await;
    first.shutdown().await.unwrap();
    sleep(60 * SECOND).await;
    assert_eq!(writes.now(), []);

    let _second = broker.app("sink").routes(routes).start().await.unwrap();
    assert_eq!(timeline(&writes, 1).await, [(vec![0, 1], 20)]);
}

#[tokio::test(start_paused = true)]
async fn an_event_that_kills_its_process_is_found_alone_and_with_no_wait() {
    const WAIT: Duration = Duration::from_secs(3600);
    let (broker, writes) = (MemoryBroker::new(), Writes::new());
    let sender = App::builder("sender").transport(broker.transport()).start().await.unwrap();
    let start = Instant::now();
    let mut replicas = Vec::new();
    while broker.dead_letters("sink").is_empty() {
        assert!(replicas.len() < 10, "the killer was not found");
        let transport = broker.transport();
        let process = transport.clone();
        let deadly = move |writes: State<Writes>, rows: Vec<Json<u32>>| async move {
            if rows.contains(&Json(1)) {
                process.crash();
                pending::<()>().await;
            }
            write(writes, rows).await;
        };
        let routes = Router::new().event("row", batch(deadly, 3, WAIT)).with_state(writes.clone());
        let replica = App::builder("sink").transport(transport).routes(routes);
        replicas.push(replica.start().await.unwrap());
        if replicas.len() == 1 {
            emit_rows(&sender, 0..3).await;
        }
        sleep(SECOND).await;
    }
    let written = writes.wait_for(2).await.into_iter().map(|(rows, _)| rows);
    assert_eq!(sorted(written.collect()), [[0], [2]]);
    let letters = broker.dead_letters("sink");
    assert_eq!((letters.len(), &letters[0].envelope.body()[..]), (1, &b"1"[..]));
    assert!(start.elapsed() < WAIT);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_cannot_work_fails_the_start() {
    for (routes, fault) in [
        (Router::new().event("row", batch(write, 0, SECOND)), "size must be 1 to 100,000"),
        (Router::new().event("row", batch(write, usize::MAX, SECOND)), "size must be 1 to"),
        (Router::new().request("row", batch(write, 2, SECOND)), "a batch handler takes events"),
    ] {
        let app = Broker::memory().app("sink").routes(routes.with_state(Writes::new()));
        let error = app.start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.message().contains(fault), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_batch_that_blocks_its_thread_blocks_no_other_and_keeps_its_events() {
    const ROWS: u32 = 8;
    let (calls, give_up) = (Arc::new(AtomicUsize::new(0)), watch::Sender::new(false));
    let (unblock, blocked) = std::sync::mpsc::channel::<()>();
    let (counted, blocked) = (Arc::clone(&calls), Arc::new(Mutex::new(blocked)));
    let blocking = move |_: Vec<Json<u32>>| async move {
        counted.fetch_add(1, SeqCst);
        let _ = blocked.lock().recv_timeout(postroad_testbed::LIMIT);
    };
    let (given_up, orders) = (Log::<u32>::new(), give_up.clone());
    let noted = given_up.clone();
    let impatient = from_fn(move |message: Inbound, next: Next<Inbound>| {
        let (mut order, noted, is_first) =
            (orders.subscribe(), noted.clone(), message.attempt() == 1);
        async move {
            tokio::select! {
                reply = next.run(message) => return reply,
                _ = order.wait_for(|&give_up| give_up), if is_first => {}
            }
            noted.add([0]);
            Err("it takes too long".into())
        }
    });
    let handler = batch(blocking, ROWS as usize, 60 * SECOND).backoff(Duration::ZERO);
    let routes = Router::new().event("row", handler.layer(impatient)).request("ask", async || {});
    let app = Broker::memory().app("sink").routes(routes).start().await.unwrap();
    emit_rows(&app, 0..ROWS).await;
    postroad_testbed::eventually("the batch blocks", || calls.load(SeqCst) == 1).await;

    give_up.send_replace(true);
    given_up.wait_for(ROWS as usize).await;
    app.client().send::<()>("ask", ()).await.unwrap();
    assert_eq!((calls.load(SeqCst), app.metrics().events.retried), (1, 0));

    drop(unblock);
    postroad_testbed::eventually("all are handled", || app.metrics().events.handled == 8).await;
}
