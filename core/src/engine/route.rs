//! What the engine knows of a handler.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use smol_str::SmolStr;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{BatchLimits, attempt::Outcome, runner::RunResult, timer::LayerExits};
use crate::{
    Attempts, Backoff, Client, Error, HandlerRuns, Pattern, Result, Settings,
    settings::check_handling,
    transport::{Identity, Stalls},
};

/// One handler and what it handles.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// What the router finds the handler by.
    pub id: RouteId,
    /// Whether it handles events or answers calls.
    pub kind: RouteKind,
    /// The full pattern, prefixes included. A request's has no wildcard.
    pub pattern: Pattern,
    /// The handler's name, as logs, metrics and dead letters show it.
    pub name: SmolStr,
    /// What tells the handler from others in another build too: the name that it was given, or the
    /// full path of its function. A closure has neither.
    pub origin: Option<SmolStr>,
    /// Whether other handlers have the same name and pattern, so that `name` rests on their order.
    pub shares_name: bool,
    /// Where it differs from the app.
    pub settings: RouteSettings,
}

impl Route {
    /// A route with the app's settings, whose handler was given `name`.
    pub fn new(kind: RouteKind, pattern: Pattern, name: impl Into<SmolStr>) -> Self {
        let name = name.into();
        Self {
            id: RouteId::unique(),
            kind,
            pattern,
            origin: Some(name.clone()),
            name,
            shares_name: false,
            settings: RouteSettings::default(),
        }
    }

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
    /// The limits of a batch, if the handler is [`batched`](super::batched).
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
    pub layer_exits: Arc<LayerExits>,
    pub stalls: Stalls,
    /// This is notified each time that the dispatcher has looked for work that may no longer start.
    pub swept: Notify,
    /// This is cancelled when the dispatcher begins to drain.
    pub stopping: CancellationToken,
}

impl BoundRoute {
    pub fn new(
        route: Route,
        client: Client,
        identity: &Identity,
        layer_exits: Arc<LayerExits>,
    ) -> Result<Arc<Self>> {
        route.check(&identity.settings)?;
        let (own, app) = (&route.settings, &identity.settings);
        let attempts = own.attempts.unwrap_or(app.attempts);
        let backoff = own.backoff.unwrap_or(app.backoff);
        let timeout = own.timeout.unwrap_or(app.handler_timeout);
        let concurrency = own.concurrency.unwrap_or(app.concurrency);
        let stopping = CancellationToken::new();
        let runs = identity.counters.add_handler(&route);
        let bound = Self {
            route,
            client,
            attempts,
            backoff,
            timeout,
            concurrency,
            runs,
            layer_exits,
            stalls: identity.stalls.clone(),
            swept: Notify::new(),
            stopping,
        };
        bound.layer_exits.allow_for(bound.run_timeout());
        Ok(Arc::new(bound))
    }

    pub fn record(&self, ran: &RunResult) {
        match (&self.runs, &ran.outcome) {
            (None, _) | (_, Outcome::NotStarted) => {}
            (Some(runs), outcome) => runs.record(ran.took, matches!(outcome, Outcome::Failed(_))),
        }
    }

    /// How long one message's run may take, which for a batch handler covers several calls.
    pub fn run_timeout(&self) -> Duration {
        self.route.settings.batch.map_or(self.timeout, |batch| batch.longest_run(self.timeout))
    }
}
