//! The transport as users and the engine see it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use futures::{FutureExt, future::Map};
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Pattern, Result,
    transport::{
        BrokerIds, Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};
use tokio::{
    sync::oneshot::{self, error::RecvError},
    time::timeout,
};

use crate::{
    Dialect, History,
    config::Config,
    connection::command,
    consumer::Consumer,
    dialect,
    hub::Hub,
    names::Family,
    subscriber,
    wire::{self, EntryId},
    writer::{self, Content, Failure, Place, Write},
};

/// How long a stop waits for Redis. What is not written by then is delivered again.
const CLOSING: Duration = Duration::from_secs(3);

/// Events and calls over Redis Streams.
///
/// Each setting can also be given in the URL; `docs/redis.md` lists them.
pub struct RedisTransport {
    config: Config,
    hub: OnceLock<Arc<Hub>>,
    consumer: OnceLock<Arc<Consumer>>,
}

impl RedisTransport {
    /// A transport for `redis://`, `redis+sentinel://` or `redis+cluster://`, or with TLS their
    /// `rediss` forms. It connects when the app starts.
    pub fn new(url: &str) -> Result<Self> {
        Config::from_url(url).map(Self::with)
    }

    /// A transport for `REDIS_HOST`, `REDIS_PORT`, `REDIS_PASSWORD` and `REDIS_DB`, which default
    /// to database 0 of `localhost:6379`.
    pub fn from_env() -> Result<Self> {
        Config::from_variables(|name| std::env::var(name).ok()).map(Self::with)
    }

    fn with(config: Config) -> Self {
        Self { config, hub: OnceLock::new(), consumer: OnceLock::new() }
    }

    /// How many streams a first segment's keyed events are spread over, and so how many replicas
    /// can share them. The first keyed event fixes it. Default: 16.
    #[must_use]
    pub fn shards(mut self, shards: u16) -> Self {
        self.config.shards = shards;
        self
    }

    /// The most messages that share a stream entry, up to 64. Default: 32.
    #[must_use]
    pub fn batch(mut self, messages: usize) -> Self {
        self.config.batch = messages;
        self
    }

    /// How much stays once every service is done with it.
    #[must_use]
    pub fn history(mut self, history: History) -> Self {
        self.config.history = history;
        self
    }

    /// How many first segments the namespace may have before an emit to a new one is refused, and
    /// likewise how many inboxes. Default: 1,024.
    #[must_use]
    pub fn max_segments(mut self, segments: u32) -> Self {
        self.config.max_segments = segments;
        self
    }

    /// Has an emit wait until this many of Redis's replicas have the event. Default: none.
    #[must_use]
    pub fn wait_for_replicas(mut self, replicas: u16) -> Self {
        self.config.wait_for_replicas = replicas;
        self
    }

    /// Starts even on a Redis whose `allkeys-*` policy deletes streams when memory is full.
    #[must_use]
    pub fn allow_eviction(mut self) -> Self {
        self.config.allow_eviction = true;
        self
    }

    /// Joins a BunSane or an Asena fleet, in its format. `docs/migration.md` says what holds there.
    #[must_use]
    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.config.dialect = Some(dialect);
        self
    }

    pub(crate) fn hub(&self) -> Result<&Arc<Hub>> {
        let early =
            || Error::new(ErrorKind::InvalidConfig, "the Redis transport has not been initialised");
        self.hub.get().ok_or_else(early)
    }

    /// Queues an event where its receivers read it.
    fn publish(&self, event: Envelope, keeps_id: bool) -> Result<Confirmation> {
        let hub = self.hub()?;
        let family = hub.names.family_of(&event);
        let alone = as_peer_entry(hub, hub.peer(), &family, &event, keeps_id)?;
        self.add_event(family, event, alone)
    }

    /// Queues an event. Without `alone` it is written in the native format.
    pub(crate) fn add_event(
        &self,
        family: Family,
        event: Envelope,
        alone: Option<redis::Cmd>,
    ) -> Result<Confirmation> {
        let hub = self.hub()?;
        wire::check_lengths(&event).map_err(|flaw| Error::new(ErrorKind::TooLarge, flaw))?;
        let (sender, outcome) = oneshot::channel();
        let content = Content::Event(event, Some(sender));
        hub.writers.push(hub, Write::new(hub, Place::Events(family), content, alone))?;
        Ok(outcome.map(|outcome| match outcome {
            Ok(outcome) => outcome.map_err(|failure| failure.error),
            Err(_) => Err(writer::closed()),
        }))
    }
}

/// The outcome of a queued event. It holds no envelope, which keeps the futures around it small.
type Confirmation =
    Map<oneshot::Receiver<Outcome>, fn(Result<Outcome, RecvError>) -> Result<EntryId>>;
type Outcome = Result<EntryId, Failure>;

