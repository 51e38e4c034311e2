//! The successor of a BunSane app keeps the order in which that app handled its events.

use std::time::Duration;

use postroad::{App, AppBuilder, Context, Counter, ErrorKind, Handler, HandlerError, Json, Router};
use postroad_redis::RedisTransport;
use postroad_testbed::{Proxy, eventually};
use serde_json::{Value, json};
use tokio::sync::Barrier;

use super::{Fleet, Seen, in_a_minute};
use crate::shop::counted;

const INBOX: &str = "remote:shop";

fn add_events(fleet: &Fleet, numbers: impl Iterator<Item = u32>) {
    let mut pipeline = redis::pipe();
    for number in numbers {
        let event = format!(r#"{{"kind":"event","event":"cart.closed","data":{number}}}"#);
        pipeline.cmd("XADD").arg((INBOX, "*", "data", event));
    }
    pipeline.exec(&mut fleet.connection()).unwrap();
}

fn add_calls(fleet: &Fleet, subject: &str, count: u32) {
    let mut pipeline = redis::pipe();
    for number in 0..count {
        let call = json!({"kind": "rpc_request", "event": subject, "data": number,
            "correlationId": format!("call-{number}"), "replyTo": "rpc:responses:web",
            "deadline": in_a_minute()});
        pipeline.cmd("XADD").arg((INBOX, "*", "data", call.to_string()));
    }
    pipeline.exec(&mut fleet.connection()).unwrap();
}

fn numbers(seen: &[(Context, String)]) -> Vec<u32> {
    seen.iter().map(|(_, number)| number.parse().unwrap()).collect()
}

#[tokio::test]
async fn an_event_starts_only_once_the_one_before_has_finished() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let finishing_after = |millis| {
        let seen = seen.clone();
        async move |context: Context| {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            seen.add(context, "");
        }
    };
    let routes = Router::new()
        .event("order.created", finishing_after(100))
        .event("order.paid", finishing_after(0))
        .event("mail.send", finishing_after(0));
    let app = fleet.app("shop").routes(routes).start().await.unwrap();
    let client = app.client().to("shop");
    let subjects = ["order.created", "order.paid", "mail.send"].repeat(4);
    client.emit_all(subjects.iter().map(|&subject| client.emit(subject, &0))).await.unwrap();
    let finished = seen.at_least(subjects.len()).await;
    assert_eq!(Vec::from_iter(finished.iter().map(|(run, _)| run.subject().to_string())), subjects);
}

#[tokio::test]
async fn a_handler_that_fails_does_not_end_the_turn_of_the_others() {
    for failure in [|| HandlerError::from("not yet"), || HandlerError::from("no").permanent()] {
        let (fleet, seen) = (Fleet::bunsane(), Seen::default());
        add_events(&fleet, 0..2);
        let runs = seen.clone();
        let slow = async move |context: Context, Json(number): Json<u32>| {
            runs.add(context.clone(), number);
            tokio::time::sleep(Duration::from_millis(100)).await;
            runs.add(context, number);
        };
        let flaky = async move |context: Context| match context.attempt() {
            1 => Err(failure()),
            _ => Ok(()),
        };
        let routes = Router::new().event("cart.closed", slow).event("cart.closed", flaky);
        let app = fleet.app("shop").backoff(Duration::from_millis(1));
        let _app = app.routes(routes).start().await.unwrap();
        assert_eq!(numbers(&seen.at_least(4).await), [0, 0, 1, 1]);
    }
}

#[tokio::test]
async fn a_backlog_is_handled_in_order_across_retries() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..3000);
    let runs = seen.clone();
    let handler = async move |context: Context, Json(number): Json<u32>| {
        for _ in 0..number % 3 {
            tokio::task::yield_now().await;
        }
        if number % 500 == 0 && context.attempt() == 1 {
            return Err("not yet");
        }
        runs.add(context, number);
        Ok(())
    };
    // With renewals this rare, the reader must be woken by the events that finish.
    let app = fleet.app("shop").lease(Duration::from_secs(60)).backoff(Duration::from_millis(20));
    let _app = app.routes(Router::new().event("cart.closed", handler)).start().await.unwrap();
    assert_eq!(numbers(&seen.at_least(3000).await), Vec::from_iter(0..3000));
}

