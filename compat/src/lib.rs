//! The message formats of BunSane and Asena, whichever broker carries them.
//!
//! Both systems are written in TypeScript, and their payloads are JSON. The transports that join
//! their fleets are in the brokers' crates, and a service never needs this one.

pub mod asena;
#[cfg(feature = "bunsane")]
pub mod bunsane;
mod common;

pub use common::{NULL, millis};
