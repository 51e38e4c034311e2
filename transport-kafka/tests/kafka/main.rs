//! The Kafka transport on a real broker.

mod asena;
mod calls;
mod cluster;
mod configuration;
mod conformance;
mod external;
mod groups;
mod positions;
mod processes;
mod recovery;
mod support;