/// Answers `cart.count`, and never finishes an event.
async fn stuck(app: AppBuilder) -> App {
    let routes = Router::new()
        .event("cart.closed", std::future::pending::<()>)
        .request("cart.count", async || Json(7));
    let app = app.drain(Duration::from_millis(10)).routes(routes).start().await.unwrap();
    eventually("an event to start", || counted(&app, Counter::InHand) > 0).await;
    app
}

async fn recording(app: AppBuilder, seen: &Seen) -> App {
    let runs = seen.clone();
    let record = async move |context: Context, Json(number): Json<u32>| runs.add(context, number);
    let routes = Router::new().event("cart.closed", record).request("cart.count", async || Json(7));
    app.routes(routes).start().await.unwrap()
}

async fn count(app: &App) -> u8 {
    let call = app.client().to("shop").send("cart.count", ());
    call.timeout(Duration::from_secs(5)).await.unwrap()
}

fn through(proxy: &Proxy, fleet: &Fleet) -> AppBuilder {
    let transport = RedisTransport::new(&format!("redis://{}", proxy.address())).unwrap();
    App::builder("shop").transport(transport.dialect(fleet.dialect.clone()))
}

#[tokio::test]
async fn a_restart_keeps_the_order_past_a_call_and_an_event_that_was_cut_off() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..100);
    let app = stuck(fleet.app("shop")).await;
    assert_eq!(count(&app).await, 7);
    add_events(&fleet, 100..600);
    app.shutdown().await.unwrap();
    assert_eq!(fleet.pending(INBOX, "shop"), []);

    let _app = recording(fleet.app("shop"), &seen).await;
    let runs = seen.at_least(600).await;
    assert_eq!(numbers(&runs), Vec::from_iter(0..600));
    assert!(runs[0].0.is_redelivery() && !runs[1].0.is_redelivery());
    eventually("all to be settled", || fleet.pending(INBOX, "shop").is_empty()).await;
}

#[tokio::test]
async fn bunsane_gets_what_a_stop_gave_back_in_order_and_no_record_of_it_stays() {
    let fleet = Fleet::bunsane();
    add_events(&fleet, 0..10);
    let app = stuck(fleet.app("shop")).await;
    assert_eq!(count(&app).await, 7);
    app.shutdown().await.unwrap();
    let read = ["XREADGROUP", "GROUP", "shop", "typescript", "NOACK", "STREAMS", INBOX, ">"];
    let read = fleet.redis.cli(read);
    let entries = read.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    assert_eq!(Vec::from_iter(entries.map(|it| it["data"].clone())), Vec::from_iter(0..10));

    let _app = recording(fleet.app("shop"), &Seen::default()).await;
    assert_eq!(fleet.pending(INBOX, "shop"), []);
    assert_eq!(fleet.redis.cli(["KEYS", "*:progress:*"]), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_successor_of_a_replica_that_died_begins_with_its_events() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..600);
    let proxy = Proxy::start(fleet.redis.port());
    let _dead = stuck(through(&proxy, &fleet).lease(Duration::from_secs(3))).await;
    proxy.silence();
    let app = recording(fleet.app("shop"), &seen).await;
    assert_eq!(count(&app).await, 7);
    assert_eq!(numbers(&seen.at_least(600).await), Vec::from_iter(0..600));
}

#[tokio::test]
async fn what_several_dead_replicas_held_is_handled_in_order() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    fleet.create_group(INBOX, "shop");
    add_events(&fleet, 0..10);
    for dead in ["pr-b-0", "pr-a-0"].repeat(2) {
        fleet.run::<()>("XREADGROUP", ("GROUP", "shop", dead, "COUNT", 2, "STREAMS", INBOX, ">"));
    }
    let _app = recording(fleet.app("shop"), &seen).await;
    assert_eq!(numbers(&seen.at_least(10).await), Vec::from_iter(0..10));
}

