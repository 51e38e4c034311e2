//! The broker as one app sees it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::MutexGuard;
use postroad_core::{
    Counter, Envelope, Error, ErrorKind, Pattern, Result, check_name,
    transport::{
        Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};

use crate::{
    MemoryBroker,
    link::{Connection, Link, pump},
    namespace::Replica,
    state::{Publish, Published, State},
};

/// One app's connection to a [`MemoryBroker`].
///
/// A clone is the same connection: keep one to [`crash`](Self::crash) it. Each app needs its own,
/// from [`MemoryBroker::transport`].
#[derive(Clone)]
pub struct MemoryTransport {
    broker: MemoryBroker,
    connection: Arc<OnceLock<Connection>>,
}

impl MemoryTransport {
    pub(crate) fn on(broker: MemoryBroker) -> Self {
        Self { broker, connection: Arc::default() }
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
        &self.broker
    }

    /// Acts as if the app's process had been killed: its handlers are cancelled, nothing that it
    /// does reaches the broker any more, and other replicas take over its work at once.
    pub fn crash(&self) {
        if let Some(connection) = self.connection.get() {
            self.broker.state.lock().crash(&connection.link);
        }
    }

    fn link(&self) -> Result<&Arc<Link>> {
        let unused = || Error::new(ErrorKind::Unavailable, "the transport has not been started");
        self.connection.get().map(|connection| &connection.link).ok_or_else(unused)
    }

    /// The broker's state, if this connection can reach it.
    pub(crate) fn reach(&self) -> Result<(MutexGuard<'_, State>, &Arc<Link>)> {
        let link = self.link()?;
        let state = self.broker.state.lock();
        state.check_reachable(link)?;
        Ok((state, link))
    }

    async fn publish(&self, link: &Arc<Link>, message: Publish) -> Result<()> {
        let published = self.broker.state.lock().publish(link, message)?;
        let mut confirmation = match published {
            Published::Now(None) => return Ok(()),
            Published::Now(Some(pause)) => {
                Box::pin(pause.wait()).await;
                return Ok(());
            }
            Published::Later(confirmation) => confirmation,
        };
        let limit = link.identity.settings.publish_timeout;
        let unconfirmed = |kind, why: &str| Err(Error::new(kind, why));
        // Boxed to keep the usual future small.
        match Box::pin(tokio::time::timeout(limit, &mut confirmation)).await {
            Ok(Ok(stored)) => stored,
            Ok(Err(_)) => unconfirmed(ErrorKind::Shutdown, "the app stopped during an outage"),
            Err(_) => unconfirmed(ErrorKind::PublishFailed, "the broker is down"),
        }
    }
}

#[async_trait]
impl MicroserviceTransport for MemoryTransport {
    fn name(&self) -> &'static str {
        "memory"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let mut state = self.broker.state.lock();
        let link = Arc::new(Link::new(state.next_number(), identity.clone()));
        state.check_reachable(&link)?;
        state.namespace(&link);
        drop(state);
        self.connection.set(Connection { broker: self.broker.clone(), link }).map_err(|_| {
            let fix =
                "this transport belongs to another app: take a new one from `broker.transport()`";
            Error::new(ErrorKind::InvalidConfig, fix)
        })
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if wanted.is_empty() {
            return Ok(deliveries);
        }
        let (mut state, link) = self.reach()?;
        let space = state.namespace(link);
        if space.replicas.contains_key(&link.id) {
            return Err(Error::new(ErrorKind::InvalidConfig, "this transport listens already"));
        }
        let (broker, link) = (self.broker.clone(), Arc::clone(link));
        space.join(Replica {
            broker: broker.clone(),
            link: Arc::clone(&link),
            feed: feed.clone(),
            wanted,
            reads: Default::default(),
        });
        drop(state);
        let supervisor = link.identity.supervisor.clone();
        tokio::spawn(
            supervisor.watch("the memory reader", pump(Connection { broker, link }, feed)),
        );
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        let link = self.link()?;
        let call = link.calls.register(request.id.clone());
        self.publish(link, Publish::Request(Arc::new(request))).await?;
        call.reply().await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        let link = self.link()?;
        self.publish(link, Publish::Event(Arc::new(event))).await?;
        // A loop of emits would otherwise keep the thread.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        if let Ok(link) = self.link() {
            self.broker.state.lock().disconnect(link);
        }
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        match self.reach() {
            Ok(_) => TransportHealth::default().with_latency(Duration::ZERO),
            Err(error) => TransportHealth::down(error.message()),
        }
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        let (mut state, link) = self.reach()?;
        let service = state.namespace(link).services.get(&link.identity.service);
        Ok(service.into_iter().flat_map(|service| &service.patterns).cloned().collect())
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        let (mut state, link) = self.reach()?;
        let history_limit = state.history_limit;
        let Identity { service, counters, .. } = &link.identity;
        let trimmed = state.namespace(link).hand_over(service, pattern, event, history_limit);
        counters.add(Counter::UnsubscribedTrimmed, trimmed);
        Ok(())
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

impl fmt::Debug for MemoryTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryTransport")
    }
}
