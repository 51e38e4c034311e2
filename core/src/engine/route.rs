//! What the engine knows of a handler.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use smol_str::SmolStr;
use tokio_util::sync::CancellationToken;

use super::BatchLimits;
use super::runner::Ran;
use crate::{
    Attempts, Backoff, Client, Error, HandlerRuns, Pattern, Result, Settings,
    settings::check_handling, transport::Identity,
};

/// One handler and what it handles.
#[derive(Clone, Debug)]
pub struct Route {
    /// What the router finds the handler by.
    pub id: RouteId,
    /// Whether it handles events or answers calls.
    pub kind: RouteKind,
    /// The full pattern, prefixes included. A request's has no wildcard.
    pub pattern: Pattern,
    /// The handler's name, as logs, metrics and dead letters show it.
    pub name: SmolStr,
    /// Where it differs from the app.
    pub settings: RouteSettings,
}

impl Route {
    /// Refuses settings under which the route could not work in an app with these.
    pub fn check(&self, app: &Settings) -> Result<()> {
        let own = &self.settings;
        let handling = check_handling(
            own.attempts.unwrap_or(app.attempts),
            own.timeout.unwrap_or(app.handler_timeout),
            own.concurrency.unwrap_or(app.concurrency),
        );
        own.batch.map_or(Ok(()), |batch| batch.check(self.kind)).and(handling).map_err(|error| {
            Error::new(error.kind(), format_args!("route {}: {}", self.pattern, error.message()))
        })
    }
}

/// Tells a route from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteId(u64);

impl RouteId {
    /// An id that no other route has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Whether a route handles events or answers calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RouteKind {
    /// It handles events.
    Event,
    /// It answers calls.
    Request,
}

/// A route's own settings. `None` takes the app's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RouteSettings {
    /// See [`Settings::attempts`].
    pub attempts: Option<Attempts>,
    /// See [`Settings::backoff`].
    pub backoff: Option<Backoff>,
    /// See [`Settings::handler_timeout`].
    pub timeout: Option<Duration>,
    /// Handler slots of the route's own, apart from those that other events share.
    pub concurrency: Option<usize>,
    /// Set if the handler is [`batched`](super::batched).
    pub batch: Option<BatchLimits>,
}

/// A route with every setting decided.
#[derive(Debug)]
pub(super) struct BoundRoute {
    pub route: Route,
    pub client: Client,
    pub attempts: Attempts,
    pub backoff: Backoff,
    pub timeout: Duration,
    pub concurrency: usize,
    runs: Option<Arc<HandlerRuns>>,
    /// Cancelled when the dispatcher of events begins to drain.
    pub stopping: CancellationToken,
}

impl BoundRoute {
    pub fn new(route: Route, client: Client, identity: &Identity) -> Result<Arc<Self>> {
        route.check(&identity.settings)?;
        let (own, app) = (&route.settings, &identity.settings);
        let attempts = own.attempts.unwrap_or(app.attempts);
        let backoff = own.backoff.unwrap_or(app.backoff);
        let timeout = own.timeout.unwrap_or(app.handler_timeout);
        let concurrency = own.concurrency.unwrap_or(app.concurrency);
        let stopping = CancellationToken::new();
        let runs = identity.counters.add_handler(&route);
        let bound = Self { route, client, attempts, backoff, timeout, concurrency, runs, stopping };
        Ok(Arc::new(bound))
    }

    pub fn record(&self, ran: &Ran) {
        if let Some(runs) = &self.runs {
            runs.record(ran.took, ran.outcome.is_err());
        }
    }
}
