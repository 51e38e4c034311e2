//! Postroad's Kafka transport.
//!
//! ```no_run
//! use postroad_kafka::{ExternalTopic, KafkaTransport};
//!
//! let kafka = KafkaTransport::new("kafka://kafka-1:9092,kafka-2:9092?compression.type=zstd")?
//!     .replication(3)
//!     .external(ExternalTopic::new("ledger").key_header("tenant"));
//! # Ok::<(), postroad_core::Error>(())
//! ```

mod broker;
mod chunks;
mod client;
mod config;
mod dialect;
mod fleet;
mod group;
mod homes;
mod listener;
mod names;
mod operations;
mod pulse;
mod registry;
mod replies;
mod responder;
mod scan;
mod status;
mod threads;
mod transport;
mod wire;

pub use config::ExternalTopic;
pub use dialect::Dialect;
pub use transport::KafkaTransport;
