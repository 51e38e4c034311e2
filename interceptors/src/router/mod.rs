//! Handlers under their patterns.

#[cfg(feature = "asyncapi")]
mod asyncapi;
mod batch;
mod contract;
mod handler;
mod signature;
mod table;

use postroad_core::{Inbound, Result, SmolStr, engine::RouteKind, join};

#[cfg(feature = "asyncapi")]
pub use asyncapi::AsyncApi;
pub use batch::batch;
pub use handler::{Endpoint, Handler};
pub use table::RouteTable;

use crate::{Layers, MessageLayer};

/// A route's subject or pattern. Text converts into one that takes the router's prefixes.
#[derive(Clone, Debug)]
pub struct RouteName {
    text: String,
    is_absolute: bool,
}

impl<T: AsRef<str>> From<T> for RouteName {
    fn from(text: T) -> Self {
        Self { text: text.as_ref().into(), is_absolute: false }
    }
}

/// A subject or pattern that takes no prefix, for names that belong to another service.
pub fn absolute(name: impl AsRef<str>) -> RouteName {
    RouteName { is_absolute: true, ..name.into() }
}

/// Handlers under their patterns. `S` is the state that they still need.
///
/// The order of calls does not matter: a layer or a transport applies to every route of the router.
/// Mistakes in names are reported when the app starts.
#[derive(Clone)]
#[must_use]
pub struct Router<S = ()> {
    entries: Vec<Entry<S>>,
    layers: Layers<Inbound>,
    transport: Option<SmolStr>,
    /// Every prefix is kept, so that it can be checked when the app starts.
    prefixes: Vec<String>,
}

#[derive(Clone)]
struct Entry<S> {
    kind: RouteKind,
    name: RouteName,
    transport: Option<SmolStr>,
    is_inherited: bool,
    endpoint: Endpoint<S>,
}

impl<S> Default for Router<S> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            layers: Layers::default(),
            transport: None,
            prefixes: Vec::new(),
        }
    }
}

impl<S: Clone + Send + Sync + 'static> Router<S> {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Handles events that match `pattern`. Several handlers may match one event.
    pub fn event<T>(self, pattern: impl Into<RouteName>, handler: impl Handler<T, S>) -> Self {
        self.add(RouteKind::Event, pattern.into(), handler.into_endpoint())
    }

    /// Answers calls to `subject`.
    pub fn request<T>(self, subject: impl Into<RouteName>, handler: impl Handler<T, S>) -> Self {
        self.add(RouteKind::Request, subject.into(), handler.into_endpoint())
    }

    fn add(mut self, kind: RouteKind, name: RouteName, endpoint: Endpoint<S>) -> Self {
        self.entries.push(Entry { kind, name, transport: None, is_inherited: false, endpoint });
        self
    }

    /// Adds the routes of `router` under `prefix`, except those that are [`absolute`].
    pub fn nest(mut self, prefix: impl AsRef<str>, mut router: Self) -> Self {
        let prefix = prefix.as_ref();
        for Entry { name, .. } in router.entries.iter_mut().filter(|e| !e.name.is_absolute) {
            name.text = join(prefix, &name.text).into_owned();
        }
        self.prefixes.push(prefix.into());
        self.merge(router)
    }

    /// Adds the routes of `router`, with its layers and transport.
    pub fn merge(mut self, mut router: Self) -> Self {
        self.prefixes.append(&mut router.prefixes);
        self.entries.extend(router.into_entries());
        self
    }

    /// Adds those routes of `base` that this router has none of the same kind and name for.
    pub fn inherit(mut self, base: Self) -> Self {
        let own = self.entries.len();
        self = self.merge(base);
        self.entries[own..].iter_mut().for_each(|entry| entry.is_inherited = true);
        self
    }

    /// Adds a layer around each handler. The first added sees a message first.
    pub fn layer(mut self, layer: impl MessageLayer<Inbound>) -> Self {
        self.layers.push(layer);
        self
    }

    /// Listens on the transport of this name, unless a router within has chosen its own.
    pub fn transport(mut self, name: impl AsRef<str>) -> Self {
        self.transport = Some(SmolStr::new(name));
        self
    }

    /// Gives the handlers their state.
    pub fn with_state<S2>(self, state: S) -> Router<S2> {
        let Self { entries, layers, transport, prefixes } = self;
        let entries = entries.into_iter().map(|entry| {
            let Entry { kind, name, transport, is_inherited, endpoint } = entry;
            Entry {
                kind,
                name,
                transport,
                is_inherited,
                endpoint: endpoint.with_state(state.clone()),
            }
        });
        Router { entries: entries.collect(), layers, transport, prefixes }
    }

    /// The routes, each with what the router as a whole was given.
    fn into_entries(self) -> Vec<Entry<S>> {
        let Self { entries, layers, transport, .. } = self;
        let (inherited, mut entries): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.is_inherited);
        let own = entries.len();
        for entry in inherited {
            let overrides =
                |other: &Entry<S>| other.kind == entry.kind && other.name.text == entry.name.text;
            if !entries[..own].iter().any(overrides) {
                entries.push(Entry { is_inherited: false, ..entry });
            }
        }
        for entry in &mut entries {
            entry.endpoint.layers.enclose(&layers);
            entry.transport = entry.transport.take().or_else(|| transport.clone());
        }
        entries
    }
}

/// A router whose handlers need no more state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a router that has its state",
    label = "its handlers take a `State` that nothing has given them",
    note = "end the router with `.with_state(…)`"
)]
pub trait Routes: Into<Router> {}

#[diagnostic::do_not_recommend]
impl Routes for Router {}

impl Router {
    /// Checks every name and builds each handler's stack. The result is a tower layer.
    pub fn resolve(mut self) -> Result<RouteTable> {
        let prefixes = std::mem::take(&mut self.prefixes);
        RouteTable::new(&prefixes, self.into_entries())
    }
}
