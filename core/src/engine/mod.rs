//! Delivery policy, the same for every transport: concurrency, key order, retries, dead letters,
//! timeouts, panics and draining.
//!
//! One task dispatches a transport's events and one each of its request routes, so that none can
//! hold up another. Each owns its state and needs no lock.

mod attempt;
mod batch;
mod events;
mod inbound;
mod read_ahead;
mod requests;
mod route;
mod runner;
mod timer;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{sync::RwLock, task::JoinSet};
use tokio_util::sync::CancellationToken;

pub(crate) use attempt::TimeoutPause;
pub use batch::{BatchLimits, BatchOutcome, batched};
pub use inbound::Inbound;
pub use route::{Route, RouteId, RouteKind, RouteSettings};

use crate::{
    Client, Outlet, Result, Stack, Subject,
    transport::{Deliveries, Feed, Identity, Subscriptions},
};
use route::BoundRoute;

/// Lets an event that may be poison run in isolation. The engines of an app share one.
///
/// An engine holds it for reading while its event handlers run side by side, and for writing while
/// one of them runs in isolation.
#[derive(Clone, Debug, Default)]
pub struct IsolationLock(Arc<RwLock<()>>);

/// What an engine is started with.
#[derive(Debug)]
#[non_exhaustive]
pub struct EngineParts {
    /// The client that handlers are given.
    pub client: Client,
    /// The name of the client's transport to listen on. It must have been initialised.
    pub transport: String,
    /// The handlers to dispatch to, with distinct names.
    pub routes: Vec<Route>,
    /// The inbound layers and the router, which are called once for each attempt of each handler.
    pub stack: Stack<Inbound>,
    /// The lock that this engine shares with the app's other engines.
    pub isolation_lock: IsolationLock,
}

impl EngineParts {
    /// The parts of an engine that is the only one in its app.
    pub fn new(
        client: Client,
        transport: impl Into<String>,
        routes: Vec<Route>,
        stack: Stack<Inbound>,
    ) -> Self {
        Self {
            client,
            transport: transport.into(),
            routes,
            stack,
            isolation_lock: IsolationLock::default(),
        }
    }
}

/// Runs the handlers of one transport. Dropping it cancels them.
#[derive(Debug)]
pub struct Engine {
    deliveries: Deliveries,
    dispatchers: JoinSet<()>,
    cut_off: CancellationToken,
}

/// What each dispatcher needs of its engine.
#[derive(Clone)]
struct Wiring {
    outlet: Outlet,
    feed: Feed,
    stack: Stack<Inbound>,
    /// This is cancelled when the time for draining is over.
    cut_off: CancellationToken,
}

impl Wiring {
    fn identity(&self) -> &Identity {
        self.outlet.identity()
    }
}

impl Engine {
    /// Listens for what the routes handle, and starts to dispatch.
    pub async fn start(parts: EngineParts) -> Result<Self> {
        let EngineParts { client, transport, routes, stack, isolation_lock } = parts;
        let outlet = Outlet::of(&client.transport(transport))?.clone();
        let (mut event_routes, mut request_routes) = (Vec::new(), Vec::new());
        let layer_exits = Arc::default();
        for route in routes {
            let bound = BoundRoute::new(
                route,
                client.clone(),
                outlet.identity(),
                Arc::clone(&layer_exits),
            )?;
            match bound.route.kind {
                RouteKind::Event => event_routes.push(bound),
                RouteKind::Request => {
                    request_routes.push((Subject::new(bound.route.pattern.as_str())?, bound));
                }
            }
        }
        let patterns: BTreeSet<_> = event_routes.iter().map(|b| b.route.pattern.clone()).collect();
        let wanted = Subscriptions {
            events: patterns.into_iter().collect(),
            requests: request_routes.iter().map(|(subject, _)| subject.clone()).collect(),
        };
        let deliveries = outlet.transport().listen(wanted).await?;

        let cut_off = CancellationToken::new();
        let supervisor = outlet.identity().supervisor.clone();
        let wiring = Wiring { outlet, feed: deliveries.0.clone(), stack, cut_off: cut_off.clone() };
        let mut dispatchers = JoinSet::new();
        for (subject, route) in request_routes {
            if let Some(lane) = wiring.feed.requests(&subject) {
                let dispatch = requests::dispatch(wiring.clone(), lane.clone(), route);
                dispatchers.spawn(supervisor.watch("a dispatcher of calls", dispatch));
            }
        }
        let dispatch = events::dispatch(wiring, event_routes, isolation_lock);
        dispatchers.spawn(supervisor.watch("the dispatcher of events", dispatch));
        Ok(Self { deliveries, dispatchers, cut_off })
    }

    /// Stops reading and releases what has not started. Running handlers get `limit` to finish,
    /// and are then cancelled.
    pub async fn drain(mut self, limit: Duration) {
        /// A handler that blocks its thread cannot be cancelled, and must not hold up the stop.
        const CANCELLING: Duration = Duration::from_secs(1);

        self.deliveries.0.stop();
        for wait in [limit, CANCELLING] {
            let ended = async { while self.dispatchers.join_next().await.is_some() {} };
            let _ = tokio::time::timeout(wait, ended).await;
            self.cut_off.cancel();
        }
    }
}
