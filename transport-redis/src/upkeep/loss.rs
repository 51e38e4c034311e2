//! Noticing that Redis has come back without entries that it had.
//!
//! A restart from an old snapshot, or a failover to a replica that lagged, loses the newest writes.
//! So a process remembers the last entry that it saw in each topic, and after a reconnect asks
//! whether that one is still there.

use std::{fmt::Display, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use postroad_core::Counter;
use tokio::time::Instant;

use crate::{names::Topic, registry::Registry, script::Call, shared::Shared, wire::EntryId};

/// One loss shows in many streams at once, so only one is logged in this time.
const LOG_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Losses {
    shared: Arc<Shared>,
    registry: Arc<Registry>,
    last_seen: Mutex<HashMap<Topic, Seen>>,
    /// Entries from before a reconnect.
    unchecked: Mutex<Vec<(Topic, Seen)>>,
    logged_at: Mutex<Option<Instant>>,
}

struct Seen {
    stream: String,
    id: EntryId,
    /// How many connections had been dialled by then.
    dials: u64,
}

impl Losses {
    pub fn new(shared: Arc<Shared>, registry: Arc<Registry>) -> Self {
        Self {
            shared,
            registry,
            last_seen: Mutex::default(),
            unchecked: Mutex::default(),
            logged_at: Mutex::default(),
        }
    }

    /// Remembers an entry that Redis has confirmed or delivered.
    pub fn saw(&self, topic: &Topic, stream: &str, id: EntryId) {
        let (dials, mut last_seen) = (self.shared.servers.dials(), self.last_seen.lock());
        match last_seen.get_mut(topic) {
            Some(last) if last.dials == dials => {
                if id > last.id {
                    stream.clone_into(&mut last.stream);
                    last.id = id;
                }
            }
            _ => {
                let older =
                    last_seen.insert(topic.clone(), Seen { stream: stream.into(), id, dials });
                self.unchecked.lock().extend(older.map(|older| (topic.clone(), older)));
            }
        }
    }

    /// Looks for the entries from before the last reconnect.
    pub async fn check(&self) {
        let dials = self.shared.servers.dials();
        let mut unchecked = std::mem::take(&mut *self.unchecked.lock());
        for (topic, seen) in self.last_seen.lock().iter_mut() {
            if seen.dials != dials {
                unchecked.push((topic.clone(), Seen { stream: seen.stream.clone(), ..*seen }));
                seen.dials = dials;
            }
        }
        join_all(unchecked.into_iter().map(|(topic, seen)| self.check_entry(topic, seen))).await;
    }

    async fn check_entry(&self, topic: Topic, seen: Seen) {
        let keys = self.shared.keys.topic(&topic);
        // `service remove` deletes a service's own topics on purpose.
        if topic.owner().is_some() && !self.registry.current().topics.contains_key(&topic) {
            return;
        }
        // Release 0.1.0 leaves no record of trimming a hand-over.
        let is_trimmed_by_others =
            self.shared.keys.is_trimmed_by_others(&topic) || matches!(topic, Topic::HandOver(..));
        let call = Call::new("is_lost")
            .key("meta", &keys.meta())
            .key("stream", &seen.stream)
            .text("id", seen.id)
            .flag("is_trimmed_by_others", is_trimmed_by_others);
        match self.shared.servers.query(&seen.stream, call.build()).await {
            Ok(false) => {}
            Ok(true) => {
                self.last_seen.lock().retain(|own, last| *own != topic || last.id != seen.id);
                self.report(format_args!("{} no longer has the entry {}", seen.stream, seen.id));
            }
            Err(fault) if fault.is_transient() => self.unchecked.lock().push((topic, seen)),
            Err(fault) => tracing::warn!("could not check {} for lost data: {fault}", seen.stream),
        }
    }

    pub fn report(&self, what: impl Display) {
        self.shared.identity.counters.add(Counter::DataLosses, 1);
        let mut logged_at = self.logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() > LOG_PAUSE) {
            *logged_at = Some(Instant::now());
            tracing::error!("Redis has lost data, and events may be gone with it: {what}");
        }
    }
}
