//! Events and request/reply calls between services, over Redis Streams, Kafka or memory.

mod admin;
mod app;
mod from_url;
mod health;
#[cfg(feature = "http")]
mod http;
pub mod metrics;
mod signal;
pub mod testing;

pub use admin::{Admin, DeadLetterFilter, DeadLetterTally};
pub use app::{App, AppBuilder};
pub use from_url::transport;
pub use health::{Health, Lifecycle, Monitor};
pub use metrics::Metrics;
pub use signal::stop_signal;

pub use postroad_core::{
    Attempts, Backoff, BoxError, Bytes, Call, Client, Component, Context, Counter, Counters, Emit,
    Envelope, Error, ErrorKind, Extension, FromMessage, FromPayload, FromRef, HandlerError,
    Headers, Inbound, IntoPayload, IntoReply, Json, MessageId, Outbound, OutboundKind, PartialEmit,
    Pattern, Result, Settings, StartFrom, State, Subject, async_trait, transport,
};
pub use postroad_core::{Event, Request, Schema, subject};
#[cfg(feature = "asyncapi")]
pub use postroad_interceptors::AsyncApi;
#[cfg(feature = "otel")]
pub use postroad_interceptors::Tracing;
pub use postroad_interceptors::{
    BreakerSettings, BreakerState, BreakerStatus, Endpoint, Handler, Next, Router, Routes,
    absolute, batch, from_fn,
};

#[cfg(feature = "kafka")]
pub use postroad_kafka as kafka;
pub use postroad_memory as memory;
#[cfg(feature = "outbox")]
pub use postroad_outbox as outbox;
#[cfg(feature = "redis")]
pub use postroad_redis as redis;
