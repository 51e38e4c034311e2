//! Whether an app is ready, and why not.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use postroad_core::{Client, transport::TransportHealth};

/// Where an app is between its start and its stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Each transport, by name.
    pub transports: BTreeMap<String, TransportHealth>,
}

impl Health {
    /// Whether the app is running, and consuming and replies work on every transport.
    pub fn is_ready(&self) -> bool {
        self.lifecycle == Lifecycle::Running
            && self.transports.values().all(TransportHealth::is_ready)
    }
}

/// Watches an app from elsewhere, also while it stops. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Monitor {
    lifecycle: Arc<Mutex<Lifecycle>>,
    client: Client,
}

impl Monitor {
    pub(crate) fn new(client: Client) -> Self {
        Self { lifecycle: Arc::new(Mutex::new(Lifecycle::Starting)), client }
    }

    pub(crate) fn enter(&self, lifecycle: Lifecycle) {
        *self.lifecycle.lock() = lifecycle;
    }

    /// The app's health now. It answers from memory.
    pub fn health(&self) -> Health {
        let outlets = self.client.outlets().iter();
        let transports = outlets.map(|outlet| (outlet.name().into(), outlet.transport().health()));
        Health { lifecycle: *self.lifecycle.lock(), transports: transports.collect() }
    }
}
