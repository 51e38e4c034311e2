//! The broker as its owner sees it, with the faults that tests inject.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use postroad_core::{
    Envelope, Result, Settings, SmolStr, async_trait,
    broker::{Address, Broker, Connector, Managed},
    transport::{DeadLetter, Identity, MicroserviceTransport},
};

use crate::{MemoryTransport, state::State, transport::Dialler};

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
    /// Default: 100,000, within 32 MiB, and ten times both while no service subscribes.
    ///
    /// What an existing service has yet to handle is kept whatever the limit.
    pub fn set_history_limit(&self, events: usize) {
        self.state.lock().history.events = events as u64;
    }

    /// Waits until nothing is being handled or retried, and no running replica has more to read.
    pub async fn settled(&self) {
        loop {
            let (written, writes, is_busy) = {
                let state = self.state.lock();
                let written = Arc::clone(&state.was_written).notified_owned();
                (written, state.writes, state.is_surely_busy())
            };
            if !is_busy && self.is_settled().await && self.state.lock().writes == writes {
                return;
            }
            written.await;
        }
    }

    async fn is_settled(&self) -> bool {
        let mut namespaces = Vec::new();
        for (name, namespace) in &self.state.lock().namespaces {
            // Nothing runs in an empty one, and a look at it would make its records again.
            if !namespace.store.is_empty() {
                namespaces.push(name.clone());
            }
        }
        for namespace in namespaces {
            if !self.is_settled_in(namespace).await.unwrap_or(false) {
                return false;
            }
        }
        true
    }

    async fn is_settled_in(&self, namespace: SmolStr) -> Result<bool> {
        let mut settings = Settings::default();
        settings.namespace = namespace.into();
        let state = Arc::clone(&self.state);
        let observer = Managed::new(Dialler { state, link: 0, ignores_outages: true });
        observer.init(&Identity::new("observer", settings)?).await?;
        observer.is_settled().await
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
        let (state, address) = (self.state.lock(), Address::of_dead_letters(service));
        let logs = state.namespaces.values().filter_map(|namespace| namespace.logs.get(&address));
        let mut letters = Vec::from_iter(logs.flat_map(|log| log.after(0)));
        letters.sort_by_key(|letter| letter.stored_at);
        letters.iter().map(|letter| letter.frame.to_dead_letter(|| "unnamed".into())).collect()
    }

    /// Begins an outage. Nothing is delivered or settled, transports are not ready, and emits and
    /// calls wait until the publish timeout. Data and leases survive it.
    pub fn begin_outage(&self) {
        self.state.lock().faults.is_down = true;
    }

    /// Ends the outage. Emits and calls that still wait go through, in order.
    pub fn end_outage(&self) {
        let mut state = self.state.lock();
        state.faults.is_down = false;
        state.wake_all();
    }

    /// Refuses dead letters, or takes them again.
    pub fn refuse_dead_letters(&self, refuse: bool) {
        self.state.lock().faults.refuses_dead_letters = refuse;
    }

    /// Fails the next `count` emits or calls with `PUBLISH_FAILED`, and stores none of them.
    pub fn fail_next_publishes(&self, count: usize) {
        self.state.lock().faults.publishes_to_fail = count;
    }

    /// Delivers each of the next `count` events twice, under one id.
    pub fn duplicate_next_events(&self, count: usize) {
        self.state.lock().faults.events_to_duplicate = count;
    }

    /// Loses every message and dead letter, and forgets services that are not running, as a
    /// restart with no data does. Running replicas go on.
    pub fn lose_data(&self) {
        let mut state = self.state.lock();
        state.wake_all();
        state.namespaces.clear();
    }
}

/// The bare adapter, without the faults and the prompt takeovers of a [`MemoryTransport`].
#[async_trait]
impl Connector for MemoryBroker {
    fn name(&self) -> &'static str {
        "memory"
    }

    async fn connect(&self, identity: &Identity) -> Result<Box<dyn Broker>> {
        let (state, link) = (Arc::clone(&self.state), self.state.lock().next_number());
        Dialler { state, link, ignores_outages: false }.connect(identity).await
    }
}

impl fmt::Debug for MemoryBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryBroker")
    }
}
