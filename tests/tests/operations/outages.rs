//! Real brokers that go down, freeze, or silently lose one connection.
//!
//! No test depends on how long a step takes. The times are printed: see them with `--nocapture`.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad::{App, AppBuilder, Client, Context, ErrorKind, MessageId, Router, State};
use postroad_core::Outlet;
use postroad_testbed::{Kafka, LIMIT, Proxy, Redis, eventually, eventually_async};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::support::{ANY_PORT, get, millis, nothing};

const OUTAGE: Duration = Duration::from_secs(10);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);

type Handled = Arc<Mutex<BTreeSet<MessageId>>>;

fn service(name: &str, url: &str) -> AppBuilder {
    App::builder(name).transport(postroad::transport(url).unwrap())
}

fn depot(url: &str, handled: &Handled) -> AppBuilder {
    let note = |State(handled): State<Handled>, context: Context| async move {
        handled.lock().insert(context.id().clone());
    };
    let routes = Router::new().event("parcel.sent", note).request("ping", nothing);
    service("depot", url).routes(routes.with_state(Arc::clone(handled)))
}

/// Emits until one event is confirmed, and waits until it is handled.
async fn pass_an_event(client: &Client, handled: &Handled) {
    let began = Instant::now();
    let id = loop {
        match client.emit("parcel.sent", ()).await {
            Ok(id) => break id,
            Err(error) => assert!(began.elapsed() < LIMIT, "{error}"),
        }
        sleep(millis(20)).await;
    };
    eventually("the event is handled", || handled.lock().contains(&id)).await;
}

async fn pass_a_call(client: &Client) {
    let call = || client.send::<()>("ping", ()).timeout(PUBLISH_TIMEOUT);
    eventually_async("a call is answered", || async { call().await.is_ok() }).await;
}

async fn survives(what: &str, url: &str, begin: impl FnOnce(), end: impl FnOnce()) {
    let handled = Handled::default();
    let app = depot(url, &handled).publish_timeout(PUBLISH_TIMEOUT).health_server(ANY_PORT);
    let app = app.start().await.unwrap();
    let (client, address) = (app.client(), app.health_address().unwrap());
    pass_an_event(&client, &handled).await;
    pass_a_call(&client).await;

    begin();
    let (began, mut emits) = (Instant::now(), JoinSet::new());
    let is_noticed = || {
        let is_down = !Outlet::of(&client).unwrap().transport().health().is_ready();
        is_down && app.metrics().circuit_breaker.rejected > 0
    };
    while began.elapsed() < OUTAGE || !is_noticed() {
        assert!(began.elapsed() < LIMIT, "{app:?} {:?}", app.metrics().circuit_breaker);
        let (emit, sent) = (client.emit("parcel.sent", ()), Instant::now());
        emits.spawn(async move { (emit.await, sent.elapsed()) });
        sleep(millis(100)).await;
    }
    let mut slowest = Duration::ZERO;
    // The broker stays away until every emit and probe has ended, so none has waited for it.
    for (result, took) in timeout(LIMIT, emits.join_all()).await.unwrap() {
        let kind = result.unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::PublishFailed | ErrorKind::CircuitOpen), "{kind:?}");
        slowest = slowest.max(took);
    }
    println!("{what}: emits failed in at most {slowest:?}");
    let probes = [
        ("/healthz/live", 200),
        ("/healthz/ready", 503),
        ("/health/remote", 503),
        ("/metrics", 200),
    ];
    for (path, status) in probes {
        let mut times = Vec::new();
        for _ in 0..20 {
            let asked = Instant::now();
            let response = timeout(LIMIT, get(address, path, "*/*")).await.unwrap();
            assert_eq!(response.status, status, "{path}");
            times.push(asked.elapsed());
        }
        times.sort();
        println!("{what}: {path} answered in at most {:?}", times[19]);
    }

    end();
    let ended = Instant::now();
    eventually("it is ready with no traffic", || app.health().is_ready()).await;
    let ready = ended.elapsed();
    pass_an_event(&client, &handled).await;
    let event = ended.elapsed();
    pass_a_call(&client).await;
    println!(
        "{what}: ready after {ready:?}, an event after {event:?}, a call after {:?}",
        ended.elapsed()
    );
    app.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_is_down() {
    let redis = Redis::start();
    survives("Redis down", &redis.url(), || redis.kill(), || redis.restart()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_is_frozen() {
    let redis = Redis::start();
    survives("Redis frozen", &redis.url(), || redis.freeze(), || redis.thaw()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_is_down_and_then_frozen() {
    let kafka = Kafka::builder().behind_proxy().long_lived().start();
    let unplug = || {
        kafka.proxy().refuse();
        kafka.proxy().cut();
    };
    survives("Kafka down", &kafka.url(), unplug, || kafka.proxy().heal()).await;
    survives("Kafka frozen", &kafka.url(), || kafka.freeze(), || kafka.thaw()).await;
}

/// What only the event reader's connections, and only the reply reader's, have sent.
struct Markers {
    events: &'static str,
    replies: &'static str,
}

/// Each silenced connection stays open and silent to the end, so only a new one can get through.
async fn redials(what: &str, proxy: &Proxy, proxied: &str, direct: &str, markers: Markers) {
    let silence = async |marker| {
        eventually("the reader has read", || proxy.silence_matching(marker) > 0).await;
        Instant::now()
    };
    let handled = Handled::default();
    let reader = depot(proxied, &handled).start().await.unwrap();
    let sender = service("sender", direct).start().await.unwrap();
    pass_an_event(&sender.client(), &handled).await;
    let silenced = silence(markers.events).await;
    pass_an_event(&sender.client(), &handled).await;
    println!("{what}: events flow again after {:?}", silenced.elapsed());
    eventually("the reader is ready", || reader.health().is_ready()).await;
    reader.shutdown().await.unwrap();

    let responder = depot(direct, &handled).start().await.unwrap();
    let caller = service("caller", proxied).start().await.unwrap();
    pass_a_call(&caller.client()).await;
    let silenced = silence(markers.replies).await;
    caller.client().send::<()>("ping", ()).timeout(LIMIT).await.unwrap();
    println!("{what}: the waiting call is answered after {:?}", silenced.elapsed());
    eventually("the caller is ready", || caller.health().is_ready()).await;
    for app in [caller, responder, sender] {
        app.shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_readers_redial_a_silent_connection() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let markers = Markers { events: "\nXREADGROUP\r", replies: "\nXREAD\r" };
    let proxied = format!("redis://{}", proxy.address());
    redials("Redis", &proxy, &proxied, &redis.url(), markers).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_readers_redial_a_silent_connection() {
    let kafka = Kafka::builder().behind_proxy().long_lived().start();
    let markers = Markers { events: "parcel", replies: "reply.caller" };
    let direct = format!("kafka://{}", kafka.direct_address());
    redials("Kafka", kafka.proxy(), &kafka.url(), &direct, markers).await;
}
