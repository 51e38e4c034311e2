//! How long handlers and calls take.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use prometheus_client::metrics::histogram::Histogram;

use crate::engine::Route;

/// The upper bounds of the buckets, in seconds.
const BUCKETS: [f64; 15] =
    [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

/// An empty histogram of durations in seconds.
pub(crate) fn histogram() -> Histogram {
    Histogram::new(BUCKETS)
}

/// The runs of one handler.
#[derive(Debug)]
pub struct HandlerRuns {
    /// The handler.
    pub route: Route,
    /// How many seconds each run took, whether or not it failed.
    pub durations: Histogram,
    failures: AtomicU64,
}

impl HandlerRuns {
    pub(crate) fn new(route: Route) -> Self {
        Self { route, durations: histogram(), failures: AtomicU64::new(0) }
    }

    pub(crate) fn record(&self, took: Duration, failed: bool) {
        self.durations.observe(took.as_secs_f64());
        if failed {
            self.failures.fetch_add(1, Relaxed);
        }
    }

    /// How many runs failed, panicked or timed out.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }
}
