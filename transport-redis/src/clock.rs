//! The broker's clock and its distance, as seen from here.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Follows one server's clock, so that a request's age never compares two hosts' clocks.
#[derive(Default)]
pub(crate) struct BrokerClock(Mutex<Option<Sample>>);

#[derive(Clone, Copy)]
struct Sample {
    millis: u64,
    at: Instant,
    round_trip: Duration,
}

impl BrokerClock {
    /// Takes the time in a reply that has just come, to a question asked at `asked`.
    pub fn observe(&self, millis: u64, asked: Instant) {
        let round_trip = asked.elapsed();
        let mut best = self.0.lock();
        // A slow reply says little about when the server looked at its clock.
        let tolerable = |best: Sample| best.round_trip * 2 + best.at.elapsed() / 100;
        if best.is_none_or(|best| round_trip <= tolerable(best)) {
            *best = Some(Sample { millis, at: asked + round_trip / 2, round_trip });
        }
    }

    /// The server's time now, in Unix milliseconds.
    pub fn now(&self) -> Option<u64> {
        self.0.lock().map(|sample| sample.millis + sample.at.elapsed().as_millis() as u64)
    }
}

/// How long the polls of the registry take.
#[derive(Default)]
pub(crate) struct Latency {
    last: Mutex<Option<Duration>>,
    least: Mutex<Option<Duration>>,
}

impl Latency {
    pub fn observe(&self, took: Duration) {
        *self.last.lock() = Some(took);
        let mut least = self.least.lock();
        *least = Some(least.map_or(took, |least| least.min(took)));
    }

    pub fn last(&self) -> Option<Duration> {
        *self.last.lock()
    }

    /// The least so far, which tells how far away Redis is whatever the load.
    pub fn round_trip(&self) -> Duration {
        self.least.lock().unwrap_or_default()
    }
}
