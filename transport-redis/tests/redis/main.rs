//! The Redis transport on real servers.

mod conformance;
mod connecting;
mod dialects;
mod failover;
mod format;
mod memory;
mod shop;
