//! Supervising a transport's loops, and deriving its health from them.

use std::{fmt::Display, sync::Arc, time::Duration};

use parking_lot::Mutex;
use slab::Slab;

use crate::{Backoff, Error, Result};

/// Short enough that traffic resumes promptly after an outage.
const REDIAL: Backoff =
    Backoff { first: Duration::from_millis(20), factor: 2, max: Duration::from_millis(250) };

/// Whether a transport works now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransportHealth {
    /// What does not work, or `None` if all does. It holds no secret.
    pub problem: Option<String>,
    /// The latest round trip to the broker.
    pub latency: Option<Duration>,
    /// Whether one of its loops has died, so that only a restart of the app can help.
    pub has_failed: bool,
}

impl TransportHealth {
    /// The health of a transport that has this problem.
    pub fn down(problem: impl Display) -> Self {
        Self { problem: Some(problem.to_string()), ..Self::default() }
    }

    /// The same health, with the latest round trip to the broker.
    #[must_use]
    pub fn with_latency(self, latency: impl Into<Option<Duration>>) -> Self {
        Self { latency: latency.into(), ..self }
    }

    /// Whether consuming and replies work.
    pub fn is_ready(&self) -> bool {
        self.problem.is_none()
    }
}

/// The state of each of a transport's loops. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Vitals(Arc<Mutex<Slab<TransportHealth>>>);

impl Vitals {
    /// Registers a loop, which counts as working until it says otherwise.
    pub fn register(&self, name: impl Into<String>) -> Vital {
        Vital {
            vitals: self.clone(),
            slot: self.0.lock().insert(TransportHealth::default()),
            name: name.into(),
            failures: 0,
        }
    }

    /// Ready if every loop works.
    pub fn health(&self) -> TransportHealth {
        let loops = self.0.lock();
        let troubled = loops.iter().map(|(_, health)| health).filter(|health| !health.is_ready());
        // A loop that has died matters more than one that keeps trying.
        troubled.min_by_key(|health| !health.has_failed).cloned().unwrap_or_default()
    }
}

/// One loop's entry in the [`Vitals`], removed when dropped. Only changes are logged.
///
/// If a panic drops it, the entry stays and says that the transport has failed.
#[derive(Debug)]
pub struct Vital {
    vitals: Vitals,
    slot: usize,
    name: String,
    failures: u32,
}

impl Vital {
    /// The loop has made progress.
    pub fn up(&mut self) {
        if std::mem::take(&mut self.failures) > 0 {
            tracing::info!("{} works again", self.name);
            self.vitals.0.lock()[self.slot] = TransportHealth::default();
        }
    }

    /// The loop has failed. Returns how long to wait before the next try.
    pub fn down(&mut self, cause: impl Display) -> Duration {
        if self.failures == 0 {
            tracing::warn!("{} failed, and keeps trying: {cause}", self.name);
        }
        self.failures = self.failures.saturating_add(1);
        self.vitals.0.lock()[self.slot] =
            TransportHealth::down(format_args!("{}: {cause}", self.name));
        REDIAL.wait(self.failures)
    }

    /// Reports one round of the loop, and after a failure waits until the next is due.
    pub async fn report<T>(&mut self, round: Result<T>) -> Option<T> {
        match &round {
            Ok(_) => self.up(),
            Err(error) => tokio::time::sleep(self.down(error.message())).await,
        }
        round.ok()
    }
}

impl Drop for Vital {
    fn drop(&mut self) {
        let mut loops = self.vitals.0.lock();
        if std::thread::panicking() {
            let health = TransportHealth::down(format_args!("{} panicked", self.name));
            loops[self.slot] = TransportHealth { has_failed: true, ..health };
        } else {
            loops.remove(self.slot);
        }
    }
}

/// Repeats `operation` until it succeeds, and logs its first failure.
pub async fn persist<T, F>(what: &str, operation: impl FnMut() -> F) -> T
where
    F: Future<Output = Result<T>>,
{
    let mut has_failed = false;
    retry(operation, |error| {
        if !std::mem::replace(&mut has_failed, true) {
            tracing::warn!("could not {what} yet: {error}");
        }
    })
    .await
}

/// Repeats `operation` with growing pauses until it succeeds.
pub(super) async fn retry<T, F>(
    mut operation: impl FnMut() -> F,
    mut on_failure: impl FnMut(Error),
) -> T
where
    F: Future<Output = Result<T>>,
{
    let backoff = Backoff { max: Duration::from_secs(1), ..REDIAL };
    let mut failures = 0_u32;
    loop {
        match operation().await {
            Ok(value) => return value,
            Err(error) => on_failure(error),
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(backoff.wait(failures)).await;
    }
}
