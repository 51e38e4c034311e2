//! The limit on events that wait for a retry or for their key.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::{
    engine::read_ahead::Load,
    transport::{Identity, Lease, StallGuard, StallKind, Stalls},
};

/// Counts waiting events by stream, and at the limit pauses those streams that hold the most.
pub(super) struct Waiting {
    limit: Load,
    total: Load,
    by_lease: HashMap<usize, Load>,
    paused: Vec<(Lease, StallGuard)>,
    stalls: Stalls,
}

impl Waiting {
    pub fn new(Identity { settings, stalls, .. }: &Identity) -> Self {
        Self {
            limit: Load { messages: settings.max_waiting, bytes: settings.max_waiting_bytes },
            total: Load::default(),
            by_lease: HashMap::default(),
            paused: Vec::new(),
            stalls: stalls.clone(),
        }
    }

    pub fn add(&mut self, lease: &Lease, size: usize) {
        self.total.add(size);
        let own = self.by_lease.entry(lease.id()).or_default();
        own.add(size);
        let own = *own;
        let has_its_share = reaches(own, self.limit, 1.0 / self.by_lease.len() as f64);
        if has_its_share && reaches(self.total, self.limit, 1.0) && !lease.is_paused() {
            let why = format_args!(
                "{} events wait on retries or keys, so their stream is paused",
                self.total.messages
            );
            lease.set_paused(true);
            self.paused.push((lease.clone(), self.stalls.raise(StallKind::WaitingLimit, why)));
        }
    }

    pub fn remove(&mut self, lease: &Lease, size: usize) {
        self.total.remove(size);
        if let Entry::Occupied(mut own) = self.by_lease.entry(lease.id()) {
            own.get_mut().remove(size);
            if own.get().messages == 0 {
                own.remove();
            }
        }
    }

    /// Lets paused streams be read again once the total is well below the limit. Returns whether it did.
    pub fn resume_if_eased(&mut self) -> bool {
        let eased = !self.paused.is_empty() && !reaches(self.total, self.limit, 0.75);
        if eased {
            self.paused.drain(..).for_each(|(lease, _)| lease.set_paused(false));
        }
        eased
    }

    /// Whether all reading must stop, because the streams that go on have filled up too.
    ///
    /// What was already read when a stream paused can take it far over the limit. That part does
    /// not count, or one stream could stop all the others.
    pub fn is_overfull(&self) -> bool {
        if !reaches(self.total, self.limit, 1.5) {
            return false;
        }
        let mut counted = Load::default();
        for own in self.by_lease.values() {
            counted.messages += own.messages.min(self.limit.messages);
            counted.bytes += own.bytes.min(self.limit.bytes);
        }
        reaches(counted, self.limit, 1.5)
    }
}

fn reaches(load: Load, limit: Load, share: f64) -> bool {
    load.messages as f64 >= limit.messages as f64 * share
        || load.bytes as f64 >= limit.bytes as f64 * share
}
