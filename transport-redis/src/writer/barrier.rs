//! Keeping later events from passing one that failed.
//!
//! A sender may have many emits under way. If one fails and a later one is stored, sending the first
//! again puts them out of order. So the later ones fail too, until the sender has seen the failure.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use foldhash::HashMap;
use postroad_core::Error;
use tokio::time::Instant;

use super::{Place, Write};
use crate::names::Family;

/// Why a write failed. Its barrier stands while any clone is on its way to a sender.
#[derive(Clone)]
pub(crate) struct Failure {
    pub error: Error,
    unseen: Arc<()>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, unseen: Arc::default() }
    }
}

/// Which later events fail with an event.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// After a refusal, which they would most likely get too.
    Family,
    /// After a timeout, since Redis may yet return in time for other keys.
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

/// By family and key. With no key, a barrier is for the whole family.
#[derive(Default)]
pub(super) struct Barriers(HashMap<(Family, Option<Bytes>), Barrier>);

impl Barriers {
    pub fn raise(&mut self, failed: &Write, reach: Reach, failure: &Failure, until: Instant) {
        let Place::Events(family) = &failed.place else { return };
        let key = match (reach, failed.key()) {
            (Reach::Family, _) => None,
            (Reach::Key, Some(key)) => Some(key.clone()),
            (Reach::Key, None) => return,
        };
        let (error, unseen) = (failure.error.clone(), Arc::downgrade(&failure.unseen));
        self.0.insert((family.clone(), key), Barrier { error, unseen, until });
    }

    /// The error of the failed event that `write` must not pass.
    pub fn stopping(&self, write: &Write) -> Option<&Error> {
        if self.0.is_empty() {
            return None;
        }
        let Place::Events(family) = &write.place else { return None };
        let keys = [None, write.key().cloned()].into_iter();
        let mut barriers = keys.filter_map(|key| self.0.get(&(family.clone(), key)));
        barriers.find(|barrier| barrier.stands()).map(|barrier| &barrier.error)
    }

    pub fn remove_fallen(&mut self) {
        self.0.retain(|_, barrier| barrier.stands());
    }
}
