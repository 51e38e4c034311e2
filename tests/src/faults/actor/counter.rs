//! A service of any width that records only how much it has handled, so that it can be measured.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use postroad::{Backoff, Context, Handler, HandlerError, Json, Router, State};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::Act;
use crate::faults::history::{Fact, Recorder};

/// The routes of a counting service. Its events carry an [`Act`] and padding.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Routes {
    /// How many handle events.
    pub events: usize,
    /// How many answer calls.
    pub requests: usize,
    /// How many first segments they have between them.
    pub segments: usize,
    /// The wait before a retry.
    pub backoff: Duration,
}

impl Routes {
    /// One route of each kind.
    pub const ONE: Self =
        Self { events: 1, requests: 1, segments: 1, backoff: Duration::from_millis(250) };

    /// The subject of an event route, taking them in turn.
    pub fn subject(&self, nth: usize) -> String {
        let route = nth % self.events;
        format!("s{}.event{route}", route % self.segments)
    }
}

#[derive(Default)]
struct Tally {
    runs: AtomicU64,
    changed: Notify,
}

pub(super) fn routes(routes: Routes, recorder: &Recorder) -> Router {
    let tally = Arc::new(Tally::default());
    tokio::spawn(report(Arc::clone(&tally), recorder.clone()));
    let mut router = Router::new();
    for nth in 0..routes.events {
        router = router.event(routes.subject(nth), count.backoff(Backoff::fixed(routes.backoff)));
    }
    for nth in 0..routes.requests {
        router = router.request(format!("s{}.ask{nth}", nth % routes.segments), async || {});
    }
    router.with_state(tally)
}

async fn count(
    State(tally): State<Arc<Tally>>,
    context: Context,
    Json((act, _)): Json<(Act, serde::de::IgnoredAny)>,
) -> Result<(), HandlerError> {
    tally.runs.fetch_add(1, Relaxed);
    tally.changed.notify_one();
    match act {
        Act::FailOnce if context.attempt() == 1 => Err(HandlerError::new("PLANNED", "as asked")),
        _ => Ok(()),
    }
}

/// Has no timer while idle, which would be measured with the service.
async fn report(tally: Arc<Tally>, recorder: Recorder) {
    loop {
        tally.changed.notified().await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        recorder.record(Fact::Counted(tally.runs.load(Relaxed)));
    }
}
