//! One run of a handler under its layers: catching its panics, and timing it.
//!
//! Waiting is not failing. So the timeout stands still while a layer is not ready, and begins anew
//! when a handler that layers have held back starts.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use foldhash::HashMap;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep_until},
};

use super::{RouteId, route::BoundRoute};
use crate::{
    HandlerError,
    panics::{self, SafeDrop},
    settings::after,
    transport::StallKind,
};

/// What an attempt and the layers under it tell each other during one poll.
#[derive(Clone, Copy, Default)]
struct Signals {
    /// Set by the attempt: the handler may no longer start.
    is_barred: bool,
    /// Set by a layer that is not ready.
    is_waiting: bool,
    /// Set when the message has come through the layers.
    has_reached_handler: bool,
}

thread_local! {
    /// Tower's layers pass no context down, and a value in the message would cost an allocation.
    static SIGNALS: Cell<Signals> = Cell::default();
}

/// Tells the attempt that is being polled, if any, that it waits for a layer's readiness.
pub(crate) fn report_waiting() {
    SIGNALS.set(Signals { is_waiting: true, ..SIGNALS.get() });
}

/// Tells the attempt that its handler is about to start. Returns whether it still may.
pub(super) fn report_handler_reached() -> bool {
    let signals = SIGNALS.get();
    SIGNALS.set(Signals { has_reached_handler: true, ..signals });
    !signals.is_barred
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
    is_waiting: bool,
    has_started: bool,
}

impl<T> Attempt<T> {
    /// Makes the work and polls it once.
    pub fn begin(make: impl FnOnce() -> Work<T>, cx: &mut Context<'_>) -> (Self, Poll<Outcome<T>>) {
        let mut attempt = Self { work: SafeDrop(None), is_waiting: false, has_started: false };
        let first_poll = attempt.watch(false, |work| work.insert(make()).poll_unpin(cx));
        (attempt, first_poll)
    }

    fn poll(&mut self, is_barred: bool, cx: &mut Context<'_>) -> Poll<Outcome<T>> {
        if is_barred && self.is_waiting {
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
        SIGNALS.set(Signals { is_barred, ..Signals::default() });
        let polled = panics::catch(|| poll(&mut self.work.0));
        let signals = SIGNALS.take();
        if is_barred && signals.has_reached_handler {
            return Poll::Ready(Outcome::NotStarted);
        }
        self.is_waiting = signals.is_waiting;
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
        let began = Instant::now();
        let mut timer = pin!(sleep_until(after(timeout)));
        // What is left of the timeout, while it stands still.
        let mut time_left = timeout;
        let mut stall = None;
        poll_fn(|cx| {
            let (was_waiting, had_started) = (self.is_waiting, self.has_started);
            let polled = self.poll(!had_started && !may_start(), cx);
            let starts_now = self.has_started && !had_started;
            if starts_now || (was_waiting && !self.is_waiting) {
                if starts_now {
                    time_left = timeout;
                }
                route.passages.record(route.route.id, began);
                timer.as_mut().reset(after(time_left));
                stall = None;
            } else if self.is_waiting && !was_waiting {
                time_left = timer.deadline().saturating_duration_since(Instant::now());
            }
            if polled.is_ready() {
                return polled;
            }
            loop {
                // A handler that uses up the task's budget at each poll must time out too.
                ready!(unconstrained(timer.as_mut()).poll_unpin(cx));
                let is_in_line = route.passages.is_moving(began, timeout);
                if self.is_waiting && !is_in_line {
                    let name = &route.route.name;
                    let why = format_args!("a layer has not been ready for {name} in {timeout:?}");
                    stall = Some(route.stalls.raise(StallKind::Layer, why));
                } else if !self.is_waiting && (self.has_started || !is_in_line) {
                    let why = format!("the handler timed out after {timeout:?}");
                    return Poll::Ready(Outcome::Failed(why.into()));
                }
                timer.as_mut().reset(after(timeout));
            }
        })
        .await
    }
}

/// For each route of an engine, the last message that layers held back and then let through.
///
/// A layer such as a buffer or a semaphore queues messages where its readiness does not show it.
/// From outside that looks like a layer that hangs, except that the line ahead keeps moving.
#[derive(Debug, Default)]
pub(super) struct Passages(Mutex<HashMap<RouteId, Passage>>);

#[derive(Debug)]
struct Passage {
    began: Instant,
    passed: Instant,
}

impl Passages {
    /// Attempts that begin within this time of each other may join a line in either order.
    const SAME_TIME: Duration = Duration::from_secs(1);

    fn record(&self, route: RouteId, began: Instant) {
        self.0.lock().insert(route, Passage { began, passed: Instant::now() });
    }

    /// Whether a message ahead of one that `began` then has come through `within` this time.
    fn is_moving(&self, began: Instant, within: Duration) -> bool {
        let is_proof = |passage: &Passage| {
            passage.began <= began + Self::SAME_TIME && passage.passed.elapsed() <= within
        };
        self.0.lock().values().any(is_proof)
    }
}
