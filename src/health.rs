//! Whether an app is ready, and why not.

use std::collections::BTreeMap;

use postroad_core::transport::TransportHealth;
use serde::Serialize;

/// Where an app is between its start and its stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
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
}

impl Health {
    /// Whether the app is running, and consuming and replies work on every transport.
    pub fn is_ready(&self) -> bool {
        self.lifecycle == Lifecycle::Running
            && self.transports.values().all(TransportHealth::is_ready)
    }
}
