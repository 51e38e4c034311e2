//! Keeps librdkafka's blocking calls, its destructors included, off tokio's threads.

use std::{ops::Deref, sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use postroad_core::{Error, ErrorKind, Result};

/// Runs `work` where it may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|why| Error::new(ErrorKind::Shutdown, why))?
}

/// Use [`Broker::spawn_thread`](crate::broker::Broker::spawn_thread) for work that the app rests on.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).map_err(|why| {
        Error::new(ErrorKind::Unavailable, format_args!("could not start a thread: {why}"))
    })
}

/// A client that is dropped on a thread of its own.
pub(crate) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // Without a thread the client is dropped here.
        let _ = spawn("kafka-close", move || drop(client));
    }
}

/// Wakes one thread. If the thread is not waiting, its next wait returns at once.
#[derive(Clone, Default)]
pub(crate) struct ThreadWaker(Arc<Signal>);

#[derive(Default)]
struct Signal {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl ThreadWaker {
    pub fn wake(&self) {
        *self.0.is_woken.lock() = true;
        self.0.changed.notify_one();
    }

    pub fn wait(&self, at_most: Duration) {
        let mut is_woken = self.0.is_woken.lock();
        if !*is_woken {
            self.0.changed.wait_for(&mut is_woken, at_most);
        }
        *is_woken = false;
    }
}
