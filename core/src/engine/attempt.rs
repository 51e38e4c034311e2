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

use super::{clock::Clock, route::BoundRoute};
use crate::{
    HandlerError,
    panics::{self, SafeDrop},
    settings::after,
};

/// What an attempt and the layers under it tell each other during one poll.
#[derive(Default)]
struct Signals {
    /// Set by the attempt: the handler may no longer start.
    is_barred: bool,
    /// Set when the message has come through the layers.
    has_reached_handler: bool,
    /// The attempt's count of its [`Wait`]s, which the first of them makes.
    waits: Option<Arc<()>>,
}

thread_local! {
    /// Tower's layers pass no context down, and a value in the message would cost an allocation.
    /// It is `None` unless an attempt is being polled.
    static SIGNALS: RefCell<Option<Signals>> = const { RefCell::new(None) };
}

/// While this lives, the timeout of the attempt that made it stands still.
pub(crate) struct Wait {
    _counted: Option<Arc<()>>,
}

impl Wait {
    /// Begins a wait of the attempt that is being polled, if there is one.
    pub fn begin() -> Self {
        let count = |signals: &mut Signals| Arc::clone(signals.waits.get_or_insert_default());
        Self { _counted: SIGNALS.with_borrow_mut(|signals| signals.as_mut().map(count)) }
    }
}

/// Tells the attempt that its handler is about to start. Returns whether it still may.
pub(super) fn report_handler_reached() -> bool {
    SIGNALS.with_borrow_mut(|signals| {
        let Some(signals) = signals else { return true };
        signals.has_reached_handler = true;
        !signals.is_barred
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
    waits: Option<Arc<()>>,
    has_started: bool,
}

impl<T> Attempt<T> {
    /// Makes the work and polls it once.
    pub fn begin(make: impl FnOnce() -> Work<T>, cx: &mut Context<'_>) -> (Self, Poll<Outcome<T>>) {
        let mut attempt = Self { work: SafeDrop(None), waits: None, has_started: false };
        let first_poll = attempt.watch(false, |work| work.insert(make()).poll_unpin(cx));
        (attempt, first_poll)
    }

    /// How many things in the work wait for a layer now.
    fn waits(&self) -> usize {
        self.waits.as_ref().map_or(0, |waits| Arc::strong_count(waits) - 1)
    }

    fn poll(&mut self, is_barred: bool, cx: &mut Context<'_>) -> Poll<Outcome<T>> {
        if is_barred && self.waits() > 0 {
            return Poll::Ready(Outcome::NotStarted);
        }
        self.watch(is_barred, |work| work.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(cx)))
    }

    /// Runs one poll of the user's code, and takes note of what the layers signal meanwhile.
    fn watch(
        &mut self,
        is_barred: bool,
        poll: impl FnOnce(&mut Option<Work<T>>) -> Poll<Result<T, HandlerError>>,
    ) -> Poll<Outcome<T>> {
        let waits = self.waits.take();
        SIGNALS.set(Some(Signals { is_barred, has_reached_handler: false, waits }));
        let polled = panics::catch(|| poll(&mut self.work.0));
        let signals = SIGNALS.take().unwrap_or_default();
        if is_barred && signals.has_reached_handler {
            return Poll::Ready(Outcome::NotStarted);
        }
        self.waits = signals.waits;
        self.has_started |= signals.has_reached_handler;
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
        let timer = pin!(sleep_until(after(timeout)));
        let mut clock = Clock::new(route, timeout, timer);
        let mut swept = pin!(route.swept.notified());
        poll_fn(|cx| {
            let (waits_before, had_started) = (self.waits(), self.has_started);
            // A message that layers hold back is asked again after each sweep whether it may start.
            while !had_started && swept.as_mut().poll(cx).is_ready() {
                swept.set(route.swept.notified());
            }
            let polled = self.poll(!had_started && !may_start(), cx);
            if self.has_started && !had_started {
                clock.start_anew();
            }
            if polled.is_ready() {
                return polled;
            }
            match (waits_before, self.waits()) {
                (0, 1..) => clock.pause(),
                (before, now) if now < before => clock.pass_layer(),
                _ => {}
            }
            ready!(clock.poll_timeout(self.has_started, self.waits() > 0, cx));
            Poll::Ready(Outcome::Failed(format!("the handler timed out after {timeout:?}").into()))
        })
        .await
    }
}
