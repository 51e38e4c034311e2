//! What batch handlers guarantee on every broker.

use std::{future::pending, time::Duration};

use postroad::{
    App, Backoff, Bytes, Context, Handler, HandlerError, Json, Router, State, batch, transport,
};
use postroad_testbed::{Proxy, Redis};

use crate::broker::{Broker, Log, dead_letters, emit_rows, sorted};

/// With this wait, only a full batch runs.
const UNTIL_FULL: Duration = Duration::from_secs(3600);
const SOON: Duration = Duration::from_millis(5);

on_memory_and_redis!(
    a_full_batch_runs_at_once,
    each_event_has_its_own_result,
    bad_events_cost_their_batch_nothing,
    keys_keep_their_order_through_failures,
    a_stop_writes_the_batch_that_is_gathering,
);

async fn write(State(batches): State<Log<Vec<u32>>>, rows: Vec<Json<u32>>) {
    batches.add([rows.into_iter().map(|Json(row)| row).collect()]);
}

async fn a_full_batch_runs_at_once(broker: Broker) {
    let batches = Log::new();
    let routes = Router::new().event("row", batch(write, 300, UNTIL_FULL));
    let app = broker.app("sink").routes(routes.with_state(batches.clone())).start().await.unwrap();
    emit_rows(&app, 0..3000).await;
    let batches = batches.wait_for(10).await;
    assert_eq!(batches.iter().map(Vec::len).collect::<Vec<_>>(), [300; 10]);
    assert_eq!(sorted(batches.concat()), Vec::from_iter(0..3000));
    app.shutdown().await.unwrap();
}

async fn each_event_has_its_own_result(broker: Broker) {
    async fn judge(
        State(runs): State<Log<u32>>,
        rows: Vec<(Context, Json<u32>)>,
    ) -> Vec<Result<(), HandlerError>> {
        runs.add(rows.iter().map(|(_, row)| row.0));
        let judge = |(context, Json(row)): (Context, Json<u32>)| match (row, context.attempt()) {
            (1, 1) | (2, _) => Err("busy".into()),
            (3, _) => Err(HandlerError::from("refused").permanent()),
            _ => Ok(()),
        };
        rows.into_iter().map(judge).collect()
    }
    let runs = Log::new();
    let judge = batch(judge, 10, SOON).attempts(3).backoff(Backoff::fixed(SOON));
    let routes = Router::new().event("row", judge).with_state(runs.clone());
    let app = broker.app("sink").routes(routes).start().await.unwrap();
    let client = app.client();
    let rows = ["0", "no JSON", "1", "2", "3", "4"].map(|row| client.emit("row", Bytes::from(row)));
    client.emit_all(rows).await.unwrap();

    assert_eq!(sorted(runs.wait_for(8).await), [0, 1, 1, 2, 2, 2, 3, 4]);
    let letters = dead_letters(&app, 3).await;
    let letters = letters.iter().map(|letter| (&letter.envelope.body()[..], letter.attempts));
    assert_eq!(sorted(letters.collect()), [(&b"2"[..], 3), (b"3", 1), (b"no JSON", 1)]);
    app.shutdown().await.unwrap();
}

async fn bad_events_cost_their_batch_nothing(broker: Broker) {
    async fn fussy(
        State(written): State<Log<u32>>,
        rows: Vec<Json<u32>>,
    ) -> Result<Vec<Result<(), HandlerError>>, HandlerError> {
        assert!(!rows.contains(&Json(3)), "three");
        if rows.contains(&Json(11)) {
            return Err(HandlerError::from("eleven").permanent());
        }
        if rows.contains(&Json(17)) {
            return Ok(Vec::new());
        }
        written.add(rows.iter().map(|row| row.0));
        Ok(rows.iter().map(|_| Ok(())).collect())
    }
    let written = Log::new();
    let routes = Router::new().event("row", batch(fussy, 21, UNTIL_FULL).attempts(1));
    let app = broker.app("sink").routes(routes.with_state(written.clone())).start().await.unwrap();
    emit_rows(&app, 0..21).await;

    let good: Vec<_> = (0..21).filter(|row| ![3, 11, 17].contains(row)).collect();
    assert_eq!(sorted(written.wait_for(18).await), good);
    let letters = dead_letters(&app, 3).await.into_iter();
    let letters = letters.map(|letter| format!("{:?} {}", letter.envelope.body(), letter.error));
    let expected = [
        r#"b"11" eleven"#,
        r#"b"17" the handler gave 0 results for 1 events"#,
        r#"b"3" the handler panicked: three"#,
    ];
    assert_eq!(sorted(letters.collect()), expected);
    app.shutdown().await.unwrap();
}

