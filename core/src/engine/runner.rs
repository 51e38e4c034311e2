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

/// Decides whether a route's handler is polled by the dispatcher itself.
///
/// A task costs more than a small handler does, but a handler that computes needs the other cores.
/// So each run earns an allowance and spends the time that it computed, and a route in debt gets
/// tasks. A route starts in debt, and the tolerance covers a thread being preempted.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    debt: Duration,
}

impl Pace {
    const ALLOWANCE: Duration = Duration::from_micros(10);
    const TOLERANCE: Duration = Duration::from_millis(5);

    pub fn new() -> Self {
        Self { debt: Self::TOLERANCE + 16 * Self::ALLOWANCE }
    }

    pub fn record(&mut self, computed: Duration) {
        let debt = (self.debt + computed).saturating_sub(Self::ALLOWANCE);
        self.debt = debt.min(Duration::from_secs(1));
    }
}

/// The end of a task. `result` is `None` if it was cancelled.
pub(super) struct Report<T> {
    pub token: usize,
    pub result: Option<T>,
}

/// The end of a handler's run.
pub(super) struct Ran {
    pub outcome: Outcome<Bytes>,
    /// How long its first poll took, if it had that in its own task.
    pub computed: Option<Duration>,
    pub took: Duration,
}

pub(super) enum Started {
    Ended(Ran),
    Running(Task),
}

pub(super) struct Runner<T> {
    pub stack: Stack<Inbound>,
    supervisor: Supervisor,
    reports: mpsc::UnboundedSender<Report<T>>,
}

impl<T: From<Ran> + Send + Sync + 'static> Runner<T> {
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
        pace: &mut Pace,
        now: &mut Instant,
    ) -> Started {
        let delay = ReportDelay::attach(&mut message);
        if pace.debt >= Pace::TOLERANCE {
            let work = run(self.stack.clone(), message, lease.clone());
            let task = self.spawn_run(token, delay, work);
            *now = Instant::now();
            return Started::Running(task);
        }
        let deadline = message.envelope().deadline;
        let (attempt, first_poll) =
            Attempt::begin(|| self.stack.run(message), &mut Context::from_waker(Waker::noop()));
        let before = std::mem::replace(now, Instant::now());
        let took = *now - before;
        pace.record(took);
        if let Poll::Ready(outcome) = first_poll {
            return Started::Ended(Ran { outcome, computed: None, took });
        }
        let rest = finish(attempt, Arc::clone(route), lease.clone(), deadline);
        let work = rest.map(move |outcome| Ran { outcome, computed: None, took: before.elapsed() });
        Started::Running(self.spawn_run(token, delay, work))
    }

    /// A run catches every panic of its own, so it needs no supervisor.
    fn spawn_run(
        &self,
        token: usize,
        delay: Option<ReportDelay>,
        work: impl Future<Output = Ran> + Send + 'static,
    ) -> Task {
        let reporter = Reporter { token, result: None, delay, reports: self.reports.clone() };
        AbortOnDropHandle::new(tokio::spawn(report(work.map(T::from), reporter)))
    }

    /// Runs `work` as a task that is reported exactly once, after `work` has been dropped.
    pub fn spawn(
        &self,
        token: usize,
        delay: Option<ReportDelay>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task {
        let reporter = Reporter { token, result: None, delay, reports: self.reports.clone() };
        let task = self.supervisor.watch("a write to the broker", report(work, reporter));
        AbortOnDropHandle::new(tokio::spawn(task))
    }
}

struct Reporter<T: Send + Sync + 'static> {
    token: usize,
    result: Option<T>,
    delay: Option<ReportDelay>,
    reports: mpsc::UnboundedSender<Report<T>>,
}

/// `work` comes first so that it is dropped first, also in a task that is cancelled unpolled.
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
/// A report passes the event's key on. A batch that has the event holds a clone, since its handler
/// may still be at work on another thread when the event's own run is cancelled.
pub(super) struct ReportDelay(Arc<Held>);

type Held = OnceLock<Box<dyn Send + Sync>>;

impl ReportDelay {
    /// Makes one for a message whose handler takes batches.
    pub fn attach(message: &mut Inbound) -> Option<Self> {
        message.route().settings.batch?;
        let held = Arc::default();
        message.insert_extension::<Weak<Held>>(Arc::downgrade(&held));
        Some(Self(held))
    }

    /// A clone of the one that was attached, unless the run has been reported.
    pub fn of(message: &Inbound) -> Option<Self> {
        message.extension::<Weak<Held>>()?.upgrade().map(Self)
    }
}

/// Runs a handler from start to end.
pub(super) async fn run(stack: Stack<Inbound>, message: Inbound, lease: Lease) -> Ran {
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
    let computed = Some(took);
    match first_poll {
        Poll::Ready(outcome) => Ran { outcome, computed, took },
        Poll::Pending => {
            let outcome = finish(attempt, route, lease, deadline).await;
            Ran { outcome, computed, took: before.elapsed() }
        }
    }
}

/// `deadline` is when a request's caller gives up.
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
