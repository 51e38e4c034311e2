//! All that the broker holds, under one lock.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use postroad_core::{
    Envelope, SmolStr,
    broker::{Address, Entry, History},
};
use tokio::{sync::Notify, time::Instant};

use crate::log::{LinkId, Log};

#[derive(Default)]
pub(crate) struct State {
    pub namespaces: HashMap<SmolStr, Namespace>,
    pub history: History,
    /// Every event and request, if the broker records them.
    pub journal: Option<Vec<Arc<Envelope>>>,
    pub faults: Faults,
    /// The links of replicas that listen.
    pub listeners: HashSet<LinkId>,
    /// The ids of replicas that listened and have ended.
    pub ended: HashSet<SmolStr>,
    /// Goes up at each write, so that a look at several places can tell that none changed meanwhile.
    pub writes: u64,
    pub was_written: Arc<Notify>,
    /// When the clock was first read, by tokio's and by the system's.
    clock: Option<(Instant, u64)>,
    latest_number: u64,
}

#[derive(Default)]
pub(crate) struct Faults {
    pub is_down: bool,
    pub refuses_dead_letters: bool,
    pub publishes_to_fail: usize,
    pub events_to_duplicate: usize,
}

#[derive(Default)]
pub(crate) struct Namespace {
    pub logs: HashMap<Address, Log>,
    pub store: BTreeMap<String, Entry>,
    /// For each key that someone has waited on.
    pub key_changes: HashMap<String, Arc<Notify>>,
}

impl State {
    /// A number that is never given again, for ids and versions.
    pub fn next_number(&mut self) -> u64 {
        self.latest_number += 1;
        self.latest_number
    }

    /// Unix milliseconds that pass with tokio's clock.
    pub fn now(&mut self) -> u64 {
        let (then, millis) = *self.clock.get_or_insert_with(|| (Instant::now(), Envelope::now()));
        millis + then.elapsed().as_millis() as u64
    }

    pub fn namespace(&mut self, name: &SmolStr) -> &mut Namespace {
        self.namespaces.entry(name.clone()).or_default()
    }

    pub fn log(&mut self, namespace: &SmolStr, address: &Address) -> &mut Log {
        self.namespace(namespace).logs.entry(address.clone()).or_default()
    }

    pub fn note_write(&mut self) {
        self.writes += 1;
        self.was_written.notify_waiters();
    }

    /// Makes everyone who waits look again.
    pub fn wake_all(&mut self) {
        for namespace in self.namespaces.values() {
            namespace.logs.values().for_each(|log| log.has_news.notify_waiters());
            namespace.key_changes.values().for_each(|change| change.notify_waiters());
        }
        self.note_write();
    }

    /// Whether work is surely under way. It is quick to ask, but false does not mean that there is none.
    pub fn is_surely_busy(&self) -> bool {
        let logs = || self.namespaces.values().flat_map(|namespace| namespace.logs.values());
        let groups = || logs().flat_map(|log| log.groups.values());
        // After a loss of data, a replica that is in no group has yet to put its records back.
        let has_joined = |link| groups().any(|group| group.readers.values().any(|it| it == link));
        groups().any(|group| group.holds_any()) || !self.listeners.iter().all(has_joined)
    }
}

/// Uses up one of a counted fault, and says whether any was left.
pub(crate) fn take_one(left: &mut usize) -> bool {
    let had_one = *left > 0;
    *left -= usize::from(had_one);
    had_one
}
