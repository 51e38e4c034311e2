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

mod asena;
mod broker;
mod chunks;
mod client;
mod config;
mod dialect;
mod directory;
mod external;
mod format;
mod format_operations;
mod group;
mod listener;
mod names;
mod native;
mod operations;
mod reader_health;
mod record;
mod registry;
mod replies;
mod request_owners;
mod responder;
mod scan;
mod status;
mod store;
mod table;
mod threads;
mod transport;

pub use dialect::Dialect;
pub use external::ExternalTopic;
pub use transport::KafkaTransport;
