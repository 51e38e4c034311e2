//! The background tasks of one transport.

use std::time::Duration;

use futures::FutureExt;
use tokio::{runtime::Handle, task::coop::unconstrained};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::transport::Supervisor;

/// Runs supervised tasks on the app's runtime, until the transport closes.
#[derive(Clone)]
pub(super) struct Tasks {
    runtime: Handle,
    supervisor: Supervisor,
    finishing: TaskTracker,
    closed: CancellationToken,
}

impl Tasks {
    pub fn new(supervisor: Supervisor) -> Self {
        let (finishing, closed) = Default::default();
        Self { runtime: Handle::current(), supervisor, finishing, closed }
    }

    /// Runs a task that may be dropped at any point.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.closed.clone().run_until_cancelled_owned(task);
        self.runtime.spawn(self.supervisor.watch(name, task));
    }

    /// As [`spawn`](Self::spawn), but runs the task on this thread until it first has to wait.
    ///
    /// One that never has to costs no hop between threads, and is done when this returns.
    pub fn start_now(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let mut task = Box::pin(self.supervisor.watch(name, task));
        // The task's timers must belong to the app's runtime, which may not be the caller's.
        let _runtime = self.runtime.enter();
        if unconstrained(&mut task).now_or_never().is_none() {
            self.spawn(name, task);
        }
    }

    /// Runs a task that ends by itself, and that a clean stop waits for.
    pub fn spawn_finishing(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.spawn(name, self.finishing.track_future(task));
    }

    /// Gives the finishing tasks this long, and then drops all tasks.
    pub async fn close(&self, limit: Duration) {
        self.finishing.close();
        // What could not be written comes back when its lease runs out.
        let _ = tokio::time::timeout(limit, self.finishing.wait()).await;
        self.abort();
    }

    pub fn abort(&self) {
        self.closed.cancel();
    }

    /// Cancelled once all tasks are dropped.
    pub fn closed(&self) -> &CancellationToken {
        &self.closed
    }
}
