//! Events and request/reply calls between services, over Redis Streams, Kafka, NATS or memory.
//!
//! Handlers are async functions. A [`Router`] puts them under subjects, an [`App`] runs them on a
//! broker, and a [`Client`] emits and calls. On each broker an event is handled at least once,
//! retried when it fails, and kept as a dead letter after its last attempt.
//!
//! ```
//! use postroad::{App, Client, HandlerError, Json, Router};
//!
//! async fn create(client: Client, Json(item): Json<String>) -> Result<Json<u64>, HandlerError> {
//!     client.emit("order.created", &item).await?;
//!     Ok(Json(1001))
//! }
//!
//! #[tokio::main]
//! async fn main() -> postroad::Result<()> {
//!     let app = App::builder("orders")
//!         .transport(postroad::transport("memory://")?) // or redis://…, kafka://…
//!         .routes(Router::new().request("order.create", create))
//!         .start()
//!         .await?;
//!     assert_eq!(app.client().send::<u64>("order.create", "tea").await?, 1001);
//!     app.shutdown().await // A service would call `run_until_signal`.
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | Write a handler | [`Handler`], [`Context`], [`HandlerError`], [`batch`] |
//! | Send and route by type | [`Event`], [`Request`] |
//! | Change limits and timings | [`AppBuilder`], [`Settings`] |
//! | Wrap messages in a layer | [`from_fn`], [`Inbound`], [`Outbound`] |
//! | Test with no server | [`testing`] |
//! | Watch and mend a running system | [`Monitor`], [`Admin`] |
//! | Add a broker | [`mod@transport`] |
//!
//! Routes, retries and dead letters are logged through `tracing`, so install a subscriber.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` (default) | The Redis Streams transport |
//! | `kafka` | The Kafka transport, which builds librdkafka |
//! | `nats` | The NATS JetStream transport |
//! | `outbox` | The PostgreSQL outbox and inbox |
//! | `http` | Health and metrics endpoints |
//! | `otel` | OpenTelemetry tracing |
//! | `asyncapi` | AsyncAPI documents |

mod admin;
mod app;
mod from_url;
mod health;
#[cfg(feature = "http")]
mod http;
pub mod metrics;
mod monitor;
mod signal;
pub mod testing;

pub use admin::{Admin, DeadLetterFilter, DeadLetterTally};
pub use app::{App, AppBuilder};
pub use from_url::transport;
pub use health::{Health, Lifecycle};
pub use metrics::Metrics;
pub use monitor::Monitor;
pub use signal::stop_signal;

pub use postroad_core::{
    Attempts, Backoff, BoxError, Bytes, Call, Calling, Client, Component, Context, Counter,
    Counters, Emit, Emitting, Envelope, Error, ErrorKind, Event, Extension, FromMessage,
    FromPayload, FromRef, HandlerError, Headers, Inbound, IntoPayload, IntoReply, Json,
    Measurement, MeasurementKind, Message, MessageId, Outbound, OutboundKind, PartialEmit, Pattern,
    Request, Result, Schema, Settings, StartFrom, State, Subject, async_trait,
    engine::{Route, RouteKind},
    subject, transport,
};
#[cfg(feature = "asyncapi")]
pub use postroad_interceptors::AsyncApi;
#[cfg(feature = "otel")]
pub use postroad_interceptors::Tracing;
pub use postroad_interceptors::{
    BreakerSettings, BreakerState, BreakerStatus, Endpoint, FromFn, Handler, MessageLayer, Next,
    RouteName, Router, Routes, absolute, batch, from_fn,
};

#[cfg(feature = "kafka")]
pub use postroad_kafka as kafka;
pub use postroad_memory as memory;
#[cfg(feature = "nats")]
pub use postroad_nats as nats;
#[cfg(feature = "outbox")]
pub use postroad_outbox as outbox;
#[cfg(feature = "redis")]
pub use postroad_redis as redis;
