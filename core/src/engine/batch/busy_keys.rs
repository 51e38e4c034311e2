//! Telling which events have queued behind their key.
//!
//! A batch holds one event of a key. If each waited for a full batch, a busy key would get through
//! only one event for each wait. The queue may be in the broker, so it is known by its effect: the
//! next event comes right after the last.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Envelope;

const RIGHT_AFTER: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct BusyKeys {
    hasher: RandomState,
    freed: Mutex<Freed>,
}

#[derive(Default)]
struct Freed {
    /// Until when an event of each key counts as having queued.
    until: HashMap<u64, Instant>,
    next_sweep: Option<Instant>,
}

impl BusyKeys {
    pub fn key_of(&self, event: &Envelope) -> Option<u64> {
        Some(self.hasher.hash_one((event.subject.first_segment(), event.key.as_ref()?)))
    }

    /// An event of this key is done.
    pub fn free(&self, key: u64) {
        let (now, mut freed) = (Instant::now(), self.freed.lock());
        if freed.next_sweep.is_none_or(|sweep| sweep <= now) {
            freed.until.retain(|_, until| *until > now);
            freed.next_sweep = Some(now + RIGHT_AFTER);
        }
        freed.until.insert(key, now + RIGHT_AFTER);
    }

    /// Whether the event that has just come with this key had queued.
    pub fn take(&self, key: u64) -> bool {
        self.freed.lock().until.remove(&key).is_some_and(|until| until > Instant::now())
    }
}
