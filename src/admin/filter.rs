//! Choosing among dead letters.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use postroad_core::{MessageId, Pattern, PatternSet, transport::DeadLetter};

/// Which dead letters an [`Admin`](super::Admin) works on. A letter must meet every condition.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetterFilter {
    ids: Option<BTreeSet<MessageId>>,
    subject: Option<PatternSet>,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
}

impl DeadLetterFilter {
    /// Every dead letter.
    pub fn all() -> Self {
        Self { ids: None, subject: None, since: None, until: None }
    }

    /// Only those of these messages. An empty list chooses none.
    pub fn ids(self, ids: impl IntoIterator<Item = impl Into<MessageId>>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), ..self }
    }

    /// Only those whose subject matches.
    pub fn subject(self, pattern: Pattern) -> Self {
        Self { subject: Some(PatternSet::new([&pattern])), ..self }
    }

    /// Only those that failed at `time` or later.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Only those that failed before `time`.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }

    pub(super) fn named_ids(&self) -> BTreeSet<MessageId> {
        self.ids.clone().unwrap_or_default()
    }

    pub(super) fn admits(&mut self, letter: &DeadLetter) -> bool {
        let failed_before = |time: SystemTime| {
            let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            Duration::from_millis(letter.failed_at) < since_epoch
        };
        let event = &letter.envelope;
        self.ids.as_ref().is_none_or(|ids| ids.contains(&event.id))
            && self.subject.as_mut().is_none_or(|set| !set.matching(&event.subject).is_empty())
            && !self.since.is_some_and(failed_before)
            && self.until.is_none_or(failed_before)
    }
}
