//! A tower stack behind one type.

mod shared;

use std::{
    any::Any,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{TryFutureExt, future::BoxFuture};
use tower::{BoxError, Service};

use crate::panics;
use shared::Shared;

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

type PollReady = dyn Fn(&mut Context<'_>) -> Poll<Result<(), BoxError>> + Send + Sync;

/// Layers and the service under them. It is cheap to clone.
///
/// [`run`](Self::run) waits for the top layer's readiness by itself. As a tower service it also
/// shows that readiness, so that a layer above can shed load or leave the wait out of its timeout.
///
/// The response is the reply's payload, which means nothing for an event.
pub struct Stack<M: Message> {
    run: Arc<dyn Fn(M) -> Reply<M> + Send + Sync>,
    /// This is `None` if the stack is always ready.
    poll_ready: Option<Arc<PollReady>>,
    /// Whether a message may have to wait in it before it reaches the bottom.
    pub(crate) may_hold: bool,
}

impl<M: Message> Stack<M> {
    /// A stack that calls `run` for each message.
    pub fn from_fn(run: impl Fn(M) -> Reply<M> + Send + Sync + 'static) -> Self {
        Self { run: Arc::new(run), poll_ready: None, may_hold: true }
    }

    /// Wraps any service. All messages share the one instance, so it need not be `Clone`.
    pub fn new<S>(service: S) -> Self
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        if let Some(stack) = (&service as &dyn Any).downcast_ref::<Self>() {
            return stack.clone();
        }
        let shared = Shared::new(service);
        let asked = Arc::clone(&shared);
        Self {
            poll_ready: Some(Arc::new(move |cx| asked.poll_ready(cx))),
            ..Self::from_fn(move |message| shared.call(message))
        }
    }

    /// Puts a check before this stack. The check refuses a message at once or lets it pass, so unlike
    /// a layer it needs no future of its own.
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

impl<M: Message> Service<M> for Stack<M> {
    type Response = Bytes;
    type Error = BoxError;
    type Future = futures::future::MapErr<Reply<M>, fn(M::Error) -> BoxError>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Some(poll_ready) = &self.poll_ready else { return Poll::Ready(Ok(())) };
        // The call that follows meets the panic again, and fails that one message.
        panics::catch(|| poll_ready(cx)).unwrap_or(Poll::Ready(Ok(())))
    }

    fn call(&mut self, message: M) -> Self::Future {
        // The caller may be a buffer's worker, which every later message needs alive.
        let reply = panics::catch(|| self.run(message)).unwrap_or_else(|panic| {
            let error = M::unbox_error(format!("a layer panicked: {panic}").into());
            Box::pin(std::future::ready(Err(error)))
        });
        reply.map_err(M::box_error)
    }
}

impl<M: Message> Clone for Stack<M> {
    fn clone(&self) -> Self {
        Self {
            run: Arc::clone(&self.run),
            poll_ready: self.poll_ready.clone(),
            may_hold: self.may_hold,
        }
    }
}

impl<M: Message> fmt::Debug for Stack<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stack")
    }
}
