//! A service's backlog in a few figures.

use std::iter::Sum;

use postroad_core::transport::ServiceStatus;
use serde::Serialize;

/// What the broker holds for a whole service. Every replica reports the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct BacklogMetrics {
    /// Events that no replica has read.
    pub unread: u64,
    /// Events that a replica has read and not settled, where the broker knows.
    pub in_hand: u64,
    /// Those of either kind that wait where no running replica reads.
    pub stranded: u64,
    /// How long the oldest of either kind has waited.
    pub age_seconds: f64,
    /// Dead letters that wait for a replay or a purge.
    pub dead_letters: u64,
}

impl From<&ServiceStatus> for BacklogMetrics {
    fn from(status: &ServiceStatus) -> Self {
        let parts = status.backlogs.iter().map(|backlog| Self {
            unread: backlog.unread,
            in_hand: backlog.in_hand,
            stranded: if backlog.is_read { 0 } else { backlog.unread + backlog.in_hand },
            age_seconds: backlog.age.unwrap_or_default().as_secs_f64(),
            dead_letters: 0,
        });
        Self { dead_letters: status.dead_letters, ..parts.sum() }
    }
}

impl Sum for BacklogMetrics {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            unread: all.unread + part.unread,
            in_hand: all.in_hand + part.in_hand,
            stranded: all.stranded + part.stranded,
            age_seconds: all.age_seconds.max(part.age_seconds),
            dead_letters: all.dead_letters + part.dead_letters,
        })
    }
}
