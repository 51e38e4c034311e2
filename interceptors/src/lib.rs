//! Postroad's tower layers: routing, tracing and the circuit breaker.
//!
//! Services depend on the `postroad` crate, which re-exports these.

mod breaker;
mod from_fn;
mod layers;
mod router;
mod trace;

pub use breaker::{BreakerSettings, BreakerState, BreakerStatus, CircuitBreaker};
pub use from_fn::{FromFn, Next, from_fn};
pub use layers::{Layers, MessageLayer};
#[cfg(feature = "asyncapi")]
pub use router::AsyncApi;
pub use router::{Endpoint, Handler, RouteName, RouteTable, Router, Routes, absolute, batch};
pub use trace::MessageSpans;
#[cfg(feature = "otel")]
pub use trace::{ConsumerLayer, ProducerLayer, Tracing};
