//! The successor of a BunSane app keeps the order in which that app handled its events.

use std::time::Duration;

use postroad::{App, Context, Json, Router};
use postroad_testbed::eventually;
use tokio::sync::{Barrier, watch};

use super::{Fleet, Seen};

const INBOX: &str = "remote:shop";

fn add_events(fleet: &Fleet, numbers: impl Iterator<Item = u32>) {
    let mut pipeline = redis::pipe();
    for number in numbers {
        let event = format!(r#"{{"kind":"event","event":"cart.closed","data":{number}}}"#);
        pipeline.cmd("XADD").arg((INBOX, "*", "data", event));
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
async fn a_backlog_is_handled_in_order_and_failed_events_are_passed() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..3000);
    let runs = seen.clone();
    let handler = async move |context: Context, Json(number): Json<u32>| {
        for _ in 0..number % 3 {
            tokio::task::yield_now().await;
        }
        runs.add(context, number);
        if number % 500 == 0 { Err("not yet") } else { Ok(()) }
    };
    // With renewals this rare, the reader must be woken by the events that finish.
    let app = fleet.app("shop").lease(Duration::from_secs(60)).backoff(Duration::from_secs(3600));
    let _app = app.routes(Router::new().event("cart.closed", handler)).start().await.unwrap();
    assert_eq!(numbers(&seen.at_least(3000).await), Vec::from_iter(0..3000));
}

#[tokio::test]
async fn calls_pass_the_events_that_wait_and_a_stop_gives_those_back_in_order() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    add_events(&fleet, 0..600);
    let (gate, is_open) = watch::channel(false);
    let start = async || {
        let (runs, is_open) = (seen.clone(), is_open.clone());
        let handler = async move |context: Context, Json(number): Json<u32>| {
            is_open.clone().wait_for(|&is_open| is_open).await.unwrap();
            runs.add(context, number);
        };
        let routes =
            Router::new().event("cart.closed", handler).request("cart.count", async || Json(7));
        fleet.app("shop").drain(Duration::from_millis(10)).routes(routes).start().await.unwrap()
    };
    let app = start().await;
    assert_eq!(app.client().to("shop").send::<u8>("cart.count", ()).await.unwrap(), 7);
    app.shutdown().await.unwrap();

    gate.send_replace(true);
    let _app = start().await;
    // The event that the stop cut off has a record, so it was handed back as a copy at the end.
    let mut finished = numbers(&seen.at_least(600).await);
    finished.retain(|&number| number != 0);
    assert_eq!(finished, Vec::from_iter(1..600));
    eventually("all to be settled", || fleet.pending(INBOX, "shop").is_empty()).await;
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
