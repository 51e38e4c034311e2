//! Work that cannot go on, though the replica itself is well.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::sync::watch;

use super::vitals::retry;
use crate::{Envelope, Result};

/// Stalls travel in heartbeats, which must stay small.
const MAX_DETAIL_LEN: usize = 400;

/// Why work cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StallKind {
    /// The broker does not take a dead letter, so its event stays and holds its key.
    DeadLetter,
    /// The broker does not take an event that is for a replica with other handlers.
    HandOver,
    /// The broker does not record the start of an event that may be poison, so no other starts.
    Progress,
    /// So many events wait on retries or keys that reading is paused.
    WaitingLimit,
    /// A message is in a newer format, and waits for a replica that can read it.
    NewerFormat,
    /// A layer has let no message through for as long as the handler's timeout.
    Layer,
    /// This replica has sent events to a service that has never run.
    UnknownService,
    /// The outbox's relay cannot read its rows, or the broker does not take some.
    Outbox,
    /// A transport's own reason, or a kind that only a later release knows.
    #[serde(other)]
    Other,
}

impl StallKind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::DeadLetter,
        Self::HandOver,
        Self::Progress,
        Self::WaitingLimit,
        Self::NewerFormat,
        Self::Layer,
        Self::UnknownService,
        Self::Outbox,
        Self::Other,
    ];

    /// Its name in metrics and JSON, such as `dead_letter`.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeadLetter => "dead_letter",
            Self::HandOver => "hand_over",
            Self::Progress => "progress",
            Self::WaitingLimit => "waiting_limit",
            Self::NewerFormat => "newer_format",
            Self::Layer => "layer",
            Self::UnknownService => "unknown_service",
            Self::Outbox => "outbox",
            Self::Other => "other",
        }
    }
}

/// All of one replica's work that cannot go on for one kind of reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stall {
    /// The kind of reason.
    pub kind: StallKind,
    /// The latest reason of that kind, for people.
    pub detail: String,
    /// How many events, writes or streams are stalled.
    pub count: u64,
    /// When the stall began, in Unix milliseconds by the replica's clock.
    pub since: u64,
    /// The id of the replica.
    pub replica: String,
}

/// The stalls of one replica. Clones share them.
///
/// Health, `status` and the metrics name them. They leave the app ready, since a restart would not help.
#[derive(Clone, Debug)]
pub struct Stalls {
    replica: SmolStr,
    by_kind: Arc<Mutex<BTreeMap<StallKind, Stall>>>,
    kinds_changed: watch::Sender<()>,
}

impl Stalls {
    pub(super) fn new(replica: SmolStr) -> Self {
        Self { replica, by_kind: Arc::default(), kinds_changed: watch::Sender::new(()) }
    }

    /// Changes when the first stall of a kind begins, and when the last one ends.
    pub(crate) fn watch_kinds(&self) -> watch::Receiver<()> {
        self.kinds_changed.subscribe()
    }

    /// Reports a piece of work as stalled, until the guard is dropped. `detail` must hold no secret.
    ///
    /// The first of a kind is logged, and so is the end of the last.
    pub fn raise(&self, kind: StallKind, detail: impl fmt::Display) -> StallGuard {
        let mut detail = detail.to_string();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_LEN));
        let mut by_kind = self.by_kind.lock();
        if let Some(stall) = by_kind.get_mut(&kind) {
            stall.count += 1;
            stall.detail = detail;
        } else {
            let (since, replica) = (Envelope::now(), self.replica.to_string());
            by_kind.insert(kind, Stall { kind, detail: detail.clone(), count: 1, since, replica });
            drop(by_kind);
            self.kinds_changed.send_replace(());
            tracing::warn!(kind = kind.name(), detail, "work is stalled");
        }
        StallGuard { stalls: self.clone(), kind }
    }

    /// Repeats `operation` until it succeeds, and is a stall from its first failure until then.
    pub(crate) async fn persist<T, F>(
        &self,
        kind: StallKind,
        what: &str,
        operation: impl FnMut() -> F,
    ) -> T
    where
        F: Future<Output = Result<T>>,
    {
        let mut stall = None;
        retry(operation, |error| {
            stall.replace(self.raise(kind, format_args!("could not {what}: {error}")));
        })
        .await
    }

    /// What is stalled now: at most one entry for each kind.
    pub fn list(&self) -> Vec<Stall> {
        self.by_kind.lock().values().cloned().collect()
    }
}

/// Keeps one piece of work among the [`Stalls`].
#[derive(Debug)]
#[must_use = "the stall ends when this is dropped"]
pub struct StallGuard {
    stalls: Stalls,
    kind: StallKind,
}

impl Drop for StallGuard {
    fn drop(&mut self) {
        let mut by_kind = self.stalls.by_kind.lock();
        let Some(stall) = by_kind.get_mut(&self.kind) else { return };
        stall.count -= 1;
        if stall.count == 0 {
            by_kind.remove(&self.kind);
            drop(by_kind);
            self.stalls.kinds_changed.send_replace(());
            tracing::info!(kind = self.kind.name(), "a stall has ended");
        }
    }
}
