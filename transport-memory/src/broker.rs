//! The broker as its owner sees it, with the faults that tests inject.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use postroad_core::{Envelope, transport::DeadLetter};

use crate::{MemoryTransport, state::State};

/// A broker in this process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryBroker {
    pub(crate) state: Arc<Mutex<State>>,
}

impl MemoryBroker {
    /// An empty broker that shares nothing with any other.
    pub fn new() -> Self {
        Self::default()
    }

    /// The broker behind `memory://name`. It lives as long as the process.
    pub fn named(name: &str) -> Self {
        static NAMED: Mutex<BTreeMap<String, MemoryBroker>> = Mutex::new(BTreeMap::new());
        NAMED.lock().entry(name.into()).or_default().clone()
    }

    /// A new broker that also keeps every event and call, without limit, for
    /// [`events`](Self::events) and [`calls`](Self::calls).
    pub fn recording() -> Self {
        let broker = Self::new();
        broker.state.lock().journal = Some(Vec::new());
        broker
    }

    /// A connection for one app.
    pub fn transport(&self) -> MemoryTransport {
        MemoryTransport::on(self.clone())
    }

    /// Sets how many events of each first segment are kept for services that have yet to start.
    /// Default: 100,000, within 32 MiB, and ten times that count while no service subscribes.
    ///
    /// What an existing service has yet to handle is kept whatever the limit.
    pub fn set_history_limit(&self, events: usize) {
        self.state.lock().history_limit = Some(events);
    }

    /// Waits until nothing is being handled or retried, and no running replica has more to read.
    pub async fn settled(&self) {
        let settled = self.state.lock().watch_settled();
        let _ = settled.await;
    }

    /// Every event that a [`recording`](Self::recording) broker has confirmed, in order.
    pub fn events(&self) -> Vec<Envelope> {
        self.recorded(|message| message.deadline.is_none())
    }

    /// Every request that a [`recording`](Self::recording) broker has taken, in order.
    pub fn calls(&self) -> Vec<Envelope> {
        self.recorded(|message| message.deadline.is_some())
    }

    fn recorded(&self, wanted: impl Fn(&Envelope) -> bool) -> Vec<Envelope> {
        let state = self.state.lock();
        let messages = state.journal.iter().flatten().map(Arc::as_ref);
        messages.filter(|message| wanted(message)).cloned().collect()
    }

    /// The dead letters of `service` in every namespace, oldest first.
    pub fn dead_letters(&self, service: &str) -> Vec<DeadLetter> {
        let state = self.state.lock();
        let stores = state.namespaces.values().filter_map(|space| space.dead_letters.get(service));
        let letters: BTreeMap<_, _> = stores.flatten().collect();
        letters.into_values().cloned().collect()
    }

    /// Begins an outage. Nothing is delivered or settled, transports are not ready, and emits and
    /// calls wait until the publish timeout. Data and leases survive it.
    pub fn begin_outage(&self) {
        self.state.lock().is_down = true;
    }

    /// Ends the outage. Emits and calls that still wait go through, in order.
    pub fn end_outage(&self) {
        self.state.lock().come_back();
    }

    /// Refuses dead letters, or takes them again.
    pub fn refuse_dead_letters(&self, refuse: bool) {
        self.state.lock().refuses_dead_letters = refuse;
    }

    /// Fails the next `count` emits or calls with `PUBLISH_FAILED`, and stores none of them.
    pub fn fail_next_publishes(&self, count: usize) {
        self.state.lock().publishes_to_fail = count;
    }

    /// Delivers each of the next `count` events twice, under one id.
    pub fn duplicate_next_events(&self, count: usize) {
        self.state.lock().events_to_duplicate = count;
    }

    /// Loses every message and dead letter, and forgets services that are not running, as a
    /// restart with no data does. Running replicas go on.
    pub fn lose_data(&self) {
        self.state.lock().lose_data(None);
    }
}

impl fmt::Debug for MemoryBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryBroker")
    }
}
