//! Telling which events have queued behind their key.
//!
//! A batch holds at most one event of a key. If each event waited for its batch to fill, a busy key
//! would advance by only one event in each wait. A key's queue may be in the broker, where it cannot
//! be seen. So an event counts as having queued if it comes right after the last of its key is done.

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

    /// Records that an event of this key is done.
    pub fn record_done(&self, key: u64) {
        let (now, mut freed) = (Instant::now(), self.freed.lock());
        if freed.next_sweep.is_none_or(|sweep| sweep <= now) {
            freed.until.retain(|_, until| *until > now);
            freed.next_sweep = Some(now + RIGHT_AFTER);
        }
        freed.until.insert(key, now + RIGHT_AFTER);
    }

    /// Forgets the key as its next event comes. Returns whether that event had queued.
    pub fn remove(&self, key: u64) -> bool {
        self.freed.lock().until.remove(&key).is_some_and(|until| until > Instant::now())
    }
}
