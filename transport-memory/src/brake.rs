//! Keeping senders from outrunning a reader that is fast too.
//!
//! A confirmation costs nothing here, so a loop of emits would take the threads from the handlers
//! and fill the memory. A slow reader, though, must not slow its senders: that is what a queue is for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Notify, futures::OwnedNotified};

/// Senders wait while more than this are ready, until half are left.
const LONG_QUEUE: usize = 1024;
/// A reader that takes longer for that half is slow.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Brake {
    eased: Arc<Notify>,
    is_applied: bool,
    /// Nobody waits for the reader again until it has caught up.
    is_slow: Arc<AtomicBool>,
}

/// A sender's wait for the reader.
pub(crate) struct Pause {
    eased: OwnedNotified,
    is_slow: Arc<AtomicBool>,
}

impl Brake {
    /// What the sender should wait for, if it has made the queue this long.
    pub fn apply(&mut self, length: usize) -> Option<Box<Pause>> {
        if length <= LONG_QUEUE {
            return None;
        }
        // Also for a slow reader, or one that was judged just as it caught up would stay so.
        self.is_applied = true;
        if self.is_slow.load(Relaxed) {
            return None;
        }
        let eased = Arc::clone(&self.eased).notified_owned();
        Some(Box::new(Pause { eased, is_slow: Arc::clone(&self.is_slow) }))
    }

    /// Lets the senders go on if the queue is short again.
    pub fn ease(&mut self, length: usize) {
        if length <= LONG_QUEUE / 2 && std::mem::take(&mut self.is_applied) {
            self.eased.notify_waiters();
            self.is_slow.store(false, Relaxed);
        }
    }
}

impl Pause {
    pub async fn wait(self: Box<Self>) {
        if tokio::time::timeout(PATIENCE, self.eased).await.is_err() {
            self.is_slow.store(true, Relaxed);
        }
    }
}

#[test]
fn a_reader_that_is_judged_slow_just_after_it_caught_up_is_waited_for_again() {
    let mut brake = Brake::default();
    let timed_out = brake.apply(LONG_QUEUE + 1).unwrap();
    brake.ease(0);
    timed_out.is_slow.store(true, Relaxed);
    assert!(brake.apply(LONG_QUEUE + 1).is_none());
    brake.ease(0);
    assert!(brake.apply(LONG_QUEUE + 1).is_some());
}