async fn keys_keep_their_order_through_failures(broker: Broker) {
    const KEYS: u32 = 20;
    const ROWS: u32 = 600;

    async fn flaky(
        State(written): State<Log<u32>>,
        rows: Vec<(Context, Json<u32>)>,
    ) -> Result<Vec<Result<(), &'static str>>, &'static str> {
        let fails = |(context, row): &(Context, Json<u32>), every: u32| {
            context.attempt() == 1 && row.is_multiple_of(every)
        };
        tokio::task::yield_now().await;
        if rows.iter().any(|row| fails(row, 37)) {
            return Err("all");
        }
        written.add(rows.iter().filter(|row| !fails(row, 7)).map(|(_, row)| row.0));
        Ok(rows.iter().map(|row| if fails(row, 7) { Err("one") } else { Ok(()) }).collect())
    }
    let written = Log::new();
    let flaky = batch(flaky, 8, SOON).attempts(2).backoff(Backoff::fixed(SOON));
    let routes = Router::new().event("row", flaky).with_state(written.clone());
    let app = broker.app("sink").routes(routes).start().await.unwrap();
    let client = app.client();
    client.emit_all((0..ROWS).map(|row| client.emit("row", &row).key(row % KEYS))).await.unwrap();

    let written = written.wait_for(ROWS as usize).await;
    for key in 0..KEYS {
        let of_key: Vec<_> = written.iter().copied().filter(|row| row % KEYS == key).collect();
        assert_eq!(of_key, Vec::from_iter((key..ROWS).step_by(KEYS as usize)));
    }
    app.shutdown().await.unwrap();
}

async fn a_stop_writes_the_batch_that_is_gathering(broker: Broker) {
    let (batches, arrived) = (Log::new(), Log::new());
    let start = |size| {
        let arrived = arrived.clone();
        let note_arrival =
            postroad::from_fn(move |message, next: postroad::Next<postroad::Inbound>| {
                arrived.add([()]);
                next.run(message)
            });
        let routes = Router::new().event("row", batch(write, size, UNTIL_FULL).layer(note_arrival));
        broker.app("sink").drain(UNTIL_FULL).routes(routes.with_state(batches.clone())).start()
    };
    let app = start(100).await.unwrap();
    emit_rows(&app, 0..3).await;
    arrived.wait_for(3).await;
    app.shutdown().await.unwrap();
    assert_eq!(sorted(batches.now().concat()), [0, 1, 2]);

    let app = start(1).await.unwrap();
    emit_rows(&app, [3]).await;
    postroad_testbed::eventually("the next row", || batches.now().concat().contains(&3)).await;
    app.shutdown().await.unwrap();
    assert_eq!(sorted(batches.now().concat()), [0, 1, 2, 3], "nothing is repeated");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lost_lease_cancels_the_batch() {
    struct Cancelled(Log<&'static str>);

    impl Drop for Cancelled {
        fn drop(&mut self) {
            self.0.add(["cancelled"]);
        }
    }

    async fn stuck_at_first(State(log): State<Log<&'static str>>, _: Vec<Bytes>) {
        if log.now().is_empty() {
            let _cancelled = Cancelled(log.clone());
            log.add(["started"]);
            pending::<()>().await;
        }
        log.add(["written"]);
    }
    let (redis, log) = (Redis::start(), Log::new());
    let proxy = Proxy::start(redis.port());
    let handler = batch(stuck_at_first, 2, UNTIL_FULL).timeout(UNTIL_FULL);
    let app = App::builder("sink")
        .transport(transport(&format!("redis://{}", proxy.address())).unwrap())
        .lease(Duration::from_secs(2))
        .routes(Router::new().event("row", handler).with_state(log.clone()));
    let app = app.start().await.unwrap();
    emit_rows(&app, 0..2).await;
    log.wait_for(1).await;
    proxy.refuse();
    proxy.cut();
    log.wait_for(2).await;
    proxy.heal();
    assert_eq!(log.wait_for(3).await[..3], ["started", "cancelled", "written"]);
}
