//! The NATS transport on real servers.

mod cluster;
mod conformance;
mod streams;
mod support;
