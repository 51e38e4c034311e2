//! Postroad's in-memory broker, for tests and for services that share one process.
//!
//! It implements the small interface of [`postroad_core::broker`], so routing, shards, rebalances and
//! progress are the code that runs on a real broker. It keeps its guarantees for as long as the process
//! lives. It uses tokio's clock alone, so it works while that is paused.

mod broker;
mod link;
mod log;
mod state;
mod store;
mod subscription;
mod transport;

pub use broker::MemoryBroker;
pub use transport::MemoryTransport;
