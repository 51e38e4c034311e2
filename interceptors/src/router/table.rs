//! A router's routes, checked and ready to dispatch to.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use postroad_core::{
    BoxError, DEFAULT_TRANSPORT, Error, ErrorKind, Inbound, Pattern, Result, SmolStr, Stack,
    Subject,
    engine::{Route, RouteId, RouteKind},
};
use tower::{Layer, Service};

use super::Entry;
use crate::Layers;

/// A resolved [`Router`](super::Router).
///
/// As a tower layer it takes the messages for its own routes, and passes others to the service under it.
#[derive(Clone, Debug)]
pub struct RouteTable {
    routes: Vec<(SmolStr, Route)>,
    handlers: Arc<HashMap<RouteId, Stack<Inbound>>>,
}

impl RouteTable {
    pub(super) fn new(prefixes: &[String], entries: Vec<Entry<()>>) -> Result<Self> {
        prefixes.iter().try_for_each(|prefix| check_prefix(prefix))?;
        let mut routes = Vec::new();
        let mut handlers = HashMap::default();
        let mut requests = HashMap::default();
        let mut recorded = HashMap::default();
        for Entry { kind, name, transport, endpoint, .. } in entries {
            let transport = transport.unwrap_or(SmolStr::new_inline(DEFAULT_TRANSPORT));
            if kind == RouteKind::Request && name.text.contains('*') {
                return Err(misrouted(format!(
                    "request route {:?} has a wildcard: a call goes to one exact subject, so name \
                     it in full, or use `event` for patterns",
                    name.text
                )));
            }
            let pattern = Pattern::new(&name.text)?;
            let name = endpoint.name.clone().unwrap_or_else(|| pattern.as_str().into());
            if kind == RouteKind::Request
                && let Some(first) =
                    requests.insert((transport.clone(), pattern.clone()), name.clone())
            {
                return Err(misrouted(format!(
                    "request {pattern} has two handlers, {first} and {name}: remove one, or use \
                     `inherit` to let one replace the other"
                )));
            }
            if let Some(name) = &endpoint.record_name
                && let Some(first) = recorded.insert(name.clone(), pattern.clone())
            {
                return Err(misrouted(format!(
                    "the routes {first} and {pattern} both record their messages as {name:?}: give \
                     each a name of its own"
                )));
            }
            let mut route = Route::new(kind, pattern, name);
            handlers.insert(route.id, endpoint.stack(&()));
            route.origin = endpoint.origin;
            route.settings = endpoint.settings;
            routes.push((transport, route));
        }
        make_names_distinct(&mut routes);
        Ok(Self { routes, handlers: Arc::new(handlers) })
    }

    /// Every route, with the name of its transport.
    pub fn routes(&self) -> impl Iterator<Item = (&str, &Route)> {
        self.routes.iter().map(|(transport, route)| (transport.as_str(), route))
    }

    /// The routes on the transport of this name.
    pub fn routes_on(&self, transport: &str) -> Vec<Route> {
        self.routes().filter(|(own, _)| *own == transport).map(|(_, route)| route.clone()).collect()
    }

    /// The table under an app's `layers`. Events share one instance of each layer, and each request
    /// route has its own, so that a limit that one of them has used up holds up no other.
    pub fn stack_under(&self, layers: &Layers<Inbound>) -> Stack<Inbound> {
        if layers.is_empty() {
            return self.stack();
        }
        let events = layers.wrap(self.stack());
        let stack_of = |(_, route): &(_, Route)| match route.kind {
            RouteKind::Event => (route.id, events.clone()),
            RouteKind::Request => (route.id, layers.wrap(self.stack())),
        };
        let handlers = Arc::new(self.routes.iter().map(stack_of).collect());
        Self { routes: Vec::new(), handlers }.stack()
    }

    /// The table over a service that refuses every message.
    pub fn stack(&self) -> Stack<Inbound> {
        self.layer(Stack::from_fn(|message: Inbound| {
            Box::pin(
                async move { Err(format!("no handler for {}", message.route().pattern).into()) },
            )
        }))
    }
}

impl<S> Layer<S> for RouteTable
where
    S: Service<Inbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Inbound>;

    fn layer(&self, inner: S) -> Stack<Inbound> {
        let (handlers, inner) = (Arc::clone(&self.handlers), Stack::new(inner));
        Stack::from_fn(move |message: Inbound| {
            handlers.get(&message.route().id).unwrap_or(&inner).run(message)
        })
    }
}

fn misrouted(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

fn check_prefix(prefix: &str) -> Result<()> {
    if prefix.contains('*') {
        return Err(misrouted(format!(
            "prefix {prefix:?} has a wildcard: move the `*` into the event's own pattern"
        )));
    }
    if prefix.is_empty() { Ok(()) } else { Subject::new(prefix).map(drop) }
}

/// Logs and dead letters know a handler by name. A name that repeats gets its pattern added,
/// which does not depend on the order of routes, and only then a number.
fn make_names_distinct(routes: &mut [(SmolStr, Route)]) {
    let uses = count_names(routes);
    for (_, route) in routes.iter_mut() {
        if uses[&route.name] > 1 && route.name != route.pattern.as_str() {
            route.name = format!("{}@{}", route.name, route.pattern).into();
        }
    }
    let uses = count_names(routes);
    let mut taken = HashSet::default();
    for (_, route) in routes {
        let base = route.name.to_string();
        route.shares_name = uses[&route.name] > 1;
        let numbered = (2..).map(|number| format!("{base}#{number}"));
        let mut candidates = std::iter::once(base.clone()).chain(numbered);
        route.name = candidates.find(|name| taken.insert(name.clone())).unwrap_or_default().into();
    }
}

fn count_names(routes: &[(SmolStr, Route)]) -> HashMap<SmolStr, usize> {
    let mut uses = HashMap::default();
    for (_, route) in routes {
        *uses.entry(route.name.clone()).or_default() += 1;
    }
    uses
}
