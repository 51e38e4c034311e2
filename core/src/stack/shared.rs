//! One tower service that many tasks call.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
};

use bytes::Bytes;
use futures::{TryFutureExt, task::AtomicWaker};
use parking_lot::Mutex;
use tower::{BoxError, Service};

use super::{Message, Reply};
use crate::engine::TimeoutPause;

/// Tower lets a service take one message each time that it is ready, so messages wait in turn.
pub(super) struct Shared<S> {
    service: Mutex<S>,
    turn: tokio::sync::Mutex<()>,
    waiters: Arc<Waiters>,
    /// Wakes the `waiters`. A service keeps only the last waker that it was given.
    waker: Waker,
}

#[derive(Default)]
struct Waiters {
    /// The message whose turn it is.
    next_message: AtomicWaker,
    layers_above: Mutex<Vec<Waker>>,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.next_message.wake();
        let layers = std::mem::take(&mut *self.layers_above.lock());
        layers.into_iter().for_each(Waker::wake);
    }
}

impl<S: Send + 'static> Shared<S> {
    pub fn new(service: S) -> Arc<Self> {
        let waiters = Arc::<Waiters>::default();
        let waker = Waker::from(Arc::clone(&waiters));
        Arc::new(Self { service: Mutex::new(service), turn: Default::default(), waiters, waker })
    }

    /// A service that is ready takes the message before this returns. So a layer above that has
    /// seen it ready can rely on that, as load shedding does.
    pub fn call<M: Message>(self: &Arc<Self>, message: M) -> Reply<M>
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send>,
    {
        let mut message = Some(message);
        let nobody_waits = self.turn.try_lock().is_ok();
        if nobody_waits && let Poll::Ready(reply) = self.try_call(&mut message) {
            return reply;
        }
        let shared = Arc::clone(self);
        let mut message = scopeguard::guard(message, {
            let shared = Arc::clone(self);
            |message| shared.use_up_readiness(message)
        });
        Box::pin(async move {
            let pause = TimeoutPause::begin();
            let reply = shared.call_in_turn(&mut message).await;
            drop(pause);
            reply.await
        })
    }

    async fn call_in_turn<M: Message>(&self, message: &mut Option<M>) -> Reply<M>
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send>,
    {
        let _turn = self.turn.lock().await;
        poll_fn(|cx| {
            self.waiters.next_message.register(cx.waker());
            self.try_call(message)
        })
        .await
    }

    /// A service that was asked for readiness reserves its capacity until it is called, even a
    /// permit that other services share. So if the last message in line gives up, the service still
    /// gets that message. Its reply is dropped unpolled, so the message goes no further.
    fn use_up_readiness<M: Message>(self: Arc<Self>, mut message: Option<M>)
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send>,
    {
        if message.is_some()
            && self.turn.try_lock().is_ok()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { drop(self.call_in_turn(&mut message).await) });
        }
    }

    /// Passes `message` to the service, if that is ready.
    fn try_call<M: Message>(&self, message: &mut Option<M>) -> Poll<Reply<M>>
    where
        S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send>,
    {
        let unbox = |error: S::Error| M::unbox_error(error.into());
        let mut service = self.service.lock();
        if let Err(error) = ready!(service.poll_ready(&mut Context::from_waker(&self.waker))) {
            return Poll::Ready(Box::pin(std::future::ready(Err(unbox(error)))));
        }
        match message.take() {
            Some(message) => Poll::Ready(Box::pin(service.call(message).map_err(unbox))),
            None => Poll::Pending,
        }
    }

    pub fn poll_ready<M>(&self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>
    where
        S: Service<M, Error: Into<BoxError>>,
    {
        let poll = || {
            let own = &mut Context::from_waker(&self.waker);
            self.service.lock().poll_ready(own).map_err(Into::into)
        };
        if let ready @ Poll::Ready(_) = poll() {
            return ready;
        }
        let mut layers = self.waiters.layers_above.lock();
        if !layers.iter().any(|layer| layer.will_wake(cx.waker())) {
            layers.push(cx.waker().clone());
        }
        drop(layers);
        // It may have become ready before the waker was in the list.
        poll()
    }
}
