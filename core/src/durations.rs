//! How long handlers and calls take.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::engine::Route;

const BOUNDS_IN_MICROS: [u64; 15] = [
    100, 500, 1_000, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 5_000_000, 10_000_000, 30_000_000,
];

/// Durations in buckets from 100 µs to 30 s. Recording takes no lock.
#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [AtomicU64; BOUNDS_IN_MICROS.len() + 1],
    /// In nanoseconds, 256 busy handlers would overflow this in two years.
    sum_in_tenths_of_micros: AtomicU64,
}

impl Histogram {
    pub(crate) fn record(&self, took: Duration) {
        let nanos = u64::try_from(took.as_nanos()).unwrap_or(u64::MAX);
        let bucket = BOUNDS_IN_MICROS.iter().take_while(|&&bound| nanos > bound * 1000).count();
        self.buckets[bucket].fetch_add(1, Relaxed);
        self.sum_in_tenths_of_micros.fetch_add(nanos.saturating_add(50) / 100, Relaxed);
    }

    /// Each upper bound in seconds, with how many took at most that. The last bound is infinite.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = BOUNDS_IN_MICROS.iter().map(|&micros| micros as f64 / 1e6);
        bounds.chain([f64::INFINITY]).zip(&self.buckets).scan(0, |so_far, (bound, bucket)| {
            *so_far += bucket.load(Relaxed);
            Some((bound, *so_far))
        })
    }

    /// All durations together, in seconds.
    pub fn sum(&self) -> f64 {
        self.sum_in_tenths_of_micros.load(Relaxed) as f64 / 1e7
    }
}

/// The runs of one handler.
#[derive(Debug)]
pub struct HandlerRuns {
    /// The handler.
    pub route: Route,
    /// How long each run took, whether or not it failed.
    pub durations: Histogram,
    failures: AtomicU64,
}

impl HandlerRuns {
    pub(crate) fn new(route: Route) -> Self {
        Self { route, durations: Histogram::default(), failures: AtomicU64::new(0) }
    }

    pub(crate) fn record(&self, took: Duration, failed: bool) {
        self.durations.record(took);
        if failed {
            self.failures.fetch_add(1, Relaxed);
        }
    }

    /// How many runs failed, panicked or timed out.
    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }
}
