use std::time::{Duration, Instant};

/// How long anything here waits before it panics. It is generous because test machines are loaded.
pub const LIMIT: Duration = Duration::from_secs(90);

const POLL: Duration = Duration::from_millis(10);

/// Waits until `condition` holds, and panics, naming `what`, if it does not within [`LIMIT`].
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_async(what, || std::future::ready(condition())).await;
}

/// [`eventually`] for a condition that awaits: `eventually_async("idle", || async { ... })`.
pub async fn eventually_async<F: Future<Output = bool>>(
    what: &str,
    mut condition: impl FnMut() -> F,
) {
    let started = Instant::now();
    while !condition().await {
        check_patience(what, started);
        tokio::time::sleep(POLL).await;
    }
}

/// The blocking form of [`eventually`].
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        check_patience(what, started);
        std::thread::sleep(POLL);
    }
}

fn check_patience(what: &str, started: Instant) {
    assert!(started.elapsed() < LIMIT, "waited {LIMIT:?} in vain for: {what}");
}
