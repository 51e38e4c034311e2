//! Spans around messages: for logs, and with the `otel` feature for distributed traces.

mod logs;
#[cfg(feature = "otel")]
mod otel;

pub use logs::MessageSpans;
#[cfg(feature = "otel")]
pub use otel::{ConsumerLayer, ProducerLayer, Tracing};
