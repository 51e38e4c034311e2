//! Keeping later events from passing one that failed.
//!
//! A sender may have many emits under way. If one fails and a later one is stored, sending the first
//! again puts them out of order. So the later ones fail too, until the sender has seen the failure.

use std::sync::Weak;

use bytes::Bytes;
use foldhash::HashMap;
use postroad_core::Error;
use tokio::time::Instant;

use super::write::{Destination, Failure, Write};
use crate::names::Topic;

/// Which later events fail with an event.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    /// All of its topic. This is for a refusal, which they would most likely get too.
    Topic,
    /// Those of its key. This is for a timeout, since Redis may yet return in time for other keys.
    Key,
}

struct Barrier {
    error: Error,
    unseen: Weak<()>,
    /// A sender that never looks at its outcome must not stop the others for good.
    until: Instant,
}

impl Barrier {
    fn stands(&self) -> bool {
        self.unseen.strong_count() > 0 && Instant::now() < self.until
    }
}

/// The barriers by topic and key. One with no key is for the whole topic.
#[derive(Default)]
pub(super) struct Barriers(HashMap<(Topic, Option<Bytes>), Barrier>);

impl Barriers {
    pub fn raise(&mut self, failed: &Write, scope: Scope, failure: &Failure, until: Instant) {
        let Destination::Events(topic) = &failed.destination else { return };
        let key = match (scope, failed.key()) {
            (Scope::Topic, _) => None,
            (Scope::Key, Some(key)) => Some(key.clone()),
            (Scope::Key, None) => return,
        };
        let (error, unseen) = (failure.error.clone(), failure.watch());
        self.0.insert((topic.clone(), key), Barrier { error, unseen, until });
    }

    /// The error of the failed event that `write` must not pass.
    pub fn stopping(&self, write: &Write) -> Option<&Error> {
        if self.0.is_empty() {
            return None;
        }
        let Destination::Events(topic) = &write.destination else { return None };
        let keys = [None, write.key().cloned()].into_iter();
        let mut barriers = keys.filter_map(|key| self.0.get(&(topic.clone(), key)));
        barriers.find(|barrier| barrier.stands()).map(|barrier| &barrier.error)
    }

    pub fn remove_lifted(&mut self) {
        self.0.retain(|_, barrier| barrier.stands());
    }
}
