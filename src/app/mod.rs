//! A running service.

mod builder;
mod lifecycle;
mod observing;

use std::{fmt, time::Duration};

use postroad_core::{Client, Error, ErrorKind, Result};
use tokio::{sync::oneshot, task::JoinHandle};

pub use builder::AppBuilder;

use crate::{Health, Lifecycle, Metrics, Monitor, stop_signal};

/// A running replica of a service.
///
/// Stop it with [`shutdown`](Self::shutdown) or [`run_until_signal`](Self::run_until_signal).
/// If it is dropped it stops in the background, unless it only sends: then its clients go on working.
#[must_use = "an app stops when it is dropped"]
pub struct App {
    client: Client,
    monitor: Monitor,
    drain: Duration,
    #[cfg(feature = "http")]
    health_address: Option<std::net::SocketAddr>,
    /// Asks `task` to stop the app with this drain. The task also notices when this is dropped.
    stop: oneshot::Sender<Duration>,
    /// Owns all that has been started, so that a stop goes on whatever becomes of its caller.
    task: JoinHandle<Result<()>>,
}

impl App {
    fn running(resources: lifecycle::Resources) -> Self {
        let (stop, asked) = oneshot::channel();
        Self {
            client: resources.client.clone(),
            monitor: resources.monitor.clone(),
            drain: resources.drain,
            #[cfg(feature = "http")]
            health_address: resources.health_server.as_ref().map(crate::http::Server::address),
            stop,
            task: tokio::spawn(resources.run(asked)),
        }
    }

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
        self.health_address
    }

    /// Runs until SIGTERM or SIGINT, then stops cleanly. A second signal ends the process at once.
    ///
    /// If one of the app's tasks dies first, it stops and returns that error. To stop cleanly at a
    /// signal that comes during the start too, use [`AppBuilder::run_until_signal`].
    pub async fn run_until_signal(self) -> Result<()> {
        self.run_until(stop_signal()?).await
    }

    /// Like [`run_until_signal`](Self::run_until_signal), until `stop` ends.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<()> {
        tokio::select! {
            () = stop => {}
            _ = self.monitor.failed() => {}
        }
        self.shutdown().await
    }

    /// Stops cleanly: stops reading, drains, runs the stop hooks, flushes and closes.
    ///
    /// Every step is taken even if one fails or this future is dropped, and the first error is returned.
    pub async fn shutdown(self) -> Result<()> {
        let drain = self.drain;
        self.shutdown_within(drain).await
    }

    /// Like [`shutdown`](Self::shutdown), but running handlers get `drain` to finish.
    pub async fn shutdown_within(self, drain: Duration) -> Result<()> {
        self.monitor.enter(Lifecycle::Stopping);
        let _ = self.stop.send(drain);
        let stopped = self.task.await.unwrap_or_else(|cause| {
            Err(Error::new(ErrorKind::Internal, format_args!("the stop did not end: {cause}")))
        });
        self.monitor.failure().map_or(stopped, Err)
    }
}

impl fmt::Debug for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("App").field(&self.health()).finish()
    }
}
