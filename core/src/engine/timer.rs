//! The timeout of one attempt.
//!
//! Waiting is not failing. So the timeout stands still while a layer is not ready, and begins anew
//! when a handler that layers have held back starts.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, Sleep},
};

use super::route::BoundRoute;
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
        self.route.layer_exits.record(self.began);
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
            let (exits, now) = (&route.layer_exits, Instant::now());
            let moved_at = exits.last_ahead_of(self.began).unwrap_or(self.began).max(self.began);
            let still_for = now.saturating_duration_since(moved_at);
            let mut next_look = timeout;
            if !is_waiting {
                // The message is in its handler, or in a queue of a layer's own.
                let patience = exits.longest_standstill().saturating_sub(still_for);
                if has_started || patience.is_zero() {
                    return Poll::Ready(());
                }
                next_look = next_look.min(patience);
            }
            if still_for >= timeout {
                let name = &route.route.name;
                let why = format_args!("a layer has not been ready for {name} in {timeout:?}");
                self.stall = Some(route.stalls.raise(StallKind::Layer, why));
            } else {
                self.stall = None;
            }
            self.sleep.as_mut().reset(after(next_look));
        }
    }
}

/// The messages of one engine that layers held back and then let through.
///
/// A layer such as a buffer or a semaphore queues messages where its readiness does not show it.
/// From outside that looks like a layer that hangs, except that the queue ahead keeps moving.
#[derive(Debug, Default)]
pub(super) struct LayerExits {
    /// Each began later and passed later than the one before. No other exit could change an answer.
    exits: Mutex<VecDeque<LayerExit>>,
    longest_run: Mutex<Duration>,
}

#[derive(Debug)]
struct LayerExit {
    began: Instant,
    passed: Instant,
}

impl LayerExits {
    /// Attempts that begin within this time of each other may join a queue in either order.
    const SAME_TIME: Duration = Duration::from_secs(1);
    /// Exits that began at the same time share an entry, so this covers over an hour.
    const MOST_EXITS: usize = 4096;

    /// Takes into account a route whose runs may keep a layer's permit for this long.
    pub fn allow_for(&self, run: Duration) {
        let mut longest = self.longest_run.lock();
        *longest = run.max(*longest);
    }

    /// A queue that stands still for longer than any handler may run has hung.
    fn longest_standstill(&self) -> Duration {
        self.longest_run.lock().saturating_add(Self::SAME_TIME)
    }

    fn record(&self, began: Instant) {
        let (mut exits, passed) = (self.exits.lock(), Instant::now());
        while exits.pop_back_if(|later| later.began > began).is_some() {}
        match exits.back_mut() {
            Some(last) if began < last.began + Self::SAME_TIME => last.passed = passed,
            _ => exits.push_back(LayerExit { began, passed }),
        }
        if exits.len() > Self::MOST_EXITS {
            exits.pop_front();
        }
    }

    /// When a message that was ahead of an attempt that `began` then last left the layers.
    fn last_ahead_of(&self, began: Instant) -> Option<Instant> {
        let exits = self.exits.lock();
        let ahead = exits.partition_point(|exit| exit.began <= began + Self::SAME_TIME);
        exits.range(..ahead).next_back().map(|exit| exit.passed)
    }
}
