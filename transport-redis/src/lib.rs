//! Postroad's Redis Streams transport, for Redis 6.2 and later, and Valkey.
//!
//! Services reach it as `postroad::redis`, or through `postroad::transport("redis://…")`.

mod clock;
mod config;
mod connection;
mod consumer;
mod dialect;
mod expiry;
mod history;
mod hub;
mod loss;
mod names;
mod operations;
mod registry;
mod replies;
mod script;
mod server_check;
mod subscriber;
mod transport;
mod wire;
mod writer;

pub use dialect::Dialect;
pub use history::History;
pub use transport::RedisTransport;
