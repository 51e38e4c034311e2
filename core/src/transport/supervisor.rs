//! Noticing that a task or thread of the app has died.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio::sync::watch;

use crate::{Error, ErrorKind, panics};

/// Watches an app's background tasks and threads. Clones share it.
///
/// A panic in one of them fails the app: the replica gives up its work, liveness fails, and
/// `run_until_signal` returns the error. Wrap all that a transport spawns:
///
/// ```
/// # fn spawn(identity: &postroad_core::transport::Identity) {
/// tokio::spawn(identity.supervisor.watch("the reader", async { /* read */ }));
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Supervisor(watch::Sender<Option<Error>>);

impl Supervisor {
    /// Gives a future that runs `task` and reports its panic. Ending or being cancelled is no failure.
    pub fn watch<F: Future>(
        &self,
        name: &'static str,
        task: F,
    ) -> impl Future<Output = ()> + use<F> {
        let supervisor = self.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            if let Err(panic) = ended {
                supervisor.fail(name, &panics::message_of(panic));
            }
        })
    }

    /// Runs `work` on this thread, and reports its panic.
    pub fn watch_blocking(&self, name: &'static str, work: impl FnOnce()) {
        if let Err(panic) = panics::catch(work) {
            self.fail(name, &panic);
        }
    }

    /// The first failure, if there has been one.
    pub fn failure(&self) -> Option<Error> {
        self.0.borrow().clone()
    }

    /// Waits for the first failure.
    pub async fn failed(&self) -> Error {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(error) = self.failure() {
                return error;
            }
            // This cannot fail, since `self` is a sender.
            let _ = changes.changed().await;
        }
    }

    fn fail(&self, name: &str, panic: &str) {
        let why = format!("{name} panicked: {panic}");
        self.0.send_modify(|failure| {
            failure.get_or_insert_with(|| Error::new(ErrorKind::Internal, &why));
        });
        tracing::error!("this replica gives up its work, since {why}");
    }
}
