//! Async functions as handlers, and a handler's own settings.

use std::{any::type_name, marker::PhantomData, sync::Arc, time::Duration};

use postroad_core::{Attempts, Backoff, Inbound, IntoReply, SmolStr, Stack, engine::RouteSettings};

use super::{
    contract::Contract,
    signature::{Arguments, Async, Function},
};
use crate::{Layers, MessageLayer};

/// An async function of up to eight extractors, or such a function with settings.
///
/// The extractors are `Json<T>` or `Bytes` for the payload, `State<T>`, `Client`, `Context`,
/// `Headers` and `Extension<T>`. The function returns `()`, `Json<T>` or `Bytes`, or a `Result` of
/// one whose error becomes a `HandlerError`. Its future is `Send`.
///
/// `T` tells the implementations apart, and `S` is the router's state.
pub trait Handler<T, S>: Sized {
    /// Its arguments and what it returns, by which a router finds and checks its contract.
    type Signature;

    /// The handler with its type erased.
    fn into_endpoint(self) -> Endpoint<S>;

    /// Names the handler for logs, metrics and dead letters. The default is the function's name.
    fn named(self, name: impl AsRef<str>) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| {
            it.name = Some(SmolStr::new(name));
            it.origin.clone_from(&it.name);
        })
    }

    /// How often it runs for one event.
    fn attempts(self, attempts: impl Into<Attempts>) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| it.settings.attempts = Some(attempts.into()))
    }

    /// The waits between its attempts.
    fn backoff(self, backoff: impl Into<Backoff>) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| it.settings.backoff = Some(backoff.into()))
    }

    /// How long it runs before it is cancelled.
    fn timeout(self, timeout: Duration) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| it.settings.timeout = Some(timeout))
    }

    /// How many of it run at once, in slots of its own.
    fn concurrency(self, limit: usize) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| it.settings.concurrency = Some(limit))
    }

    /// Adds a layer for this handler alone. The first added sees a message first.
    fn layer(self, layer: impl MessageLayer<Inbound>) -> Endpoint<S, Self::Signature> {
        self.into_endpoint().set(|it| it.layers.push(layer))
    }
}

type Bind<S> = Arc<dyn Fn(&S) -> Stack<Inbound> + Send + Sync>;

/// A handler with its name, settings and layers. It still needs the state `S`.
///
/// `G` is the handler's [`Signature`](Handler::Signature).
pub struct Endpoint<S, G = ()> {
    bind: Bind<S>,
    pub(super) name: Option<SmolStr>,
    pub(super) origin: Option<SmolStr>,
    pub(super) record_name: Option<SmolStr>,
    pub(super) settings: RouteSettings,
    pub(super) layers: Layers<Inbound>,
    pub(super) contract: Option<Contract>,
    signature: PhantomData<fn() -> G>,
}

impl<S, G> Clone for Endpoint<S, G> {
    fn clone(&self) -> Self {
        self.with_signature()
    }
}

impl<S, G> Endpoint<S, G> {
    /// Names a handler whose layer stores records under `name`, as an inbox does. A router that has
    /// the name on two routes does not resolve, since each would take the other's records for its own.
    #[must_use]
    pub fn recorded_as(self, name: impl AsRef<str>) -> Self {
        let name = Some(SmolStr::new(name));
        Self { name: name.clone(), origin: name.clone(), record_name: name, ..self }
    }

    pub(super) fn with_signature<G2>(&self) -> Endpoint<S, G2> {
        self.rebound(Arc::clone(&self.bind))
    }

    fn rebound<S2, G2>(&self, bind: Bind<S2>) -> Endpoint<S2, G2> {
        Endpoint {
            bind,
            name: self.name.clone(),
            origin: self.origin.clone(),
            record_name: self.record_name.clone(),
            settings: self.settings.clone(),
            layers: self.layers.clone(),
            contract: self.contract.clone(),
            signature: PhantomData,
        }
    }
}

impl<S> Endpoint<S> {
    /// An endpoint named after the function `F`, whose service `bind` makes from the state.
    pub(super) fn new<F>(bind: impl Fn(&S) -> Stack<Inbound> + Send + Sync + 'static) -> Self {
        let path = type_name::<F>();
        let name = path.split('<').next().and_then(|path| path.rsplit("::").next());
        let name = name.filter(|name| !name.is_empty() && !path.ends_with('}')).map(SmolStr::new);
        let origin = name.is_some().then(|| SmolStr::new_static(path));
        Self {
            bind: Arc::new(bind),
            name,
            origin,
            record_name: None,
            settings: RouteSettings::default(),
            layers: Layers::default(),
            contract: None,
            signature: PhantomData,
        }
    }

    fn set<G>(mut self, change: impl FnOnce(&mut Self)) -> Endpoint<S, G> {
        change(&mut self);
        self.with_signature()
    }

    pub(super) fn with_state<S2>(self, state: S) -> Endpoint<S2>
    where
        S: Send + Sync + 'static,
    {
        let bind = Arc::clone(&self.bind);
        self.rebound(Arc::new(move |_| bind(&state)))
    }

    pub(super) fn stack(&self, state: &S) -> Stack<Inbound> {
        self.layers.wrap((self.bind)(state))
    }
}

#[diagnostic::do_not_recommend]
impl<S, G> Handler<(), S> for Endpoint<S, G> {
    type Signature = G;

    fn into_endpoint(self) -> Endpoint<S> {
        self.with_signature()
    }
}

impl<F, A, R, S> Handler<(A, R), S> for F
where
    F: Function<A, Returns = R>,
    A: Arguments<S> + Send,
    R: Async<Value: IntoReply> + Send,
    S: Clone + Send + Sync + 'static,
{
    type Signature = (A, R::Value);

    fn into_endpoint(self) -> Endpoint<S> {
        Endpoint::new::<F>(move |state: &S| {
            let (function, state) = (self.clone(), Arc::new(state.clone()));
            Stack::from_fn(move |message: Inbound| {
                let (function, state) = (function.clone(), Arc::clone(&state));
                Box::pin(async move {
                    message.start_handler().await;
                    function.call_with(A::extract(&message, &state).await?).await.into_reply()
                })
            })
        })
    }
}
