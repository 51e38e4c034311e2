//! Runs handlers: in place when they are quick, as tasks otherwise, and never past their timeout.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Inbound,
    attempt::{Attempt, Outcome},
    route::BoundRoute,
};
use crate::{
    Stack,
    transport::{Lease, Supervisor},
};

/// A task that is cancelled when this is dropped.
pub(super) type Task = AbortOnDropHandle<()>;

/// How often a dispatcher with running handlers looks for leases that have run out.
pub(super) const LEASE_CHECK: Duration = Duration::from_millis(100);

/// How long a dispatcher works before it lets other tasks have the thread.
pub(super) const TIME_SLICE: Duration = Duration::from_micros(250);

/// Decides whether the dispatcher polls a route's handler itself, or spawns a task for it.
///
/// A task costs more than a small handler does, but a handler that computes for long needs the other
/// cores. So each run has a budget. Runs that exceed it add to the route's overrun, and runs that
/// stay below it reduce that. A route with a large overrun gets tasks.
#[derive(Clone, Copy)]
pub(super) struct InlineBudget {
    overrun: Duration,
}

impl InlineBudget {
    const PER_RUN: Duration = Duration::from_micros(10);
    /// A quick handler can overrun by this much when its thread is preempted.
    const TOLERANCE: Duration = Duration::from_millis(5);

    /// A new route gets tasks until some of its runs have proved quick.
    pub fn new() -> Self {
        Self { overrun: Self::TOLERANCE + 16 * Self::PER_RUN }
    }

    pub fn record(&mut self, first_poll_time: Duration) {
        let overrun = (self.overrun + first_poll_time).saturating_sub(Self::PER_RUN);
        self.overrun = overrun.min(Duration::from_secs(1));
    }

    fn is_exceeded(&self) -> bool {
        self.overrun >= Self::TOLERANCE
    }
}

/// Tells the dispatcher that the task which it started with `token` has ended. `result` is `None` if
/// the task was cancelled.
pub(super) struct Report<T> {
    pub token: usize,
    pub result: Option<T>,
}

/// How one run of a handler ended.
pub(super) struct RunResult {
    pub outcome: Outcome<Bytes>,
    /// This is `None` if the dispatcher made the first poll, since it has then recorded the time.
    pub first_poll_time: Option<Duration>,
    pub took: Duration,
}

pub(super) enum Started {
    Ended(RunResult),
    Running(Task),
}

pub(super) struct Runner<T> {
    pub stack: Stack<Inbound>,
    supervisor: Supervisor,
    reports: mpsc::UnboundedSender<Report<T>>,
}

impl<T: From<RunResult> + Send + Sync + 'static> Runner<T> {
    pub fn new(
        stack: Stack<Inbound>,
        supervisor: Supervisor,
    ) -> (Self, mpsc::UnboundedReceiver<Report<T>>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        (Self { stack, supervisor, reports }, receiver)
    }

    /// Starts the handler. `now` is the present, and is moved on by the time that this took.
    pub fn start(
        &self,
        token: usize,
        route: &Arc<BoundRoute>,
        mut message: Inbound,
        lease: &Lease,
        inline_budget: &mut InlineBudget,
        now: &mut Instant,
    ) -> Started {
        let delay = ReportDelay::attach(&mut message);
        if inline_budget.is_exceeded() {
            let work = run(self.stack.clone(), message, lease.clone());
            let task = spawn(report(work.map(T::from), self.reporter(token, delay)));
            *now = Instant::now();
            return Started::Running(task);
        }
        let deadline = message.envelope().deadline;
        let (attempt, first_poll) =
            Attempt::begin(|| self.stack.run(message), &mut Context::from_waker(Waker::noop()));
        let before = std::mem::replace(now, Instant::now());
        let took = *now - before;
        inline_budget.record(took);
        if let Poll::Ready(outcome) = first_poll {
            return Started::Ended(RunResult { outcome, first_poll_time: None, took });
        }
        let rest = finish(attempt, Arc::clone(route), lease.clone(), deadline);
        let work = rest.map(move |outcome| RunResult {
            outcome,
            first_poll_time: None,
            took: before.elapsed(),
        });
        Started::Running(spawn(report(work.map(T::from), self.reporter(token, delay))))
    }

    /// Runs `work`, which talks to the broker, as a task whose panic stops the app.
    ///
    /// A handler's task needs no supervisor, since an [`Attempt`] catches its panics.
    pub fn spawn_supervised(
        &self,
        token: usize,
        delay: Option<ReportDelay>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task {
        let work = report(work, self.reporter(token, delay));
        spawn(self.supervisor.watch("a write to the broker", work))
    }

    fn reporter(&self, token: usize, delay: Option<ReportDelay>) -> Reporter<T> {
        Reporter { token, result: None, delay, reports: self.reports.clone() }
    }
}

fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Task {
    AbortOnDropHandle::new(tokio::spawn(work))
}

/// Sends a task's [`Report`] when it is dropped, so that a cancelled task is reported too.
struct Reporter<T: Send + Sync + 'static> {
    token: usize,
    result: Option<T>,
    delay: Option<ReportDelay>,
    reports: mpsc::UnboundedSender<Report<T>>,
}

/// Runs `work` and reports it exactly once, after it has been dropped.
///
/// `work` is the first parameter, which keeps that order when a task is cancelled before its first poll.
async fn report<T: Send + Sync>(work: impl Future<Output = T>, mut reporter: Reporter<T>) {
    reporter.result = Some(work.await);
}

impl<T: Send + Sync + 'static> Drop for Reporter<T> {
    fn drop(&mut self) {
        let (token, result) = (self.token, self.result.take());
        if let Some(ReportDelay(held)) = self.delay.take() {
            let later = Self { token, result, delay: None, reports: self.reports.clone() };
            let _ = held.set(Box::new(later));
        } else {
            let _ = self.reports.send(Report { token, result });
        }
    }
}

/// Keeps the report of a run back until every clone of this is dropped.
///
/// A report lets the next event of the same key start. So a batch holds a clone for each of its
/// events, since its handler may still be at work on another thread when an event's run is cancelled.
pub(super) struct ReportDelay(Arc<DelayedReporter>);

/// The [`Reporter`] of a run that has ended is kept here, and reports when this is dropped.
type DelayedReporter = OnceLock<Box<dyn Send + Sync>>;

impl ReportDelay {
    /// Makes one for a message whose handler takes batches.
    pub fn attach(message: &mut Inbound) -> Option<Self> {
        message.route().settings.batch?;
        let held = Arc::default();
        message.insert_extension::<Weak<DelayedReporter>>(Arc::downgrade(&held));
        Some(Self(held))
    }

    /// Gives a clone of the delay that is attached to `message`, unless its run has been reported.
    pub fn of(message: &Inbound) -> Option<Self> {
        message.extension::<Weak<DelayedReporter>>()?.upgrade().map(Self)
    }
}

/// Runs a handler from start to end.
pub(super) async fn run(stack: Stack<Inbound>, message: Inbound, lease: Lease) -> RunResult {
    let (route, deadline) = (Arc::clone(message.bound_route()), message.envelope().deadline);
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let before = Instant::now();
    // The process may have been frozen since this task was spawned.
    if lease.is_lost(before) {
        // The dispatcher's sweep cancels it.
        return std::future::pending().await;
    }
    let (attempt, first_poll) =
        Attempt::begin(|| stack.run(message), &mut Context::from_waker(&waker));
    let took = before.elapsed();
    let first_poll_time = Some(took);
    match first_poll {
        Poll::Ready(outcome) => RunResult { outcome, first_poll_time, took },
        Poll::Pending => {
            let outcome = finish(attempt, route, lease, deadline).await;
            RunResult { outcome, first_poll_time, took: before.elapsed() }
        }
    }
}

/// Runs an attempt to its end after its first poll. `deadline` is when a request's caller gives up.
async fn finish(
    attempt: Attempt<Bytes>,
    route: Arc<BoundRoute>,
    lease: Lease,
    deadline: Option<Instant>,
) -> Outcome<Bytes> {
    let may_start = || {
        let now = Instant::now();
        let is_awaited = deadline.is_none_or(|deadline| now < deadline);
        is_awaited && lease.is_held(now) && !route.stopping.is_cancelled()
    };
    attempt.finish(&route, route.run_timeout(), may_start).await
}
