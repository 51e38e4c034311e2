//! The Kafka transport on a real broker.

mod asena;
mod configuration;
mod conformance;
mod external;
mod groups;
mod processes;
mod recovery;
mod support;
