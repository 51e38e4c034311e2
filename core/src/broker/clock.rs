//! The broker's clock, as this process can know it.

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Envelope;

/// Hosts' clocks need not agree, so leases and the ages of requests go by the broker's.
///
/// A reading was made at some moment of its round trip, so it gives a lower and an upper bound.
/// Before the first reading both are this host's clock.
#[derive(Default)]
pub(super) struct Clock(Mutex<Option<Reading>>);

#[derive(Clone, Copy)]
struct Reading {
    millis: u64,
    asked: Instant,
    answered: Instant,
}

impl Clock {
    /// Takes in the answer to a question that was sent at `asked`.
    pub fn set(&self, millis: u64, asked: Instant) {
        *self.0.lock() = Some(Reading { millis, asked, answered: Instant::now() });
    }

    /// The broker's clock shows at least this, in Unix milliseconds.
    pub fn earliest(&self) -> u64 {
        self.0.lock().map_or_else(Envelope::now, |at| at.millis.saturating_add(since(at.answered)))
    }

    /// The broker's clock shows at most this.
    pub fn latest(&self) -> u64 {
        // Both the reading and the time since were rounded down.
        self.0.lock().map_or_else(Envelope::now, |at| at.millis.saturating_add(since(at.asked) + 2))
    }
}

fn since(moment: Instant) -> u64 {
    moment.elapsed().as_millis() as u64
}
