//! Events in a format that only a later release can read.
//!
//! They are held until the replica stops or gives their stream up, which a deploy does in the end.
//! Later events of their keys are held with them, so that the order survives.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::{Dispatcher, EventId, JobState};
use crate::transport::{Lease, StallKind};

/// For each lease, the keys that wait behind an unreadable event. The empty key stands for all.
#[derive(Default)]
pub(super) struct BlockedKeys(HashMap<usize, (Lease, HashSet<Bytes>)>);

impl BlockedKeys {
    pub fn block(&mut self, lease: &Lease, key: &Bytes) {
        let (_, keys) =
            self.0.entry(lease.id()).or_insert_with(|| (lease.clone(), HashSet::default()));
        keys.insert(Bytes::copy_from_slice(key));
    }

    pub fn contains(&self, lease: &Lease, key: &Bytes) -> bool {
        let Some((_, keys)) = self.0.get(&lease.id()) else { return false };
        keys.contains(key) || keys.contains(&Bytes::new())
    }

    pub fn forget_given_up(&mut self) {
        self.0.retain(|_, (lease, _)| !lease.is_given_up());
    }
}

impl Dispatcher {
    /// Keeps the event unsettled, as a stall, until the sweep of its lease releases it.
    pub(super) fn hold_for_newer_replica(&mut self, id: EventId) {
        let job = self.add_job(id, None);
        if !self.may_start(id, Instant::now()) {
            return self.end_job(job, false);
        }
        let message = &self.events[id].envelope.id;
        let stall = self.wiring.outlet.identity().stalls.raise(
            StallKind::NewerFormat,
            format_args!(
                "message {message:?}, or an earlier one of its key, is in a newer format than \
                 this release reads: upgrade the service"
            ),
        );
        self.set_state(job, JobState::Unreadable { _stall: stall });
    }
}
