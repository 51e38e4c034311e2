//! Async functions as handlers, and a handler's own settings.

use std::{any::type_name, sync::Arc, time::Duration};

use postroad_core::{
    Attempts, Backoff, FromMessage, Inbound, IntoReply, SmolStr, Stack, engine::RouteSettings,
};

use crate::{Layers, MessageLayer};

/// An async function of up to eight extractors, or such a function with settings.
///
/// `T` tells the implementations apart, and `S` is the router's state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Postroad handler",
    label = "not a handler",
    note = "a handler is an `async fn` whose future is `Send`",
    note = "each argument is an extractor: `Json<T>` or `Bytes` for the payload, `State<T>`, `Client`, `Context`, `Headers` or `Extension<T>`",
    note = "it returns `()`, `Json<T>` or `Bytes`, or a `Result` of one whose error becomes a `HandlerError`"
)]
pub trait Handler<T, S>: Sized {
    /// The handler with its type erased.
    fn into_endpoint(self) -> Endpoint<S>;

    /// Names the handler for logs, metrics and dead letters. The default is the function's name.
    fn named(self, name: impl AsRef<str>) -> Endpoint<S> {
        Endpoint { name: Some(SmolStr::new(name)), ..self.into_endpoint() }
    }

    /// How often it runs for one event.
    fn attempts(self, attempts: impl Into<Attempts>) -> Endpoint<S> {
        self.into_endpoint().set(|settings| settings.attempts = Some(attempts.into()))
    }

    /// The waits between its attempts.
    fn backoff(self, backoff: impl Into<Backoff>) -> Endpoint<S> {
        self.into_endpoint().set(|settings| settings.backoff = Some(backoff.into()))
    }

    /// How long it runs before it is cancelled.
    fn timeout(self, timeout: Duration) -> Endpoint<S> {
        self.into_endpoint().set(|settings| settings.timeout = Some(timeout))
    }

    /// How many of it run at once, in slots of its own.
    fn concurrency(self, limit: usize) -> Endpoint<S> {
        self.into_endpoint().set(|settings| settings.concurrency = Some(limit))
    }

    /// Adds a layer for this handler alone. The first added sees a message first.
    fn layer(self, layer: impl MessageLayer<Inbound>) -> Endpoint<S> {
        let mut endpoint = self.into_endpoint();
        endpoint.layers.push(layer);
        endpoint
    }
}

type Bind<S> = Arc<dyn Fn(&S) -> Stack<Inbound> + Send + Sync>;

/// A handler with its name, settings and layers. It still needs the state `S`.
#[derive(Clone)]
pub struct Endpoint<S> {
    bind: Bind<S>,
    pub(super) name: Option<SmolStr>,
    pub(super) settings: RouteSettings,
    pub(super) layers: Layers<Inbound>,
}

impl<S> Endpoint<S> {
    /// An endpoint named after the function `F`, whose service `bind` makes from the state.
    pub fn new<F>(bind: impl Fn(&S) -> Stack<Inbound> + Send + Sync + 'static) -> Self {
        let path = type_name::<F>();
        let name = path.split('<').next().and_then(|path| path.rsplit("::").next());
        let name = name.filter(|name| !name.is_empty() && !path.ends_with('}')).map(SmolStr::new);
        let (settings, layers) = Default::default();
        Self { bind: Arc::new(bind), name, settings, layers }
    }

    fn set(mut self, change: impl FnOnce(&mut RouteSettings)) -> Self {
        change(&mut self.settings);
        self
    }

    pub(super) fn with_state<S2>(self, state: S) -> Endpoint<S2>
    where
        S: Send + Sync + 'static,
    {
        let Self { bind, name, settings, layers } = self;
        Endpoint { bind: Arc::new(move |_| bind(&state)), name, settings, layers }
    }

    pub(super) fn stack(&self, state: &S) -> Stack<Inbound> {
        self.layers.wrap((self.bind)(state))
    }
}

#[diagnostic::do_not_recommend]
impl<S> Handler<(), S> for Endpoint<S> {
    fn into_endpoint(self) -> Self {
        self
    }
}

macro_rules! function_handler {
    ($($extractor:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<F, R, S, $($extractor),*> Handler<(R, $($extractor),*), S> for F
        where
            F: FnOnce($($extractor),*) -> R + Clone + Send + Sync + 'static,
            R: Future<Output: IntoReply> + Send,
            S: Clone + Send + Sync + 'static,
            $($extractor: FromMessage<S> + Send,)*
        {
            fn into_endpoint(self) -> Endpoint<S> {
                Endpoint::new::<F>(move |state: &S| {
                    let (function, state) = (self.clone(), Arc::new(state.clone()));
                    Stack::from_fn(move |_message: Inbound| {
                        let (function, _state) = (function.clone(), Arc::clone(&state));
                        Box::pin(async move {
                            function($($extractor::from_message(&_message, &_state).await?),*)
                                .await
                                .into_reply()
                        })
                    })
                })
            }
        }
    };
}

function_handler!();
function_handler!(A1);
function_handler!(A1 A2);
function_handler!(A1 A2 A3);
function_handler!(A1 A2 A3 A4);
function_handler!(A1 A2 A3 A4 A5);
function_handler!(A1 A2 A3 A4 A5 A6);
function_handler!(A1 A2 A3 A4 A5 A6 A7);
function_handler!(A1 A2 A3 A4 A5 A6 A7 A8);
