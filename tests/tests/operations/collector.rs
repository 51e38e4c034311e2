//! An OTLP collector on loopback, for spans in JSON over HTTP.

use std::sync::Arc;

use axum::{Json, Router, extract::State, routing::post};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::ANY_PORT;

pub struct Collector {
    pub endpoint: String,
    spans: Arc<Mutex<Vec<Span>>>,
}

/// A span as OTLP has it.
#[derive(Clone, Debug)]
pub struct Span(pub Value);

impl Span {
    pub fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap_or_default()
    }

    pub fn attribute(&self, name: &str) -> Option<&str> {
        let attribute = items(&self.0["attributes"]).find(|attribute| attribute["key"] == name)?;
        attribute["value"].as_object()?.values().next()?.as_str()
    }

    pub fn is_child_of(&self, parent: &Self) -> bool {
        self.text("traceId") == parent.text("traceId")
            && self.text("parentSpanId") == parent.text("spanId")
    }

    pub fn has_failed(&self) -> bool {
        self.0["status"]["code"] == 2
    }

    pub fn has_event(&self, name: &str) -> bool {
        items(&self.0["events"]).any(|event| event["name"] == name)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn export(
    State(spans): State<Arc<Mutex<Vec<Span>>>>,
    Json(body): Json<Value>,
) -> Json<Value> {
    let scopes = items(&body["resourceSpans"]).flat_map(|resource| items(&resource["scopeSpans"]));
    spans.lock().extend(scopes.flat_map(|scope| items(&scope["spans"])).cloned().map(Span));
    Json(json!({}))
}

impl Collector {
    pub async fn start() -> Self {
        let spans = Arc::default();
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let endpoint = format!("http://{}/v1/traces", listener.local_addr().unwrap());
        let router = Router::new().route("/v1/traces", post(export)).with_state(Arc::clone(&spans));
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { endpoint, spans }
    }

    pub fn all(&self) -> Vec<Span> {
        self.spans.lock().clone()
    }

    /// The spans of this name, in the order of their starts.
    pub fn named<const N: usize>(&self, name: &str) -> [Span; N] {
        let mut spans = self.all();
        let names: Vec<_> = spans.iter().map(|span| span.text("name").to_owned()).collect();
        spans.retain(|span| span.text("name") == name);
        spans.sort_by(|a, b| a.text("startTimeUnixNano").cmp(b.text("startTimeUnixNano")));
        spans.try_into().unwrap_or_else(|_| panic!("not {N} of {name:?} in {names:?}"))
    }
}
