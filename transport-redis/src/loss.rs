//! Noticing that Redis has come back without entries that it had.
//!
//! A restart from an old snapshot, or a failover to a replica that lagged, loses the newest writes.
//! So a process remembers the last entry that it saw in each family, and after a reconnect asks
//! whether that one is still there.

use std::{fmt::Display, time::Duration};

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use postroad_core::Counter;
use tokio::time::Instant;

use crate::{hub::Hub, names::Family, script, wire::EntryId};

/// One loss shows in many streams at once.
const LOG_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Losses {
    last_seen: Mutex<HashMap<Family, Seen>>,
    /// Entries from before a reconnect.
    unchecked: Mutex<Vec<(Family, Seen)>>,
    logged_at: Mutex<Option<Instant>>,
}

struct Seen {
    stream: String,
    id: EntryId,
    /// How many connections had been dialled by then.
    dials: u64,
}

impl Losses {
    /// Notes an entry that Redis has confirmed or delivered.
    pub fn saw(&self, hub: &Hub, family: &Family, stream: &str, id: EntryId) {
        let (dials, mut last_seen) = (hub.servers.dials(), self.last_seen.lock());
        match last_seen.get_mut(family) {
            Some(last) if last.dials == dials => {
                if id > last.id {
                    stream.clone_into(&mut last.stream);
                    last.id = id;
                }
            }
            _ => {
                let older =
                    last_seen.insert(family.clone(), Seen { stream: stream.into(), id, dials });
                self.unchecked.lock().extend(older.map(|older| (family.clone(), older)));
            }
        }
    }

    /// Looks for the entries from before the last reconnect.
    pub async fn check(&self, hub: &Hub) {
        let dials = hub.servers.dials();
        let mut unchecked = std::mem::take(&mut *self.unchecked.lock());
        for (family, seen) in self.last_seen.lock().iter_mut() {
            if seen.dials != dials {
                unchecked.push((family.clone(), Seen { stream: seen.stream.clone(), ..*seen }));
                seen.dials = dials;
            }
        }
        join_all(unchecked.into_iter().map(|(family, seen)| self.check_entry(hub, family, seen)))
            .await;
    }

    async fn check_entry(&self, hub: &Hub, family: Family, seen: Seen) {
        let keys = hub.names.family(&family);
        // `service remove` deletes a service's own families on purpose.
        if family.owner().is_some() && !hub.registry.current().families.contains_key(&family) {
            return;
        }
        // Peers, and release 0.1.0 in a hand-over, trim without leaving a note.
        let is_trimmed_unseen = keys.is_foreign() || matches!(family, Family::HandOver(..));
        let call =
            script::call("is_lost", (keys.meta(), &seen.stream), (seen.id, is_trimmed_unseen));
        match hub.servers.query(&seen.stream, call).await {
            Ok(false) => {}
            Ok(true) => {
                self.last_seen.lock().retain(|own, last| *own != family || last.id != seen.id);
                self.report(
                    hub,
                    format_args!("{} no longer has the entry {}", seen.stream, seen.id),
                );
            }
            Err(fault) if fault.is_passing() => self.unchecked.lock().push((family, seen)),
            Err(fault) => tracing::warn!("could not check {} for lost data: {fault}", seen.stream),
        }
    }

    pub fn report(&self, hub: &Hub, what: impl Display) {
        hub.identity.counters.add(Counter::DataLosses, 1);
        let mut logged_at = self.logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() > LOG_PAUSE) {
            *logged_at = Some(Instant::now());
            tracing::error!("Redis has lost data, and events may be gone with it: {what}");
        }
    }
}