/// The command that writes the event as an entry of `peer`, if there is one.
fn as_peer_entry(
    hub: &Hub,
    peer: Option<&dyn dialect::Peer>,
    family: &Family,
    event: &Envelope,
    keeps_id: bool,
) -> Result<Option<redis::Cmd>> {
    let fields = peer.map(|peer| peer.write_event(event, keeps_id)).transpose()?;
    Ok(fields.map(|fields| dialect::add_entry(hub.names.family(family).stream(), &fields)))
}

fn used_twice<T>(_: T) -> Error {
    Error::new(ErrorKind::InvalidConfig, "a Redis transport serves one app, once: make a new one")
}

#[async_trait]
impl MicroserviceTransport for RedisTransport {
    fn name(&self) -> &'static str {
        "redis"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        self.config.check()?;
        let mut config = self.config.clone();
        if config.dialect.is_some() {
            config.history = Dialect::history(config.history);
        }
        let hub = Hub::connect(config, identity.clone()).await?;
        self.hub.set(hub).inspect_err(|spare| spare.close()).map_err(used_twice)
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            let consumer = Consumer::new(Arc::clone(self.hub()?), wanted, feed);
            self.consumer.set(Arc::clone(&consumer)).map_err(used_twice)?;
            consumer.start().await?;
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        let hub = self.hub()?;
        wire::check_lengths(&request).map_err(|flaw| Error::new(ErrorKind::TooLarge, flaw))?;
        let fields = hub.peer().map(|peer| peer.write_request(&request)).transpose()?;
        let stream = || hub.names.requests(&request.subject, request.target.as_deref());
        let alone = fields.map(|fields| dialect::add_entry(&stream(), &fields));
        let mut reply = std::pin::pin!(hub.calls.register(request.id.clone()).reply());
        if hub.publishes_replies() && !*hub.is_subscribed.borrow() {
            tokio::select! {
                ready = Box::pin(subscriber::ready(hub)) => ready?,
                stopped = &mut reply => return stopped,
            }
        }
        let place = Place::Requests(request.subject.clone(), request.target.clone());
        hub.writers.push(hub, Write::new(hub, place, Content::Request(request), alone))?;
        reply.await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.publish(event, true)?.await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        let Some(hub) = self.hub.get().filter(|hub| !hub.is_closed()) else { return Ok(()) };
        hub.calls.close();
        let farewell = async {
            hub.writers.flushed().await;
            if let Some(consumer) = self.consumer.get() {
                consumer.leave().await?;
            }
            hub.trimmer.trim_active(hub).await;
            hub.expiries.write(hub).await?;
            let replies = &hub.reply_address;
            Result::<()>::Ok(hub.servers.query(replies, command!("DEL", replies)).await?)
        };
        // Leases and expiry clean up after a stop that Redis missed, so that is no failure.
        match timeout(CLOSING, farewell).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("stopped without telling Redis: {error}"),
            Err(_) => tracing::warn!("stopped without telling Redis, which does not answer"),
        }
        hub.close();
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        match self.hub.get().filter(|hub| !hub.is_closed()) {
            Some(hub) => hub.vitals.health().with_latency(*hub.latency.lock()),
            None => TransportHealth::down("not connected"),
        }
    }

    async fn probe(&self) -> Result<()> {
        let hub = self.hub()?;
        let key = hub.names.registry("probe");
        let written = hub.servers.query::<()>(&key, command!("SET", &key, 1, "PX", 100)).await;
        if written.as_ref().is_err_and(|fault| fault.is_out_of_memory()) {
            hub.trimmer.make_room(hub, hub.servers.slot(&key)).await;
        }
        Ok(written?)
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        match self.consumer.get() {
            Some(consumer) => consumer.advert.sibling_patterns(self.hub()?).await,
            None => Ok(Vec::new()),
        }
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        let hub = self.hub()?;
        let family = Family::HandOver(hub.identity.service.clone(), pattern.clone());
        let peer = hub.peer_of(&hub.names.family(&family));
        let alone = as_peer_entry(hub, peer, &family, &event, true)?;
        self.add_event(family, event, alone)?.await.map(drop)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }

    fn broker_ids(&self) -> Option<&dyn BrokerIds> {
        self.config.dialect.as_ref().map(|_| self as _)
    }
}

#[async_trait]
impl BrokerIds for RedisTransport {
    async fn emit_unnamed(&self, event: Envelope) -> Result<MessageId> {
        self.publish(event, false)?.await.map(MessageId::from)
    }
}

impl Drop for RedisTransport {
    fn drop(&mut self) {
        self.hub.get().inspect(|hub| hub.close());
    }
}

impl fmt::Debug for RedisTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisTransport").field("hosts", &self.config.hosts).finish_non_exhaustive()
    }
}
