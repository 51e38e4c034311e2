//! How much a dispatcher asks its transport for.

use std::time::Duration;

use tokio::time::Instant;

use crate::transport::Room;

const WINDOW: Duration = Duration::from_secs(1);
const MAX_AHEAD: usize = 3072;
const MAX_BYTES_AHEAD: usize = 4 << 20;
/// This limit includes the messages of running handlers, so that large ones cannot fill every slot.
const MAX_BYTES_ACTIVE: usize = 32 << 20;

/// A number of messages and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub messages: usize,
    pub bytes: usize,
}

impl Load {
    pub fn add(&mut self, size: usize) {
        self.messages += 1;
        self.bytes += size;
    }

    pub fn remove(&mut self, size: usize) {
        self.messages -= 1;
        self.bytes -= size;
    }
}

/// Prefetches about a second's work. That keeps the handlers busy, and starves no other replica.
pub(super) struct ReadAhead {
    /// Messages that run or are about to.
    pub active: Load,
    /// Handlers that run, with their messages' bytes.
    pub running: Load,
    slots: usize,
    window_start: Instant,
    finished_in_window: usize,
    finished_in_last_window: usize,
}

impl ReadAhead {
    pub fn new(slots: usize) -> Self {
        Self {
            active: Load::default(),
            running: Load::default(),
            slots,
            window_start: Instant::now(),
            finished_in_window: 0,
            finished_in_last_window: 0,
        }
    }

    /// Records that a message is no longer active: it is settled, or waits on a retry or its key.
    pub fn leave(&mut self, size: usize) {
        self.active.remove(size);
        self.finished_in_window += 1;
    }

    /// When the measured rate will be out of date, so that the room must be worked out again.
    pub fn stale_at(&self) -> Option<Instant> {
        (self.finished_in_window + self.finished_in_last_window > 0)
            .then_some(self.window_start + WINDOW)
    }

    /// Measures the rate, and begins a new window, if the present one is over.
    pub fn update_rate(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.window_start);
        if age >= WINDOW {
            let finished = std::mem::take(&mut self.finished_in_window);
            self.finished_in_last_window = (finished as f64 / age.as_secs_f64()) as usize;
            self.window_start = now;
        }
    }

    /// How much more the transport should read.
    pub fn room(&self) -> Room {
        let ahead = self.finished_in_window.max(self.finished_in_last_window).min(MAX_AHEAD);
        let max_bytes = MAX_BYTES_ACTIVE.min(MAX_BYTES_AHEAD + self.running.bytes);
        Room {
            messages: (self.slots + ahead).saturating_sub(self.active.messages),
            bytes: max_bytes.saturating_sub(self.active.bytes),
        }
    }
}
