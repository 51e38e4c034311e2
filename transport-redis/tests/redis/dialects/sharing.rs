//! Sharing streams and groups with TypeScript replicas.

use std::time::Duration;

use postroad::{Admin, App, Client, Context, Counter, Json, Router};
use postroad_redis::{Dialect, History, RedisTransport};
use postroad_testbed::eventually;

use super::{Fleet, Seen};
use crate::shop::counted;

const EVENTS: &str = "asena:ms:evt";

#[tokio::test]
async fn a_typescript_replicas_entry_is_claimed_only_once_it_is_idle_and_its_consumer_stays() {
    let (fleet, seen) = (Fleet::asena(), Seen::default());
    fleet.create_group(EVENTS, "shop");
    let [busy, idle] = ["1", "2"].map(|n| fleet.add(EVENTS, &[("p", "cart.closed"), ("d", n)]));
    fleet.run::<()>("XREADGROUP", ("GROUP", "shop", "typescript", "STREAMS", EVENTS, ">"));
    fleet.run::<()>("XGROUP", ("CREATECONSUMER", EVENTS, "shop", "resting-typescript"));
    fleet.run::<()>("XCLAIM", (EVENTS, "shop", "typescript", 0, &idle, "IDLE", 61_000));
    let app = fleet.service("shop", &seen).await;
    seen.of(&idle).await;
    app.shutdown().await.unwrap();
    let [(id, consumer, ..)] = &fleet.pending(EVENTS, "shop")[..] else { panic!("one is left") };
    assert_eq!((id, &**consumer, seen.now().len()), (&busy, "typescript", 1));
    assert!(fleet.redis.cli(["XINFO", "CONSUMERS", EVENTS, "shop"]).contains("resting-typescript"));
}

#[tokio::test]
async fn what_we_work_on_does_not_look_idle_to_a_typescript_replica() {
    let fleet = Fleet::of(Dialect::asena().claim_idle(Duration::from_millis(400)));
    let routes = Router::new().event("cart.closed", std::future::pending::<()>);
    let _app = fleet.app("shop").routes(routes).start().await.unwrap();
    let id = fleet.add(EVENTS, &[("p", "cart.closed")]);
    eventually("it to be read", || !fleet.pending(EVENTS, "shop").is_empty()).await;
    let consumer = fleet.pending(EVENTS, "shop").remove(0).1;
    fleet.run::<()>("XCLAIM", (EVENTS, "shop", consumer, 0, id, "IDLE", 3_600_000, "JUSTID"));
    eventually("it to be fresh", || fleet.pending(EVENTS, "shop")[0].2 < 3_600_000).await;
    assert_eq!(fleet.pending(EVENTS, "shop")[0].3, 1, "that counted as a delivery");
}

/// Emits a thousand events with a history of ten, and stops, which trims.
async fn overfill(fleet: &Fleet, address: fn(Client) -> Client) {
    let transport = RedisTransport::new(&fleet.redis.url()).unwrap().dialect(fleet.dialect.clone());
    let mut history = History::default();
    history.events = 10;
    let transport = transport.history(history);
    let app = App::builder("web").transport(transport).start().await.unwrap();
    let client = address(app.client());
    client.emit_all((0..1000).map(|n| client.emit("cart.closed", &n))).await.unwrap();
    app.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_an_asena_service_has_yet_to_read_or_finish_is_not_trimmed() {
    let fleet = Fleet::asena();
    fleet.create_group(EVENTS, "mailer");
    overfill(&fleet, |client| client).await;
    fleet.run::<()>("XREADGROUP", ("GROUP", "mailer", "typescript", "STREAMS", EVENTS, ">"));
    let ids = Vec::from_iter(fleet.stored(EVENTS).into_iter().map(|entry| entry.id));
    assert_eq!(ids.len(), 1000);
    fleet.run::<()>("XACK", (EVENTS, "mailer", &ids[..500], &ids[501..]));
    overfill(&fleet, |client| client).await;
    assert_eq!(fleet.stored(EVENTS)[0].id, ids[500]);
}

#[tokio::test]
async fn a_bunsane_apps_inbox_is_never_trimmed() {
    let fleet = Fleet::bunsane();
    overfill(&fleet, |client| client.to("mailer")).await;
    fleet.create_group("remote:mailer", "mailer");
    overfill(&fleet, |client| client.to("mailer")).await;
    assert_eq!(fleet.run::<u32>("XLEN", "remote:mailer"), 2000);
}

#[tokio::test]
async fn one_app_holds_a_dialect_and_the_native_format() {
    let fleet = Fleet::asena();
    let routes = |transport: &'static str| {
        Router::new().request("who.answers", async move || Json(transport)).transport(transport)
    };
    let native = RedisTransport::new(&fleet.redis.url()).unwrap();
    let app = fleet.app("shop").named_transport("native", native);
    let app = app.routes(routes("default")).routes(routes("native")).start().await.unwrap();
    for name in ["default", "native"] {
        let answer = app.client().transport(name).send::<String>("who.answers", ());
        assert_eq!(answer.await.unwrap(), name);
    }
}

