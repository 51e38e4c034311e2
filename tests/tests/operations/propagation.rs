//! The headers that carry a trace, with the default propagator and with another.

use opentelemetry::{baggage::BaggageExt, trace::TraceContextExt};
use opentelemetry_propagator_b3::Propagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use postroad::{Context, Json, Router, Tracing, memory::MemoryBroker};
use serde::{Deserialize, Serialize};

use crate::support::shop;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const SPAN: &str = "b7ad6b7169203331";

/// What a handler found in its message and in its OpenTelemetry context.
#[derive(Debug, Serialize, Deserialize)]
struct Seen {
    headers: Vec<String>,
    trace: String,
    is_sampled: bool,
    tenant: Option<String>,
}

async fn look(message: Context) -> Json<Seen> {
    let context = opentelemetry::Context::current();
    let ids = context.span().span_context().clone();
    let mut headers: Vec<_> = message.headers().iter().map(|(name, _)| name.to_owned()).collect();
    headers.sort();
    Json(Seen {
        headers,
        trace: ids.trace_id().to_string(),
        is_sampled: ids.is_sampled(),
        tenant: context.baggage().get("tenant").map(ToString::to_string),
    })
}

fn default_tracing() -> Tracing {
    Tracing::new(&SdkTracerProvider::builder().build())
}

async fn call_with(tracing: Tracing, headers: &[(&str, &str)]) -> Seen {
    let app = shop(&MemoryBroker::new()).routes(Router::new().request("look", look));
    let app = app.tracing(tracing).start().await.unwrap();
    let mut call = app.client().send("look", ());
    for (name, value) in headers {
        call = call.header(name, value);
    }
    call.await.unwrap()
}

#[tokio::test]
async fn w3c_headers_travel_when_no_propagator_is_set() {
    let parent = format!("00-{TRACE}-{SPAN}-01");
    let headers = [("traceparent", &*parent), ("tracestate", "a=b"), ("baggage", "tenant=acme")];
    let seen = call_with(default_tracing(), &headers).await;
    assert_eq!(seen.headers, ["baggage", "traceparent", "tracestate"]);
    assert_eq!((&*seen.trace, seen.tenant.as_deref()), (TRACE, Some("acme")));
}

#[tokio::test]
async fn a_malformed_traceparent_is_replaced_and_its_state_dropped() {
    let zeros = "0".repeat(32);
    for parent in ["é".repeat(40), format!("ff-{TRACE}-{SPAN}-01"), format!("00-{zeros}-{SPAN}-01")]
    {
        let headers = [("traceparent", &*parent), ("tracestate", "a=b")];
        let seen = call_with(default_tracing(), &headers).await;
        assert_eq!(seen.headers, ["traceparent"]);
        assert!(seen.trace != TRACE && seen.trace != zeros, "{seen:?}");
    }
}

#[tokio::test]
async fn a_b3_propagator_carries_the_trace_sampled_or_not() {
    const NAMES: [&str; 3] = ["x-b3-sampled", "x-b3-spanid", "x-b3-traceid"];
    let b3 = || default_tracing().propagator(Propagator::new());
    for (flag, is_sampled) in [("1", true), ("0", false)] {
        let headers: Vec<_> = NAMES.into_iter().zip([flag, SPAN, TRACE]).collect();
        let seen = call_with(b3(), &headers).await;
        assert_eq!(seen.headers, NAMES);
        assert_eq!((&*seen.trace, seen.is_sampled), (TRACE, is_sampled));
    }
    assert_eq!(call_with(b3(), &[]).await.headers, NAMES);
}
