//! The broker as one app sees it.

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{
    Envelope, Error, ErrorKind, Pattern, Result, SmolStr, async_trait,
    broker::{Broker, Connector, Managed},
    check_name,
    transport::{
        Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};
use tokio::task::AbortHandle;

use crate::{
    MemoryBroker,
    link::Link,
    log::LinkId,
    state::{State, take_one},
};

/// This broker knows when a replica ends, so no lease has to run out for that. A long one makes
/// heartbeats rare, which lets a day pass at once on a paused clock.
const LEASE: Duration = Duration::from_secs(24 * 3600);

/// One app's connection to a [`MemoryBroker`].
///
/// A clone is the same connection: keep one to [`crash`](Self::crash) it. Each app needs its own,
/// from [`MemoryBroker::transport`].
#[derive(Clone)]
pub struct MemoryTransport(Arc<Inner>);

struct Inner {
    broker: MemoryBroker,
    link: LinkId,
    managed: Managed,
    replica: Mutex<SmolStr>,
    /// The task that holds the replica's [`Presence`].
    presence: Mutex<Option<AbortHandle>>,
}

/// Makes the links of one app.
pub(crate) struct Dialler {
    pub state: Arc<Mutex<State>>,
    pub link: LinkId,
    pub ignores_outages: bool,
}

#[async_trait]
impl Connector for Dialler {
    fn name(&self) -> &'static str {
        "memory"
    }

    async fn connect(&self, identity: &Identity) -> Result<Box<dyn Broker>> {
        let link = Link {
            id: self.link,
            state: Arc::clone(&self.state),
            namespace: identity.settings.namespace.as_str().into(),
            ignores_outages: self.ignores_outages,
        };
        drop(link.reach()?);
        Ok(Box::new(link))
    }
}

/// Says that a replica has ended when dropped. A task holds it, so that it also ends with its runtime.
struct Presence {
    state: Arc<Mutex<State>>,
    link: LinkId,
    replica: SmolStr,
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.listeners.remove(&self.link);
        state.ended.insert(self.replica.clone());
        state.wake_all();
    }
}

impl MemoryTransport {
    pub(crate) fn on(broker: MemoryBroker) -> Self {
        let (state, link) = (Arc::clone(&broker.state), broker.state.lock().next_number());
        let managed = Managed::new(Dialler { state, link, ignores_outages: false });
        Self(Arc::new(Inner {
            broker,
            link,
            managed,
            replica: Mutex::default(),
            presence: Mutex::default(),
        }))
    }

    /// A connection to a broker of its own for `memory://`, and for `memory://name` to the one that
    /// the process shares under that name.
    pub fn from_url(url: &str) -> Result<Self> {
        match url.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("memory")) {
            Some((_, "")) => Ok(MemoryBroker::new().transport()),
            Some((_, name)) if check_name("name", name.trim_end_matches('/')).is_ok() => {
                Ok(MemoryBroker::named(name.trim_end_matches('/')).transport())
            }
            // The URL may hold a password, so it stays out of the error.
            _ => Err(Error::new(
                ErrorKind::InvalidConfig,
                "write the URL as memory:// or memory://name, where the name is 1 to 64 of A-Z, \
                 a-z, 0-9, `.`, `_` and `-`",
            )),
        }
    }

    /// The broker that it connects to.
    pub fn broker(&self) -> &MemoryBroker {
        &self.0.broker
    }

    /// Acts as if the app's process had been killed: its handlers are cancelled, nothing that it
    /// does reaches the broker any more, and other replicas take over its work at once.
    pub fn crash(&self) {
        self.0.managed.crash();
        self.stop_listening();
    }

    fn stop_listening(&self) {
        let mut state = self.0.broker.state.lock();
        state.listeners.remove(&self.0.link);
        state.note_write();
    }

    fn fail_if_told_to(&self) -> Result<()> {
        if take_one(&mut self.0.broker.state.lock().faults.publishes_to_fail) {
            return Err(Error::new(ErrorKind::PublishFailed, "the broker refused the write"));
        }
        Ok(())
    }
}

impl Inner {
    fn end_presence(&self) {
        if let Some(task) = self.presence.lock().take() {
            task.abort();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.end_presence();
    }
}

#[async_trait]
impl MicroserviceTransport for MemoryTransport {
    fn name(&self) -> &'static str {
        self.0.managed.name()
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let mut identity = identity.clone();
        identity.settings.lease = LEASE;
        self.0.managed.init(&identity).await?;
        *self.0.replica.lock() = identity.replica;
        Ok(())
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let is_listener = !wanted.is_empty();
        let deliveries = self.0.managed.listen(wanted).await?;
        if is_listener {
            let (state, link) = (Arc::clone(&self.0.broker.state), self.0.link);
            state.lock().listeners.insert(link);
            let presence = Presence { state, link, replica: self.0.replica.lock().clone() };
            let task = tokio::spawn(async move {
                let _presence = presence;
                std::future::pending::<()>().await;
            });
            *self.0.presence.lock() = Some(task.abort_handle());
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        self.fail_if_told_to()?;
        self.0.managed.send(request).await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.fail_if_told_to()?;
        self.0.managed.emit(event).await
    }

    async fn destroy(&self) -> Result<()> {
        self.stop_listening();
        let destroyed = self.0.managed.destroy().await;
        self.0.end_presence();
        destroyed
    }

    fn health(&self) -> TransportHealth {
        if self.0.broker.state.lock().faults.is_down {
            return TransportHealth::down("the broker is down");
        }
        self.0.managed.health()
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.0.managed.sibling_patterns().await
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        self.0.managed.hand_over(pattern, event).await
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.0.managed.operations()
    }
}

impl fmt::Debug for MemoryTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryTransport")
    }
}
