//! The behaviour suite that every Postroad transport passes.
//!
//! Write a [`Fixture`], and name the groups of cases that your transport claims in [`suite!`].
//! Each case becomes a `#[test]` whose failure says which [`Guarantee`] broke.
//!
//! ```no_run
//! use postroad_conformance::{Fixture, suite};
//! use postroad_core::transport::DynTransport;
//!
//! struct MyBroker;
//!
//! impl Fixture for MyBroker {
//!     fn transport(&self, _namespace: &str) -> DynTransport {
//!         unimplemented!("a new transport that is not yet connected")
//!     }
//! }
//!
//! suite! {
//!     MyBroker => events, retries, stops, calls, headers;
//! }
//! # fn main() {}
//! ```
//!
//! The groups are the modules of [`cases`].

pub mod cases;
mod fixture;
mod guarantee;
mod rig;
mod suite;

pub use fixture::{
    Adapter, DataLoss, Disconnect, Fixture, Freezable, Garbage, IdleExpiry, Leftovers, Outage,
    RefuseDeadLetters, Secrets, SmallHistory, Timings,
};
pub use guarantee::{Breach, Guarantee};
pub use rig::Rig;
pub use suite::{check, run};
