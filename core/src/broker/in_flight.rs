//! The messages of a group that one reader has fetched and not yet settled.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    Outcome, Tag,
    settler::{Mailbox, Settlements},
};
use crate::{
    cluster::{Position, ProgressRecord},
    transport::{Lease, Progress},
};

/// The messages that the reader holds under one lease.
pub(super) struct InFlight {
    pub lease: Lease,
    pub mailbox: Arc<Mailbox>,
    pub held: Mutex<HashMap<Position, Held>>,
    /// The latest moment at which the fetch that is under way can take a message.
    pub fetch_ends_by: Mutex<Option<Instant>>,
    /// Rung by the first message after a time with none.
    pub has_messages: Notify,
}

pub(super) struct Held {
    pub tag: Tag,
    pub deaths: u32,
    pub progress: Option<Box<Progress>>,
}

impl InFlight {
    pub fn new(lease: Lease) -> Self {
        Self {
            lease,
            mailbox: Arc::default(),
            held: Mutex::default(),
            fetch_ends_by: Mutex::default(),
            has_messages: Notify::new(),
        }
    }

    /// Waits for a message. Until then the lease covers nothing, so it has no end.
    pub async fn rest(&self) {
        const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
        {
            let held = self.held.lock();
            if !held.is_empty() {
                return;
            }
            self.lease.renew(Instant::now() + FOREVER);
        }
        self.has_messages.notified().await;
    }

    /// What the next holders need to know of the messages that have new progress or were released.
    pub fn records(&self, pending: &mut Settlements) -> BTreeMap<Position, ProgressRecord> {
        let mut records = BTreeMap::new();
        if pending.progress.is_empty() && pending.released.is_empty() {
            return records;
        }
        for position in &pending.done {
            pending.progress.remove(position);
        }
        // After the lease is lost the broker takes the messages back, which counts as a death.
        let can_release = !self.lease.is_lost(Instant::now());
        let noted = pending.progress.keys().map(|position| (position, false));
        let released = pending.released.iter().map(|position| (position, can_release));
        let mut held = self.held.lock();
        for (position, released) in noted.chain(released) {
            let Some(held) = held.get_mut(position) else { continue };
            if let Some(progress) = pending.progress.get(position) {
                held.progress = Some(Box::new(progress.clone()));
            } else if !released {
                continue;
            }
            let (delivery, deaths) = (held.tag.delivery, held.deaths);
            let progress = held.progress.as_deref().cloned();
            records.insert(*position, ProgressRecord { delivery, deaths, released, progress });
        }
        records
    }

    pub fn outcomes(&self, pending: &Settlements) -> Vec<(Tag, Outcome)> {
        let mut settled = Vec::from_iter(pending.done.iter().map(|at| (at, Outcome::Done)));
        // After the lease is lost, a release could take a message from its next holder.
        if !pending.released.is_empty() && !self.lease.is_lost(Instant::now()) {
            settled.extend(pending.released.iter().map(|at| (at, Outcome::Released)));
            settled.sort_unstable_by_key(|(position, _)| **position);
        }
        let held = self.held.lock();
        let tagged = |(position, outcome)| Some((held.get(position)?.tag.clone(), outcome));
        settled.into_iter().filter_map(tagged).collect()
    }
}
