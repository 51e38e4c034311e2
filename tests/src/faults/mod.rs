//! The fault harness: real processes under load, a seeded schedule of faults, and a checker.
//!
//! The processes ([`actor`]) and the harness write what they do to one [`history`]. The
//! [`Checker`] reads nothing else.

pub mod actor;
mod broker;
mod checker;
pub mod history;
mod inflict;
pub mod measure;
mod run;
mod schedule;
mod stage;
mod troupe;

pub use broker::{Broker, BrokerKind};
pub use checker::{Checker, Report, Violation};
pub use run::{Plan, run};
pub use schedule::Fault;
pub use stage::{Actor, Stage};
