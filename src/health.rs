//! Whether an app is ready, and why not.

use std::collections::BTreeMap;

use postroad_core::{
    Error,
    transport::{Stall, TransportHealth},
};
use serde::Serialize;

/// Where an app is between its start and its stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Lifecycle {
    /// It connects, runs its start hooks or begins to listen.
    Starting,
    /// It handles messages.
    Running,
    /// It drains or runs its stop hooks.
    Stopping,
    /// It has closed its transports.
    Stopped,
}

/// An app's state at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Where the app is between its start and its stop.
    pub lifecycle: Lifecycle,
    /// Each transport, by name. An open circuit breaker counts as its problem.
    pub transports: BTreeMap<String, TransportHealth>,
    /// Work that cannot go on. It leaves the app ready, since a restart would not help.
    pub stalls: Vec<Stall>,
    /// The cause, if a task or thread of the app has died. Only a restart helps then.
    pub failure: Option<Error>,
}

impl Health {
    /// Whether no task or thread of the app has died.
    pub fn is_live(&self) -> bool {
        self.failure.is_none()
    }

    /// Whether the app is running, and consuming and replies work on every transport.
    pub fn is_ready(&self) -> bool {
        self.is_live()
            && self.lifecycle == Lifecycle::Running
            && self.transports.values().all(TransportHealth::is_ready)
    }
}
