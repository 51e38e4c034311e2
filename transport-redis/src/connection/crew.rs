//! Loops that share one task.
//!
//! A call passes through two writers, two readers and their connections. As tasks of their own they
//! often become ready in pairs, and tokio then wakes another thread, which costs more than their work.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// How often the members are polled before other tasks get the thread.
const ROUNDS: usize = 16;

pub(crate) struct Crew {
    recruits: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    task: AbortOnDropHandle<()>,
}

impl Crew {
    pub fn start() -> Self {
        let (recruits, arrivals) = mpsc::unbounded_channel();
        Self { recruits, task: AbortOnDropHandle::new(tokio::spawn(work(arrivals))) }
    }

    /// Runs `member` until it ends or the crew is dismissed.
    pub fn add(&self, member: impl Future<Output = ()> + Send + 'static) {
        let _ = self.recruits.send(Box::pin(member));
    }

    pub fn dismiss(&self) {
        self.task.abort();
    }
}

/// Notes a wake that comes while the task runs. Told of it, tokio would wake another thread.
#[derive(Default)]
struct Alarm {
    has_rung: AtomicBool,
    is_running: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        if !self.is_running.load(SeqCst) {
            self.task.wake();
        }
    }
}

async fn work(mut arrivals: mpsc::UnboundedReceiver<BoxFuture<'static, ()>>) {
    let alarm = Arc::<Alarm>::default();
    let waker = Waker::from(Arc::clone(&alarm));
    let mut members = FuturesUnordered::new();
    poll_fn(|task| {
        let within = &mut Context::from_waker(&waker);
        for _ in 0..ROUNDS {
            alarm.is_running.store(true, SeqCst);
            alarm.has_rung.store(false, SeqCst);
            while let Poll::Ready(Some(member)) = arrivals.poll_recv(within) {
                members.push(member);
            }
            while let Poll::Ready(Some(())) = members.poll_next_unpin(within) {}
            alarm.task.register(task.waker());
            alarm.is_running.store(false, SeqCst);
            if !alarm.has_rung.load(SeqCst) {
                return Poll::Pending;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
