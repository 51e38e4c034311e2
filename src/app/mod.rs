//! A running service.

mod builder;
mod lifecycle;
mod observing;

use std::{fmt, time::Duration};

use postroad_core::{Client, Result};

pub use builder::AppBuilder;

use crate::{Health, Metrics, Monitor, stop_signal};
use lifecycle::Parts;

/// A running replica of a service.
///
/// Stop it with [`shutdown`](Self::shutdown) or [`run_until_signal`](Self::run_until_signal).
/// If it is dropped it stops in the background, unless it only sends: then its clients go on working.
#[must_use = "an app stops when it is dropped"]
pub struct App {
    client: Client,
    monitor: Monitor,
    drain: Duration,
    /// `None` once a stop has begun.
    parts: Option<Parts>,
}

impl App {
    /// Begins to describe an app. Apps with one `service` name are replicas, and share the work.
    pub fn builder(service: impl Into<String>) -> AppBuilder {
        AppBuilder::new(service.into())
    }

    /// A client that emits and calls as this service.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Whether the app and each of its transports is ready.
    pub fn health(&self) -> Health {
        self.monitor.health()
    }

    /// A handle that goes on reporting while the app stops.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// What the app has sent and handled so far.
    pub fn metrics(&self) -> Metrics {
        self.monitor.metrics()
    }

    /// Where the [health server](AppBuilder::health_server) listens, if the app has one.
    #[cfg(feature = "http")]
    pub fn health_address(&self) -> Option<std::net::SocketAddr> {
        self.parts.as_ref()?.health_server.as_ref().map(crate::http::Server::address)
    }

    /// Runs until SIGTERM or SIGINT, then stops cleanly.
    pub async fn run_until_signal(self) -> Result<()> {
        stop_signal()?.await;
        self.shutdown().await
    }

    /// Stops cleanly: stops reading, drains, runs the stop hooks, flushes and closes.
    ///
    /// Every step is taken even if one fails, and the first error is returned.
    pub async fn shutdown(self) -> Result<()> {
        let drain = self.drain;
        self.shutdown_within(drain).await
    }

    /// Like [`shutdown`](Self::shutdown), but running handlers get `drain` to finish.
    pub async fn shutdown_within(mut self, drain: Duration) -> Result<()> {
        match self.parts.take() {
            Some(parts) => parts.stop(drain).await,
            None => Ok(()),
        }
    }
}

impl Drop for App {
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take().filter(Parts::has_work)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(parts.stop(self.drain));
        }
    }
}

impl fmt::Debug for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("App").field(&self.health()).finish()
    }
}
