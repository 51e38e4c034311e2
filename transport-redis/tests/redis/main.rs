//! The Redis transport on real servers.

mod backlog;
mod conformance;
mod connecting;
mod dialects;
mod eviction;
mod failover;
mod format;
mod full;
mod growth;
mod hand_over;
mod links;
mod log;
mod loss;
mod memory;
mod shop;
mod takeover;
