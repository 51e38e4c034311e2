//! The timeout of one attempt.
//!
//! Waiting is not failing. So the timeout stands still while a layer is not ready, and begins anew
//! when a handler that layers have held back starts.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use foldhash::HashMap;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, Sleep},
};

use super::{RouteId, route::BoundRoute};
use crate::{
    settings::after,
    transport::{StallGuard, StallKind},
};

/// A handler that never stops waiting for outbound layers ends after this many of its timeouts.
const MOST_TIMEOUTS: u32 = 100;

pub(super) struct Clock<'a> {
    route: &'a BoundRoute,
    timeout: Duration,
    began: Instant,
    /// When the handler started, if that was later.
    started: Instant,
    /// Ends at the timeout. During a wait it only tells when to look for a stall.
    timer: Pin<&'a mut Sleep>,
    /// What was left of the timeout when the present wait began.
    time_left: Duration,
    stall: Option<StallGuard>,
}

impl<'a> Clock<'a> {
    /// `timer` must end after `timeout`.
    pub fn new(route: &'a BoundRoute, timeout: Duration, timer: Pin<&'a mut Sleep>) -> Self {
        let began = Instant::now();
        Self { route, timeout, began, started: began, timer, time_left: timeout, stall: None }
    }

    /// The handler starts, after layers have held its message back.
    pub fn start_anew(&mut self) {
        (self.started, self.time_left) = (Instant::now(), self.timeout);
        self.pass_layer();
    }

    /// A wait for a layer begins.
    pub fn pause(&mut self) {
        self.time_left = self.timer.deadline().saturating_duration_since(Instant::now());
    }

    /// A wait for a layer has ended.
    pub fn pass_layer(&mut self) {
        self.route.passages.record(self.route.route.id, self.began);
        self.timer.as_mut().reset(after(self.time_left));
        self.stall = None;
    }

    /// Is ready once the attempt has timed out.
    pub fn poll_timeout(
        &mut self,
        has_started: bool,
        is_waiting: bool,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Self { route, timeout, .. } = *self;
        if has_started
            && is_waiting
            && self.started.elapsed() >= timeout.saturating_mul(MOST_TIMEOUTS)
        {
            return Poll::Ready(());
        }
        loop {
            // A handler that uses up the task's budget at each poll must time out too.
            ready!(unconstrained(self.timer.as_mut()).poll_unpin(cx));
            let is_in_line = route.passages.is_moving(self.began, timeout);
            if !is_waiting && (has_started || !is_in_line) {
                return Poll::Ready(());
            }
            if is_waiting && !is_in_line {
                let name = &route.route.name;
                let why = format_args!("a layer has not been ready for {name} in {timeout:?}");
                self.stall = Some(route.stalls.raise(StallKind::Layer, why));
            }
            self.timer.as_mut().reset(after(timeout));
        }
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
