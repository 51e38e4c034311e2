//! A tower stack behind one type.

use std::{
    any::Any,
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tower::{BoxError, Service};

/// What flows through a [`Stack`]: an [`Inbound`](crate::Inbound) or an
/// [`Outbound`](crate::Outbound) message.
pub trait Message: Send + 'static {
    /// The error of this direction.
    type Error: Send + 'static;

    /// Boxes the error for tower.
    fn box_error(error: Self::Error) -> BoxError;

    /// Takes back an error that has been through tower's layers, or that one of them raised.
    fn unbox_error(error: BoxError) -> Self::Error;
}

type Reply<M> = BoxFuture<'static, Result<Bytes, <M as Message>::Error>>;

/// Layers and the service under them. It is cheap to clone and always ready.
///
/// The response is the reply's payload, which means nothing for an event.
pub struct Stack<M: Message> {
    run: Arc<dyn Fn(M) -> Reply<M> + Send + Sync>,
    /// Whether a message may have to wait in it before it reaches the bottom.
    pub(crate) may_hold: bool,
}

impl<M: Message> Stack<M> {
    /// A stack that calls `run` for each message.
    pub fn from_fn(run: impl Fn(M) -> Reply<M> + Send + Sync + 'static) -> Self {
        Self { run: Arc::new(run), may_hold: true }
    }

    /// Wraps any service. All messages share the one instance, so it need not be `Clone`.
    pub fn new<S>(service: S) -> Self
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        if let Some(stack) = (&service as &dyn Any).downcast_ref::<Self>() {
            return stack.clone();
        }
        let shared = Arc::new(Shared { service: Mutex::new(service), turn: Default::default() });
        Self::from_fn(move |message| Box::pin(Arc::clone(&shared).call(message)))
    }

    /// This stack behind a check, which refuses a message at once or lets it pass at no more cost.
    #[must_use]
    pub fn screened(
        self,
        refusal: impl Fn(&M) -> Option<M::Error> + Send + Sync + 'static,
    ) -> Self {
        let may_hold = self.may_hold;
        let screened = Self::from_fn(move |message| match refusal(&message) {
            None => self.run(message),
            Some(error) => Box::pin(std::future::ready(Err(error))),
        });
        Self { may_hold, ..screened }
    }

    /// Passes `message` down the stack.
    pub fn run(&self, message: M) -> BoxFuture<'static, Result<Bytes, M::Error>> {
        (self.run)(message)
    }
}

/// A service that many tasks call. Tower gives a service one waker, so they wait for it in turn.
struct Shared<S> {
    service: Mutex<S>,
    turn: tokio::sync::Mutex<()>,
}

impl<S> Shared<S> {
    async fn call<M: Message>(self: Arc<Self>, message: M) -> Result<Bytes, M::Error>
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>>,
    {
        let unbox = |error: S::Error| M::unbox_error(error.into());
        let mut message = Some(message);
        let mut start = |service: &mut S, cx: &mut Context<'_>| {
            ready!(service.poll_ready(cx)).map_err(unbox)?;
            message.take().map_or(Poll::Pending, |message| Poll::Ready(Ok(service.call(message))))
        };
        let response = 'started: {
            {
                let mut service = self.service.lock();
                let nobody_waits = self.turn.try_lock().is_ok();
                let cx = &mut Context::from_waker(Waker::noop());
                if nobody_waits && let Poll::Ready(started) = start(&mut service, cx) {
                    break 'started started?;
                }
            }
            let _turn = self.turn.lock().await;
            poll_fn(|cx| start(&mut self.service.lock(), cx)).await?
        };
        response.map(|result| result.map_err(unbox)).await
    }
}

impl<M: Message> Service<M> for Stack<M> {
    type Response = Bytes;
    type Error = BoxError;
    type Future = futures::future::MapErr<Reply<M>, fn(M::Error) -> BoxError>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: M) -> Self::Future {
        self.run(message).map_err(M::box_error)
    }
}

impl<M: Message> Clone for Stack<M> {
    fn clone(&self) -> Self {
        Self { run: Arc::clone(&self.run), may_hold: self.may_hold }
    }
}

impl<M: Message> fmt::Debug for Stack<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stack")
    }
}
