//! The transport as users see it. It chooses the native transport or a dialect's, and passes all on.

use std::fmt;

use async_trait::async_trait;
use futures::future::BoxFuture;
use postroad_core::{
    Envelope, Pattern, Result,
    transport::{
        BrokerIds, Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};

use crate::{
    asena::AsenaTransport,
    bunsane::BunSaneTransport,
    config::Config,
    dialect::{Dialect, System},
    history::History,
    native::NativeTransport,
};

/// Events and calls over Redis Streams.
///
/// Each setting can also be given in the URL; `docs/redis.md` lists them.
pub struct RedisTransport {
    config: Config,
    chosen: Box<dyn MicroserviceTransport>,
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
        let chosen: Box<dyn MicroserviceTransport> = match config.dialect.clone() {
            None => Box::new(NativeTransport::new(config.clone())),
            Some(dialect) => match dialect.system {
                System::BunSane => Box::new(BunSaneTransport::new(config.clone(), dialect)),
                System::Asena => Box::new(AsenaTransport::new(config.clone(), dialect)),
            },
        };
        Self { config, chosen }
    }

    /// How many streams a first segment's keyed events are spread over, and so how many replicas
    /// can share them. The first keyed event fixes it. Default: 16.
    #[must_use]
    pub fn shards(self, shards: u16) -> Self {
        Self::with(Config { shards, ..self.config })
    }

    /// The most messages that share a stream entry, up to 64. Default: 32.
    #[must_use]
    pub fn batch(self, messages: usize) -> Self {
        Self::with(Config { batch: messages, ..self.config })
    }

    /// How much stays once every service is done with it.
    #[must_use]
    pub fn history(self, history: History) -> Self {
        Self::with(Config { history, ..self.config })
    }

    /// How many first segments the namespace may have before an emit to a new one is refused, and
    /// likewise how many inboxes. Default: 1,024.
    #[must_use]
    pub fn max_segments(self, segments: u32) -> Self {
        Self::with(Config { max_segments: segments, ..self.config })
    }

    /// Has an emit wait until this many of Redis's replicas have the event. Default: none.
    #[must_use]
    pub fn wait_for_replicas(self, replicas: u16) -> Self {
        Self::with(Config { wait_for_replicas: replicas, ..self.config })
    }

    /// Starts even on a Redis whose `allkeys-*` policy deletes streams when memory is full.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        Self::with(Config { allow_eviction: true, ..self.config })
    }

    /// Joins a BunSane or an Asena fleet, in its format. `docs/migration.md` says what holds there.
    #[must_use]
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self::with(Config { dialect: Some(dialect), ..self.config })
    }
}

#[async_trait]
impl MicroserviceTransport for RedisTransport {
    fn name(&self) -> &'static str {
        self.chosen.name()
    }

    fn check_service_name(&self, name: &str) -> Result<()> {
        self.chosen.check_service_name(name)
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        self.chosen.init(identity).await
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        self.chosen.listen(wanted).await
    }

    // `send` and `emit` return the chosen transport's future as it is. As `async fn` they would put
    // it into a second box, for every message.
    fn send<'this: 'future, 'future>(&'this self, request: Envelope) -> BoxFuture<'future, Reply> {
        self.chosen.send(request)
    }

    fn emit<'this: 'future, 'future>(
        &'this self,
        event: Envelope,
    ) -> BoxFuture<'future, Result<()>> {
        self.chosen.emit(event)
    }

    async fn destroy(&self) -> Result<()> {
        self.chosen.destroy().await
    }

    fn health(&self) -> TransportHealth {
        self.chosen.health()
    }

    async fn probe(&self) -> Result<()> {
        self.chosen.probe().await
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.chosen.sibling_patterns().await
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        self.chosen.hand_over(pattern, event).await
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.chosen.operations()
    }

    fn broker_ids(&self) -> Option<&dyn BrokerIds> {
        self.chosen.broker_ids()
    }
}

impl fmt::Debug for RedisTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisTransport").field("hosts", &self.config.hosts).finish_non_exhaustive()
    }
}
