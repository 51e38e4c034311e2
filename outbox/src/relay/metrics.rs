//! The relay's counters and gauges.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{
    Measurement,
    MeasurementKind::{Counter, Gauge},
};
use tokio::{sync::watch, time::Instant};

use super::Shared;
use crate::{OutboxStatus, status};

const COUNT_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct RelayMetrics {
    pub staged: watch::Receiver<u64>,
    pub claimed: AtomicUsize,
    pub published: AtomicUsize,
    pub publish_failed: AtomicUsize,
    counted: Mutex<Vec<OutboxStatus>>,
    /// Since when the rows cannot be counted. That time counts as lag, so that its alert fires.
    uncounted_since: Mutex<Option<Instant>>,
}

impl RelayMetrics {
    pub fn new(staged: watch::Receiver<u64>) -> Self {
        Self {
            staged,
            claimed: AtomicUsize::new(0),
            published: AtomicUsize::new(0),
            publish_failed: AtomicUsize::new(0),
            counted: Mutex::default(),
            uncounted_since: Mutex::default(),
        }
    }

    pub fn measurements(&self) -> Vec<Measurement> {
        let counted = self.counted.lock();
        let sum = |part: fn(&OutboxStatus) -> u64| counted.iter().map(part).sum::<u64>() as f64;
        let (pending, parked) = (sum(|status| status.pending), sum(|status| status.parked));
        let lag = counted.iter().map(|status| status.lag_seconds).fold(0.0, f64::max);
        let lag =
            lag + self.uncounted_since.lock().map_or(0.0, |since| since.elapsed().as_secs_f64());
        let staged = *self.staged.borrow() as f64;
        let [claimed, published, failed] = [&self.claimed, &self.published, &self.publish_failed]
            .map(|counter| counter.load(Relaxed) as f64);
        let metrics = [
            ("outbox_staged", Counter, staged, "Events that this process wrote to the outbox."),
            ("outbox_claimed", Counter, claimed, "Rows that the relay took up to send."),
            ("outbox_published", Counter, published, "Rows that a broker confirmed."),
            ("outbox_publish_failed", Counter, failed, "Tries to send a row that failed."),
            ("outbox_pending", Gauge, pending, "Rows that wait for the relay."),
            ("outbox_parked", Gauge, parked, "Rows that cannot be sent as they are."),
            ("outbox_lag_seconds", Gauge, lag, "How long the oldest pending row has waited."),
        ];
        metrics.map(|(name, kind, value, help)| Measurement::new(name, help, kind, value)).into()
    }
}

/// Keeps the gauges fresh. A large backlog is counted less often, so that counting it takes about
/// a fiftieth of the time.
pub(super) async fn keep_counting(shared: &Shared) {
    loop {
        let started = Instant::now();
        let rows = shared.connections.rows(status::count_query(shared.service.as_deref())).await;
        let mut wait = COUNT_INTERVAL;
        match rows.and_then(status::decode_counts) {
            Ok(counted) => {
                *shared.metrics.counted.lock() = counted;
                *shared.metrics.uncounted_since.lock() = None;
                wait = (started.elapsed() * 50).clamp(wait, 12 * wait);
            }
            Err(error) => {
                shared.metrics.uncounted_since.lock().get_or_insert(started);
                tracing::debug!("could not count the outbox's rows: {error}");
            }
        }
        tokio::time::sleep(wait).await;
    }
}
