//! The broker's clock, as the append times of our own records show it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A reading of this age gives way to a lower one, in case the broker's clock was set back.
const FRESH: Duration = Duration::from_secs(10);
/// An older reading is not trusted, since the two clocks may have drifted apart.
const USABLE: Duration = Duration::from_secs(600);
/// A round trip that is shorter than this gives an accurate reading.
const PROMPT: Duration = Duration::from_millis(100);

/// A confirmation comes after its append, so each reading is a little behind, and the best is the
/// one that is furthest ahead.
#[derive(Default)]
pub(crate) struct Clock(Mutex<Option<Reading>>);

#[derive(Clone, Copy)]
struct Reading {
    millis: i64,
    at: Instant,
}

impl Reading {
    fn now(self) -> i64 {
        self.millis.saturating_add(self.at.elapsed().as_millis() as i64)
    }
}

impl Clock {
    /// Notes the append time of a record that was confirmed just now.
    pub fn observe(&self, millis: i64, round_trip: Duration) {
        let mut best = self.0.lock();
        let gives_way = |old: Reading| {
            let max_age = if round_trip < PROMPT { FRESH } else { USABLE / 2 };
            millis >= old.now() || old.at.elapsed() > max_age
        };
        if best.is_none_or(gives_way) {
            *best = Some(Reading { millis, at: Instant::now() });
        }
    }

    /// The broker's present in Unix milliseconds, if there is a recent reading.
    pub fn now(&self) -> Option<i64> {
        self.0.lock().filter(|reading| reading.at.elapsed() < USABLE).map(Reading::now)
    }

    /// The broker's present by any reading, or else this host's.
    pub fn best_guess(&self) -> i64 {
        self.0.lock().map_or_else(|| postroad_core::Envelope::now() as i64, Reading::now)
    }
}
