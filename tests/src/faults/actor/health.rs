//! What a process says of itself, as a probe would find it.

use std::time::Duration;

use postroad::{Client, Counter, Monitor};
use postroad_core::Outlet;

use crate::faults::history::{Fact, Recorder};

const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// Records each change of the app's health, and each loss of data that it counts.
pub(super) async fn report(monitor: Monitor, client: Client, recorder: Recorder) {
    let counters = &Outlet::of(&client).expect("a transport").identity().counters;
    let (mut was_healthy, mut known_losses) = (false, 0);
    loop {
        let health = monitor.health();
        let is_healthy = health.is_ready() && health.stalls.is_empty();
        if is_healthy != was_healthy {
            recorder.record(Fact::Healthy(is_healthy));
            if !is_healthy {
                tracing::warn!(at = recorder.now(), ?health, "health reports a problem");
            }
        }
        let losses = counters.get(Counter::DataLosses);
        if losses > known_losses {
            recorder.record(Fact::LossReported);
        }
        (was_healthy, known_losses) = (is_healthy, losses);
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}
