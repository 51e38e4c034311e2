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
const MAX_TIMEOUTS: u32 = 100;

pub(super) struct AttemptTimer<'a> {
    route: &'a BoundRoute,
    timeout: Duration,
    began: Instant,
    /// When the handler started, if that was later.
    started: Instant,
    /// This ends at the timeout. During a pause it only tells when to look for a stall.
    sleep: Pin<&'a mut Sleep>,
    /// What was left of the timeout when the present pause began.
    time_left: Duration,
    stall: Option<StallGuard>,
}

impl<'a> AttemptTimer<'a> {
    /// `sleep` must end after `timeout`.
    pub fn new(route: &'a BoundRoute, timeout: Duration, sleep: Pin<&'a mut Sleep>) -> Self {
        let began = Instant::now();
        Self { route, timeout, began, started: began, sleep, time_left: timeout, stall: None }
    }

    /// Gives the handler its whole timeout, when it starts after layers have held its message back.
    pub fn restart(&mut self) {
        (self.started, self.time_left) = (Instant::now(), self.timeout);
        self.resume();
    }

    /// Stops the timeout when a wait for a layer begins.
    pub fn pause(&mut self) {
        self.time_left = self.sleep.deadline().saturating_duration_since(Instant::now());
    }

    /// Lets the timeout run again when a wait for a layer has ended.
    pub fn resume(&mut self) {
        self.route.layer_exits.record(self.route.route.id, self.began);
        self.sleep.as_mut().reset(after(self.time_left));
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
            && self.started.elapsed() >= timeout.saturating_mul(MAX_TIMEOUTS)
        {
            return Poll::Ready(());
        }
        loop {
            // A handler that uses up the task's budget at each poll must time out too.
            ready!(unconstrained(self.sleep.as_mut()).poll_unpin(cx));
            let queue_is_moving = route.layer_exits.is_moving(self.began, timeout);
            if !is_waiting && (has_started || !queue_is_moving) {
                return Poll::Ready(());
            }
            if is_waiting && !queue_is_moving {
                let name = &route.route.name;
                let why = format_args!("a layer has not been ready for {name} in {timeout:?}");
                self.stall = Some(route.stalls.raise(StallKind::Layer, why));
            }
            self.sleep.as_mut().reset(after(timeout));
        }
    }
}

/// For each route of an engine, the last message that layers held back and then let through.
///
/// A layer such as a buffer or a semaphore queues messages where its readiness does not show it.
/// From outside that looks like a layer that hangs, except that the queue ahead keeps moving.
#[derive(Debug, Default)]
pub(super) struct LayerExits(Mutex<HashMap<RouteId, LayerExit>>);

#[derive(Debug)]
struct LayerExit {
    began: Instant,
    passed: Instant,
}

impl LayerExits {
    /// Attempts that begin within this time of each other may join a queue in either order.
    const SAME_TIME: Duration = Duration::from_secs(1);

    fn record(&self, route: RouteId, began: Instant) {
        self.0.lock().insert(route, LayerExit { began, passed: Instant::now() });
    }

    /// Whether a message that was ahead of an attempt that `began` then has left the layers recently,
    /// that is, `within` this time.
    fn is_moving(&self, began: Instant, within: Duration) -> bool {
        let is_ahead = |exit: &LayerExit| {
            exit.began <= began + Self::SAME_TIME && exit.passed.elapsed() <= within
        };
        self.0.lock().values().any(is_ahead)
    }
}