#[tokio::test]
async fn a_new_replica_does_not_wait_for_one_that_lives() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..600);
    let app = || fleet.app("shop").lease(Duration::from_secs(3600));
    let _first = stuck(app()).await;
    let _second = recording(app(), &seen).await;
    eventually("the last event", || numbers(&seen.now()).contains(&599)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_lost_its_lease_begins_with_the_events_that_it_had() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..600);
    let (proxy, runs) = (Proxy::start(fleet.redis.port()), seen.clone());
    let handler = async move |context: Context, Json(number): Json<u32>| {
        if number == 0 && !context.is_redelivery() {
            std::future::pending::<()>().await;
        }
        runs.add(context, number);
    };
    let app = through(&proxy, &fleet).lease(Duration::from_secs(2));
    let app = app.routes(Router::new().event("cart.closed", handler)).start().await.unwrap();
    eventually("an event to start", || counted(&app, Counter::InHand) > 0).await;
    proxy.silence();
    eventually("it to be given up", || counted(&app, Counter::InHand) == 0).await;
    proxy.heal();
    assert_eq!(numbers(&seen.at_least(600).await), Vec::from_iter(0..600));
}

#[tokio::test]
async fn a_call_passes_any_backlog_and_runs_once() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..6000);
    let app = stuck(fleet.app("shop")).await;
    assert_eq!(count(&app).await, 7);
    let unknown = app.client().to("shop").send::<u8>("cart.unknown", ()).await;
    assert_eq!(unknown.unwrap_err().kind(), ErrorKind::NotFound);
    app.shutdown().await.unwrap();
    assert_eq!(fleet.stored(INBOX).len(), 6000, "a call is left to run again");

    let _app = recording(fleet.app("shop"), &seen).await;
    assert_eq!(numbers(&seen.at_least(6000).await), Vec::from_iter(0..6000));
}

#[tokio::test]
async fn a_call_passes_the_queue_of_a_full_route() {
    let fleet = Fleet::bunsane();
    add_calls(&fleet, "cart.total", 3000);
    let routes = Router::new()
        .request("cart.total", std::future::pending::<()>.concurrency(1))
        .request("cart.count", async || Json(7));
    let app = fleet.app("shop").routes(routes).start().await.unwrap();
    assert_eq!(count(&app).await, 7);
}

#[tokio::test]
async fn calls_that_passed_a_backlog_and_never_started_go_back_to_bunsane() {
    let fleet = Fleet::bunsane();
    add_events(&fleet, 0..600);
    add_calls(&fleet, "cart.count", 20);
    let (seen, never) = (Seen::default(), std::future::pending::<()>);
    let runs = seen.clone();
    let slow = async move |context: Context| {
        runs.add(context, "");
        never().await;
    };
    let routes =
        Router::new().event("cart.closed", never).request("cart.count", slow.concurrency(1));
    let app = fleet.app("shop").drain(Duration::from_millis(10));
    let app = app.routes(routes).start().await.unwrap();
    seen.at_least(1).await;
    app.shutdown().await.unwrap();
    let read = ["XREADGROUP", "GROUP", "shop", "typescript", "STREAMS", INBOX, ">"];
    assert_eq!(fleet.redis.cli(read).matches("rpc_request").count(), 19);
}

#[tokio::test]
async fn the_order_can_be_lifted() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..8);
    let (runs, all_eight) = (seen.clone(), std::sync::Arc::new(Barrier::new(8)));
    let handler = async move |context: Context| {
        all_eight.wait().await;
        runs.add(context, "");
    };
    let url = format!("{}?dialect=bunsane&in_order=false", fleet.redis.url());
    let app = App::builder("shop").transport(postroad::transport(&url).unwrap());
    let _app = app.routes(Router::new().event("cart.closed", handler)).start().await.unwrap();
    assert_eq!(seen.at_least(8).await.len(), 8);
}
