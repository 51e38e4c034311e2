//! What is known of a running app, for its health and metrics.

use std::{fmt, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use postroad_core::{
    Component, Error, ErrorKind, Measurement, Outlet,
    transport::{Stall, Supervisor, TransportHealth},
};
use postroad_interceptors::{BreakerState, BreakerStatus, CircuitBreaker};
use tokio::{sync::watch, time::Instant};

use crate::{Health, Lifecycle, metrics::BacklogMetrics};

const BACKLOG_POLL: Duration = Duration::from_secs(5);
const FAILURE_POLL: Duration = Duration::from_secs(1);

/// Watches an app from elsewhere, also while it stops. It is cheap to clone, and answers from memory.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    service: String,
    started: Instant,
    lifecycle: Mutex<Lifecycle>,
    transports: Vec<MonitoredTransport>,
    components: Vec<Arc<dyn Component>>,
    is_backlog_poll_enabled: watch::Sender<bool>,
}

/// One transport, and what is known of it beside its counters.
pub(crate) struct MonitoredTransport {
    pub outlet: Outlet,
    breaker: Option<CircuitBreaker>,
    backlog: Mutex<Option<BacklogMetrics>>,
}

impl MonitoredTransport {
    pub fn new(outlet: Outlet, breaker: Option<CircuitBreaker>) -> Self {
        Self { outlet, breaker, backlog: Mutex::new(None) }
    }

    pub fn breaker(&self) -> BreakerStatus {
        self.breaker.as_ref().map(CircuitBreaker::status).unwrap_or_default()
    }

    pub fn backlog(&self) -> Option<BacklogMetrics> {
        *self.backlog.lock()
    }

    pub fn stalls(&self) -> Vec<Stall> {
        self.outlet.identity().stalls.list()
    }

    /// A transport reports a dead task to the supervisor, or through its health.
    fn failure(&self) -> Option<Error> {
        if let Some(failure) = self.outlet.identity().supervisor.failure() {
            return Some(failure);
        }
        match self.outlet.transport().health() {
            TransportHealth { has_failed: true, problem, .. } => {
                Some(Error::new(ErrorKind::Internal, problem.unwrap_or_default()))
            }
            _ => None,
        }
    }

    pub fn health(&self) -> TransportHealth {
        let mut health = self.outlet.transport().health();
        if self.breaker().state != BreakerState::Closed {
            health.problem.get_or_insert_with(|| "the circuit breaker is open".into());
        }
        health
    }
}

impl Monitor {
    pub(crate) fn new(
        service: &str,
        transports: Vec<MonitoredTransport>,
        components: Vec<Arc<dyn Component>>,
    ) -> Self {
        Self(Arc::new(Shared {
            service: service.into(),
            started: Instant::now(),
            lifecycle: Mutex::new(Lifecycle::Starting),
            transports,
            components,
            is_backlog_poll_enabled: watch::Sender::new(false),
        }))
    }

    /// The app's health now.
    pub fn health(&self) -> Health {
        let transports = self.transports().iter();
        let transports =
            transports.map(|monitored| (monitored.outlet.name().into(), monitored.health()));
        let lifecycle = *self.0.lifecycle.lock();
        let stalls = self.transports().iter().flat_map(MonitoredTransport::stalls).collect();
        Health { lifecycle, transports: transports.collect(), stalls, failure: self.failure() }
    }

    /// Waits until a task or thread of the app has died, and gives the cause. The app then gives up
    /// its work, and only a restart helps.
    pub async fn failed(&self) -> Error {
        loop {
            if let Some(failure) = self.failure() {
                return failure;
            }
            // A transport that does not use the supervisor reports only through its health.
            let _ = tokio::time::timeout(FAILURE_POLL, self.task_died()).await;
        }
    }

    /// Waits until a transport's supervisor reports a failure.
    pub(crate) async fn task_died(&self) {
        let supervisors =
            self.transports().iter().map(|monitored| &monitored.outlet.identity().supervisor);
        let mut failures: FuturesUnordered<_> = supervisors.map(Supervisor::failed).collect();
        if failures.next().await.is_none() {
            std::future::pending().await
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.transports().iter().find_map(MonitoredTransport::failure)
    }

    /// The name of the app's service.
    pub fn service(&self) -> &str {
        &self.0.service
    }

    /// How long ago the app began to start.
    pub fn uptime(&self) -> Duration {
        self.0.started.elapsed()
    }

    pub(crate) fn enter(&self, lifecycle: Lifecycle) {
        let mut present = self.0.lifecycle.lock();
        // An app that has stopped by itself may still be asked to.
        *present = lifecycle.max(*present);
    }

    pub(crate) fn transports(&self) -> &[MonitoredTransport] {
        &self.0.transports
    }

    pub(crate) fn measurements(&self) -> Vec<Measurement> {
        self.0.components.iter().flat_map(|component| component.measurements()).collect()
    }

    pub(crate) fn retire_breakers(&self) {
        let breakers = self.transports().iter().filter_map(|monitored| monitored.breaker.as_ref());
        breakers.for_each(CircuitBreaker::retire);
    }

    /// Lets [`poll_backlog`](Self::poll_backlog) begin. An app that nobody watches asks nothing.
    pub(crate) fn enable_backlog_poll(&self) {
        self.0.is_backlog_poll_enabled.send_replace(true);
    }

    /// Keeps one transport's backlog figures fresh, so that no scrape has to wait for the broker.
    pub(crate) async fn poll_backlog(self, transport: String) {
        let monitored =
            self.transports().iter().find(|monitored| monitored.outlet.name() == transport);
        let Some(MonitoredTransport { outlet, backlog, .. }) = monitored else { return };
        let Some(operations) = outlet.transport().operations() else { return };
        let _ = self.0.is_backlog_poll_enabled.subscribe().wait_for(|&enabled| enabled).await;
        let mut was_failing = false;
        loop {
            let status = operations.status(Some(self.service())).await;
            if !was_failing && let Err(error) = &status {
                tracing::warn!(transport, "could not read the backlog for metrics: {error}");
            }
            was_failing = status.is_err();
            *backlog.lock() = status.ok().map(|status| status.iter().map(Into::into).sum());
            tokio::time::sleep(BACKLOG_POLL).await;
        }
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.health()).finish()
    }
}
