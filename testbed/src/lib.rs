//! Throwaway brokers and databases for Postroad's tests.
//!
//! Each server is a real one, on loopback and a free port. It is ready when its constructor returns, and is
//! stopped and its files removed when it is dropped or the test process ends, however that happens.
//! Everything here blocks, apart from [`eventually`] and [`eventually_async`], and panics on failure.

#[macro_use]
mod server;

mod kafka;
mod nats;
mod port;
mod postgres;
mod process;
mod program;
mod proxy;
mod redis;
mod scratch;
mod tls;
mod wait;
mod watcher;

pub use kafka::{Kafka, KafkaBuilder, KafkaCluster, KafkaNode, KafkaOperation, KafkaPartition};
pub use nats::Nats;
pub use nix::sys::signal::Signal;
pub use port::Port;
pub use postgres::{Database, PgBouncer, Postgres};
pub use process::Process;
pub use proxy::Proxy;
pub use redis::{Redis, RedisCluster, RedisSentinel, SlotMove};
pub use wait::{LIMIT, eventually, eventually_async};
