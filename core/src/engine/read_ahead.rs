//! How much a dispatcher asks its transport for.

use std::time::Duration;

use tokio::time::Instant;

use crate::transport::Room;

const WINDOW: Duration = Duration::from_secs(1);
const MAX_AHEAD: usize = 3072;
const MAX_BYTES_AHEAD: usize = 4 << 20;
/// With the messages of running handlers, so that large ones cannot fill every slot.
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

/// Keeps about a second's work in hand: enough to stay busy, too little to starve a sibling.
pub(super) struct ReadAhead {
    /// Messages that run or are about to.
    pub active: Load,
    /// Handlers that run, with their messages' bytes.
    pub running: Load,
    slots: usize,
    window_start: Instant,
    left_in_window: usize,
    left_in_last_window: usize,
}

impl ReadAhead {
    pub fn new(slots: usize) -> Self {
        Self {
            active: Load::default(),
            running: Load::default(),
            slots,
            window_start: Instant::now(),
            left_in_window: 0,
            left_in_last_window: 0,
        }
    }

    /// A message is no longer active: it is settled, or waits on a retry or its key.
    pub fn leave(&mut self, size: usize) {
        self.active.remove(size);
        self.left_in_window += 1;
    }

    /// When the room last offered rests on a rate that is out of date.
    pub fn stale_at(&self) -> Option<Instant> {
        (self.left_in_window + self.left_in_last_window > 0).then_some(self.window_start + WINDOW)
    }

    pub fn room(&mut self, now: Instant) -> Room {
        let age = now.saturating_duration_since(self.window_start);
        if age >= WINDOW {
            let left = std::mem::take(&mut self.left_in_window);
            self.left_in_last_window = (left as f64 / age.as_secs_f64()) as usize;
            self.window_start = now;
        }
        let ahead = self.left_in_window.max(self.left_in_last_window).min(MAX_AHEAD);
        let most_bytes = MAX_BYTES_ACTIVE.min(MAX_BYTES_AHEAD + self.running.bytes);
        Room {
            messages: (self.slots + ahead).saturating_sub(self.active.messages),
            bytes: most_bytes.saturating_sub(self.active.bytes),
        }
    }
}
