//! The health endpoints.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use postroad::{BreakerSettings, HandlerError, Router, memory::MemoryBroker};
use postroad_testbed::{Port, eventually, eventually_async};
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Notify,
};

use crate::support::{ANY_PORT, get, get_json, shop};

/// The status and body of `path`, without the uptime.
async fn probe(address: SocketAddr, path: &str) -> (u16, Value) {
    let (status, mut body) = get_json(address, path).await;
    assert!(body.as_object_mut().unwrap().remove("uptime").unwrap().is_u64());
    (status, body)
}

async fn assert_live_but_not_ready(address: SocketAddr, state: &str) -> Result<(), HandlerError> {
    assert_eq!(probe(address, "/healthz/live").await, (200, json!({ "status": "up" })));
    let not_ready = (503, json!({ "status": "not_ready", "state": state }));
    assert_eq!(probe(address, "/healthz/ready").await, not_ready);
    Ok(())
}

#[tokio::test]
async fn the_server_is_first_up_and_last_down() {
    let port = Port::reserve();
    let address = SocketAddr::from(([127, 0, 0, 1], port.number()));
    let (running, finish) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let gates = (Arc::clone(&running), Arc::clone(&finish));
    let hold = move || async move {
        gates.0.notify_one();
        gates.1.notified().await;
    };
    let app = shop(&MemoryBroker::new())
        .health_server(address)
        .routes(Router::new().event("work", hold))
        .on_start(move |_| assert_live_but_not_ready(address, "starting"))
        .on_stop(move |_| assert_live_but_not_ready(address, "stopping"))
        .start()
        .await
        .unwrap();
    let up = (200, json!({ "status": "up", "transports": { "default": "connected" } }));
    assert_eq!(probe(address, "/healthz/ready").await, up);
    assert_eq!(probe(address, "/healthz").await, up);

    let mut stuck_client = TcpStream::connect(address).await.unwrap();
    stuck_client.write_all(b"GET /healthz HT").await.unwrap();
    app.client().emit("work", ()).await.unwrap();
    running.notified().await;
    let monitor = app.monitor();
    let stopping = tokio::spawn(app.shutdown_within(Duration::from_secs(90)));
    eventually("the stop begins", || !monitor.health().is_ready()).await;
    assert_live_but_not_ready(address, "stopping").await.unwrap();
    finish.notify_one();
    stopping.await.unwrap().unwrap();
    let is_closed = || async { TcpStream::connect(address).await.is_err() };
    eventually_async("the port is closed", is_closed).await;
}

#[tokio::test]
async fn one_transport_down_or_an_open_breaker_degrades_readiness() {
    let (near, far) = (MemoryBroker::new(), MemoryBroker::new());
    let settings = BreakerSettings { threshold: 1, probe_interval: Duration::MAX };
    let app = shop(&near).named_transport("far", far.transport()).circuit_breaker(settings);
    let app = app.health_server(ANY_PORT).start().await.unwrap();
    let address = app.health_address().unwrap();

    far.begin_outage();
    let (status, body) = probe(address, "/healthz/ready").await;
    assert_eq!((status, &body["status"]), (503, &json!("degraded")));
    assert_eq!(body["transports"], json!({ "default": "connected", "far": "disconnected" }));
    let (status, report) = get_json(address, "/health/remote").await;
    assert_eq!((status, &report["healthy"]), (503, &json!(false)));
    assert_eq!(report["checks"]["memory"]["ok"], true);
    assert_eq!(report["checks"]["memory:far"]["ok"], false);
    assert_eq!(probe(address, "/healthz/live").await.0, 200);
    far.end_outage();
    assert_eq!(probe(address, "/healthz/ready").await.0, 200);

    near.fail_next_publishes(1);
    app.client().emit("order.created", ()).await.unwrap_err();
    let (status, body) = probe(address, "/healthz/ready").await;
    assert_eq!(
        (status, &body["problems"]),
        (503, &json!({ "default": "the circuit breaker is open" }))
    );
    let (status, report) = get_json(address, "/health/remote").await;
    assert_eq!(status, 503);
    assert_eq!(report["checks"]["circuitBreaker"], json!({ "state": "open", "failures": 1 }));
}

#[tokio::test]
async fn the_router_mounts_in_an_axum_app_with_state() {
    let app = shop(&MemoryBroker::new()).start().await.unwrap();
    let own = axum::Router::new().nest("/ops", app.monitor().router()).with_state(7_u8);
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, own).into_future());

    assert_eq!(probe(address, "/ops/healthz/ready").await.0, 200);
    let metrics = get(address, "/ops/metrics", "*/*").await;
    assert!(metrics.head.contains("text/plain; version=0.0.4"), "{}", metrics.head);
    assert!(metrics.body.contains("postroad_ready{service=\"shop\"} 1\n"));
    app.shutdown().await.unwrap();
    let stopped = (503, json!({ "status": "not_ready", "state": "stopped" }));
    assert_eq!(probe(address, "/ops/healthz/ready").await, stopped);
}

#[tokio::test]
async fn an_address_that_is_taken_or_misspelt_fails_the_start() {
    let taken = TcpListener::bind(ANY_PORT).await.unwrap();
    for address in [taken.local_addr().unwrap().to_string(), "9090".into()] {
        let error = shop(&MemoryBroker::new()).health_server(&address).start().await.unwrap_err();
        assert!(error.message().contains(&format!("cannot listen on {address:?}")), "{error}");
    }
}