const INBOX: &str = "remote:shop";

/// Runs a canary on 20 events. It fails 0, finishes 1 to 4, and is stopped with at most three running.
async fn withdraw_a_canary(fleet: &Fleet) -> Vec<String> {
    fleet.create_group(INBOX, "shop");
    let event =
        |n| format!(r#"{{"kind":"event","sourceApp":"web","event":"cart.closed","data":{n}}}"#);
    let ids = Vec::from_iter((0..20).map(|n| fleet.add(INBOX, &[("data", &event(n))])));
    let handler = async |Json(number): Json<u32>| match number {
        0 => Err("not yet"),
        1..5 => Ok(()),
        _ => std::future::pending().await,
    };
    let at_once = fleet.dialect.clone().in_order(false);
    let app = App::builder("shop")
        .transport(RedisTransport::new(&fleet.redis.url()).unwrap().dialect(at_once))
        .concurrency(3)
        .backoff(Duration::from_secs(3600))
        .drain(Duration::from_millis(10));
    let app = app.routes(Router::new().event("cart.closed", handler)).start().await.unwrap();
    let counts =
        || [Counter::EventFailures, Counter::EventsHandled].map(|what| counted(&app, what));
    eventually("the canary's work", || counts() == [1, 4] && counted(&app, Counter::InHand) > 4)
        .await;
    app.shutdown().await.unwrap();
    ids
}

#[tokio::test]
async fn what_a_withdrawn_canary_released_is_new_to_bunsane() {
    let fleet = Fleet::bunsane();
    withdraw_a_canary(&fleet).await;
    assert_eq!(fleet.pending(INBOX, "shop"), []);
    let read =
        fleet.redis.cli(["XREADGROUP", "GROUP", "shop", "typescript", "STREAMS", INBOX, ">"]);
    let events =
        read.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut numbers = Vec::from_iter(events.filter_map(|event| event["data"].as_u64()));
    // Those that never started keep their places. Only the others are copied.
    assert!(numbers[..12].is_sorted() && fleet.stored(INBOX).len() <= 24, "{numbers:?}");
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter([0].into_iter().chain(5..20)));
}

#[tokio::test]
async fn what_was_handed_back_keeps_its_id_and_attempts_for_the_next_rust_replica() {
    let (fleet, seen) = (Fleet::bunsane(), Seen::default());
    let ids = withdraw_a_canary(&fleet).await;
    let runs = seen.clone();
    let record = async move |context: Context| runs.add(context, "");
    let routes = Router::new().event("cart.closed", record);
    let _app = fleet.app("shop").routes(routes).start().await.unwrap();
    assert_eq!(seen.of(&ids[0]).await.0.attempt(), 2);
    for id in &ids[5..] {
        assert_eq!(seen.of(id).await.0.attempt(), 1);
    }
    assert_eq!(seen.now().len(), 16);
}

#[tokio::test]
async fn the_group_of_a_bunsane_app_that_may_be_idle_is_not_destroyed() {
    let fleet = Fleet::bunsane();
    fleet.create_group(INBOX, "shop");
    let operator = fleet.sender("operator").await;
    fleet.remove_idle_service(&Admin::new(&operator.client()), INBOX, "shop").await;
    assert_eq!(fleet.redis.cli(["XINFO", "GROUPS", INBOX]), "");
}

#[tokio::test]
async fn status_tells_an_app_with_an_unusual_name_from_dead_letters() {
    let fleet = Fleet::bunsane();
    for app in ["BunSane Application", "prod:orders"] {
        fleet.create_group(&format!("remote:{app}"), app);
        fleet.add(&format!("remote:{app}"), &[("data", "{}")]);
        fleet.add(&format!("remote:{app}:dlq"), &[("data", "{}")]);
    }
    let operator = fleet.sender("operator").await;
    let status = Admin::new(&operator.client()).status().await.unwrap();
    let seen = status.iter().map(|app| (&*app.service, app.backlogs[0].unread, app.dead_letters));
    assert_eq!(Vec::from_iter(seen), [("BunSane Application", 1, 1), ("prod:orders", 1, 1)]);
}
