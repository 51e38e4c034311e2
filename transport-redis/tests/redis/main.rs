//! The Redis transport on real servers.

mod conformance;
mod connecting;
mod failover;
mod format;
mod memory;
mod shop;
