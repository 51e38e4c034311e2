//! Postroad's Redis Streams transport, for Redis 6.2 and later, and Valkey.
//!
//! Services reach it as `postroad::redis`, or through `postroad::transport("redis://…")`.

// Each module imports only from those above it.

// Settings, names and stored formats.
mod dialect;
mod history;
mod script;
mod slot;
mod wire;

mod config;
mod names;

// What all three transports are built from.
mod clock;
mod connection;

mod server_check;
mod shared;

mod registry;

mod upkeep;

mod replies;
mod writer;

mod consumer;

mod endpoint;

mod operations;

// The native transport, and what the two dialects share.
mod fleet;
mod native;

// The dialects' transports.
mod asena;
mod bunsane;

// The constructor that chooses among the three.
mod transport;

#[cfg(test)]
mod decoder_tests;

pub use dialect::Dialect;
pub use history::History;
pub use transport::RedisTransport;
