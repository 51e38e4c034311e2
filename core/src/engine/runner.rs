//! Runs handlers: in place when they are quick, as tasks otherwise, and never past their timeout.

use std::{
    any::Any,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::Inbound;
use crate::{
    HandlerError, Stack,
    transport::{Lease, panic_text},
};

pub(super) type Outcome = Result<Bytes, HandlerError>;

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
    pub outcome: Outcome,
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
    reports: mpsc::UnboundedSender<Report<T>>,
}

impl<T: From<Ran> + Send + 'static> Runner<T> {
    pub fn new(stack: Stack<Inbound>) -> (Self, mpsc::UnboundedReceiver<Report<T>>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        (Self { stack, reports }, receiver)
    }

    /// Starts the handler. `now` is the present, and is moved on by the time that this took.
    pub fn start(
        &self,
        token: usize,
        message: Inbound,
        lease: &Lease,
        pace: &mut Pace,
        now: &mut Instant,
    ) -> Started {
        if pace.debt >= Pace::TOLERANCE {
            let task =
                self.spawn(token, run(self.stack.clone(), message, lease.clone()).map(T::from));
            *now = Instant::now();
            return Started::Running(task);
        }
        let timeout = message.timeout();
        let (handler, first_poll) =
            poll_first(&self.stack, message, &mut Context::from_waker(Waker::noop()));
        let before = std::mem::replace(now, Instant::now());
        let took = *now - before;
        pace.record(took);
        match first_poll {
            Poll::Ready(outcome) => Started::Ended(Ran { outcome, computed: None, took }),
            Poll::Pending => Started::Running(self.spawn(
                token,
                finish(handler, timeout).map(move |outcome| {
                    Ran { outcome, computed: None, took: before.elapsed() }.into()
                }),
            )),
        }
    }

    /// Runs `work` as a task that is reported exactly once, after `work` has been dropped.
    pub fn spawn(&self, token: usize, work: impl Future<Output = T> + Send + 'static) -> Task {
        let reporter = Reporter { token, result: None, reports: self.reports.clone() };
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut reporter = reporter;
            reporter.result = Some(work.await);
        }))
    }
}

struct Reporter<T> {
    token: usize,
    result: Option<T>,
    reports: mpsc::UnboundedSender<Report<T>>,
}

impl<T> Drop for Reporter<T> {
    fn drop(&mut self) {
        let _ = self.reports.send(Report { token: self.token, result: self.result.take() });
    }
}

type Handler = BoxFuture<'static, Outcome>;

/// Runs a handler from start to end.
pub(super) async fn run(stack: Stack<Inbound>, message: Inbound, lease: Lease) -> Ran {
    let timeout = message.timeout();
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let before = Instant::now();
    // The process may have been frozen since this task was spawned.
    if lease.is_lost(before) {
        // The dispatcher's sweep cancels it.
        return std::future::pending().await;
    }
    let (handler, first_poll) = poll_first(&stack, message, &mut Context::from_waker(&waker));
    let took = before.elapsed();
    let computed = Some(took);
    match first_poll {
        Poll::Ready(outcome) => Ran { outcome, computed, took },
        Poll::Pending => {
            let outcome = finish(handler, timeout).await;
            Ran { outcome, computed, took: before.elapsed() }
        }
    }
}

fn poll_first(
    stack: &Stack<Inbound>,
    message: Inbound,
    cx: &mut Context<'_>,
) -> (Handler, Poll<Outcome>) {
    catch_unwind(AssertUnwindSafe(|| {
        let mut handler = stack.run(message);
        let first_poll = handler.poll_unpin(cx);
        (handler, first_poll)
    }))
    .unwrap_or_else(|panic| (Box::pin(std::future::pending()), Poll::Ready(Err(panicked(&*panic)))))
}

pub(super) async fn finish<T>(
    handler: impl Future<Output = Result<T, HandlerError>>,
    timeout: Duration,
) -> Result<T, HandlerError> {
    match tokio::time::timeout(timeout, AssertUnwindSafe(handler).catch_unwind()).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(panic)) => Err(panicked(&*panic)),
        Err(_) => Err(format!("the handler timed out after {timeout:?}").into()),
    }
}

fn panicked(panic: &(dyn Any + Send)) -> HandlerError {
    format!("the handler panicked: {}", panic_text(panic)).into()
}
