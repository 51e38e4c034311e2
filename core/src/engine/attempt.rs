//! One run of a handler under its layers: catching its panics, and telling waiting from working.

use std::{
    cell::RefCell,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::time::sleep_until;

use super::{route::BoundRoute, timer::AttemptTimer};
use crate::{
    HandlerError,
    panics::{self, SafeDrop},
    settings::after,
};

/// What an attempt and the layers under it tell each other during one poll.
#[derive(Default)]
struct PollState {
    /// The attempt sets this when the handler may no longer start.
    is_too_late: bool,
    /// The service under the layers sets this when the message reaches it.
    has_reached_handler: bool,
    /// Each [`TimeoutPause`] of the attempt holds a clone of this, so its reference count counts them.
    pauses: Option<Arc<()>>,
}

thread_local! {
    /// Tower's layers pass no context down, and a value in the message would cost an allocation.
    /// It is `None` unless an attempt is being polled.
    static POLL_STATE: RefCell<Option<PollState>> = const { RefCell::new(None) };
}

/// While this lives, the timeout of the attempt that made it stands still.
#[derive(Debug)]
pub(crate) struct TimeoutPause {
    _counted: Option<Arc<()>>,
}

impl TimeoutPause {
    /// Pauses the timeout of the attempt that is being polled, if there is one.
    pub fn begin() -> Self {
        let count = |state: &mut PollState| Arc::clone(state.pauses.get_or_insert_default());
        Self { _counted: POLL_STATE.with_borrow_mut(|state| state.as_mut().map(count)) }
    }
}

/// Tells the attempt that its handler is about to start. Returns whether it still may.
pub(super) fn report_handler_reached() -> bool {
    POLL_STATE.with_borrow_mut(|state| {
        let Some(state) = state else { return true };
        state.has_reached_handler = true;
        !state.is_too_late
    })
}

/// How an attempt ended.
pub(super) enum Outcome<T> {
    Succeeded(T),
    Failed(HandlerError),
    /// Layers held the message back until its handler could no longer start.
    NotStarted,
}

type Work<T> = BoxFuture<'static, Result<T, HandlerError>>;

pub(super) struct Attempt<T> {
    work: SafeDrop<Work<T>>,
    pauses: Option<Arc<()>>,
    has_started: bool,
}

impl<T> Attempt<T> {
    /// Makes the work and polls it once.
    pub fn begin(make: impl FnOnce() -> Work<T>, cx: &mut Context<'_>) -> (Self, Poll<Outcome<T>>) {
        let mut attempt = Self { work: SafeDrop(None), pauses: None, has_started: false };
        let first_poll = attempt.poll_observed(false, |work| work.insert(make()).poll_unpin(cx));
        (attempt, first_poll)
    }

    /// How many [`TimeoutPause`]s the work holds now.
    fn pauses(&self) -> usize {
        self.pauses.as_ref().map_or(0, |pauses| Arc::strong_count(pauses) - 1)
    }

    fn poll(&mut self, is_too_late: bool, cx: &mut Context<'_>) -> Poll<Outcome<T>> {
        if is_too_late && self.pauses() > 0 {
            return Poll::Ready(Outcome::NotStarted);
        }
        self.poll_observed(is_too_late, |work| {
            work.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx))
        })
    }

    /// Runs one poll of the user's code, and records what the layers report during it.
    fn poll_observed(
        &mut self,
        is_too_late: bool,
        poll: impl FnOnce(&mut Option<Work<T>>) -> Poll<Result<T, HandlerError>>,
    ) -> Poll<Outcome<T>> {
        let pauses = self.pauses.take();
        POLL_STATE.set(Some(PollState { is_too_late, has_reached_handler: false, pauses }));
        let polled = panics::catch(|| poll(&mut self.work.0));
        let state = POLL_STATE.take().unwrap_or_default();
        if is_too_late && state.has_reached_handler {
            return Poll::Ready(Outcome::NotStarted);
        }
        self.pauses = state.pauses;
        self.has_started |= state.has_reached_handler;
        match polled {
            Ok(polled) => {
                polled.map(|result| result.map_or_else(Outcome::Failed, Outcome::Succeeded))
            }
            Err(panic) => {
                Poll::Ready(Outcome::Failed(format!("the handler panicked: {panic}").into()))
            }
        }
    }

    /// Polls the work until it ends or has used up `timeout`.
    pub async fn finish(
        mut self,
        route: &BoundRoute,
        timeout: Duration,
        may_start: impl Fn() -> bool,
    ) -> Outcome<T> {
        let sleep = pin!(sleep_until(after(timeout)));
        let mut timer = AttemptTimer::new(route, timeout, sleep);
        let mut swept = pin!(route.swept.notified());
        poll_fn(|cx| {
            let (pauses_before, had_started) = (self.pauses(), self.has_started);
            // A message that layers hold back is asked again after each sweep whether it may start.
            while !had_started && swept.as_mut().poll(cx).is_ready() {
                swept.set(route.swept.notified());
            }
            let polled = self.poll(!had_started && !may_start(), cx);
            if self.has_started && !had_started {
                timer.restart();
            }
            if polled.is_ready() {
                return polled;
            }
            match (pauses_before, self.pauses()) {
                (0, 1..) => timer.pause(),
                (before, now) if now < before => timer.resume(),
                _ => {}
            }
            ready!(timer.poll_timeout(self.has_started, self.pauses() > 0, cx));
            Poll::Ready(Outcome::Failed(format!("the handler timed out after {timeout:?}").into()))
        })
        .await
    }
}
