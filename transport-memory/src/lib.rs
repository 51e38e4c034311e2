//! Postroad's in-memory broker, for tests and for services that share one process.
//!
//! It is a real broker: it keeps history, a backlog for each service and dead letters, and gives
//! the guarantees of the others for as long as the process lives. It uses tokio's clock alone, so
//! it works while that is paused.

mod brake;
mod broker;
mod history;
mod link;
mod namespace;
mod operations;
mod queue;
mod state;
mod transport;

pub use broker::MemoryBroker;
pub use transport::MemoryTransport;
