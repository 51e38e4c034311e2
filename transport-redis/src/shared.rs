//! What every task of one transport needs: its settings, its servers and the names of its keys.

use parking_lot::Mutex;
use postroad_core::{
    Result,
    transport::{Identity, PendingCalls, Vitals},
};
use tokio::{runtime::Handle, task::JoinSet};

use crate::{
    clock::{BrokerClock, Latency},
    config::Config,
    connection::Servers,
    names::Keyspace,
};

pub(crate) struct Shared {
    pub identity: Identity,
    pub config: Config,
    pub keys: Box<dyn Keyspace>,
    pub servers: Servers,
    pub calls: PendingCalls,
    pub vitals: Vitals,
    /// The clock of the server that has the registry.
    pub clock: BrokerClock,
    pub latency: Latency,
    /// It is `None` once the transport has closed.
    tasks: Mutex<Option<JoinSet<()>>>,
    /// Tasks run where the transport started, since an emit may be polled on another runtime.
    runtime: Handle,
}

impl Shared {
    pub fn new(config: Config, identity: Identity, keys: Box<dyn Keyspace>) -> Result<Self> {
        Ok(Self {
            servers: Servers::new(&config, identity.settings.publish_timeout)?,
            identity,
            config,
            keys,
            calls: PendingCalls::default(),
            vitals: Vitals::default(),
            clock: BrokerClock::default(),
            latency: Latency::default(),
            tasks: Mutex::new(Some(JoinSet::new())),
            runtime: Handle::current(),
        })
    }

    /// Runs `task` until it ends or the transport closes. Its panic fails the app.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_on(self.identity.supervisor.watch(name, task), &self.runtime);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.tasks.lock().is_none()
    }

    /// Ends the tasks, fails the waiting calls and closes the connections.
    pub fn close(&self) {
        let tasks = self.tasks.lock().take();
        drop(tasks);
        self.calls.close();
        self.servers.close();
    }
}
