//! Health and metrics over HTTP. Every answer comes from memory, so a frozen broker delays none.

mod server;

use std::time::SystemTime;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use postroad_core::DEFAULT_TRANSPORT;
use prometheus_client::encoding::prometheus_text;
use serde_json::{Value, json};

pub(crate) use server::Server;

use crate::{Lifecycle, Monitor};

impl Monitor {
    /// `/healthz/live`, `/healthz/ready`, `/healthz`, `/health/remote` and `/metrics`, to merge into
    /// an axum router of your own.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        self.enable_backlog_poll();
        Router::new()
            .route("/healthz/live", get(live))
            .route("/healthz/ready", get(ready))
            .route("/healthz", get(ready))
            .route("/health/remote", get(report))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

fn status_code(is_ready: bool) -> StatusCode {
    if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn live(State(monitor): State<Monitor>) -> (StatusCode, Json<Value>) {
    let failure = monitor.failure();
    let mut body = json!({ "status": "up", "uptime": monitor.uptime().as_secs() });
    if let Some(failure) = &failure {
        body["status"] = "failed".into();
        body["error"] = failure.message().into();
    }
    (status_code(failure.is_none()), Json(body))
}

async fn ready(State(monitor): State<Monitor>) -> (StatusCode, Json<Value>) {
    let health = monitor.health();
    let mut body = json!({ "status": "up", "uptime": monitor.uptime().as_secs() });
    if !health.stalls.is_empty() {
        body["stalls"] = json!(health.stalls);
    }
    if let Some(failure) = &health.failure {
        body["status"] = "failed".into();
        body["error"] = failure.message().into();
    } else if health.lifecycle == Lifecycle::Running {
        body["transports"] = json!({});
        for (name, transport) in &health.transports {
            body["transports"][name] = "connected".into();
            if let Some(problem) = &transport.problem {
                body["status"] = "degraded".into();
                body["transports"][name] = "disconnected".into();
                body["problems"][name] = problem.as_str().into();
            }
        }
    } else {
        body["status"] = "not_ready".into();
        body["state"] = json!(health.lifecycle);
    }
    (status_code(health.is_ready()), Json(body))
}

async fn report(State(monitor): State<Monitor>) -> (StatusCode, Json<Value>) {
    let (health, metrics) = (monitor.health(), monitor.metrics());
    let is_ready = health.is_ready();
    let (backlog, breaker) = (metrics.backlog, metrics.circuit_breaker);
    let mut checks = json!({
        "consumer": {
            "service": monitor.service(),
            // Not every broker knows what the service's replicas hold.
            "pelCount": metrics.in_hand.max(backlog.map_or(0, |backlog| backlog.in_hand)),
            "unread": backlog.map(|backlog| backlog.unread),
            "ageSeconds": backlog.map(|backlog| backlog.age_seconds),
        },
        "dlq": { "length": backlog.map(|backlog| backlog.dead_letters) },
        "outbox": { "pendingCount": metrics.outbox.pending },
        "circuitBreaker": { "state": breaker.state, "failures": breaker.failures },
    });
    if !health.stalls.is_empty() {
        checks["stalls"] = json!(health.stalls);
    }
    for monitored in monitor.transports() {
        let transport = monitored.outlet.transport();
        let key = match monitored.outlet.name() {
            DEFAULT_TRANSPORT => transport.name().into(),
            name => format!("{}:{name}", transport.name()),
        };
        let health = transport.health();
        let latency = health.latency.map(|latency| latency.as_micros() as f64 / 1000.0);
        checks[&key] = json!({ "ok": health.is_ready(), "latencyMs": latency });
        if let Some(problem) = health.problem {
            checks[&key]["error"] = problem.into();
        }
    }
    let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let body = json!({ "healthy": is_ready, "checks": checks, "timestamp": timestamp });
    (status_code(is_ready), Json(body))
}

async fn metrics(State(monitor): State<Monitor>, headers: HeaderMap) -> Response {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    if accept.is_some_and(|accept| accept.starts_with("application/json")) {
        return Json(json!({ "remote": monitor.metrics() })).into_response();
    }
    let content_type = [(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)];
    (content_type, monitor.prometheus()).into_response()
}
