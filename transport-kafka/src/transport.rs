//! The transport that an app is given.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use postroad_core::{
    Envelope, Error, ErrorKind, Pattern, Result,
    transport::{
        Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};
use tokio::{runtime::Handle, time::timeout};

use crate::{
    Dialect, ExternalTopic,
    asena::{AsenaFormat, AsenaOperations},
    broker::Broker,
    config::{Config, invalid},
    directory::Directory,
    external::Externals,
    format::Format,
    format_operations::FormatOperations,
    listener::Listener,
    names::{Names, Place},
    native::{NativeFormat, NativeOperations, event_record},
    registry::Registry,
    replies::Replies,
    threads::blocking,
};

/// How long a stop waits for the last commits and writes.
const CLOSING: Duration = Duration::from_secs(3);

/// Carries events and calls over Apache Kafka. It connects when the app starts.
pub struct KafkaTransport {
    config: Config,
    connection: OnceLock<Connection>,
    registry: OnceLock<Arc<Registry>>,
    listener: Mutex<Option<Listener>>,
}

struct Connection {
    broker: Arc<Broker>,
    directory: Arc<Directory>,
    replies: Arc<Replies>,
    operations: Arc<dyn FormatOperations>,
}

impl Connection {
    /// Connects to Kafka, which blocks.
    fn open(config: Config, identity: Identity, runtime: Handle) -> Result<Self> {
        config.check()?;
        let (format, operations) = choose_format(&config, &identity);
        if let Some(topic) = config.externals.iter().find(|topic| format.owns(&topic.name)) {
            let name = &topic.name;
            return Err(invalid(format!("external topic {name} is one of the namespace's own")));
        }
        let broker = Broker::new(config, identity, format, runtime)?;
        let directory = Directory::new(&broker);
        let replies = Replies::new(&broker, &directory);
        let connection = Self { broker, directory, replies, operations };
        connection.broker.connect()?;
        Ok(connection)
    }
}

/// Apart from the configuration, only this asks whether there is a dialect.
fn choose_format(
    config: &Config,
    identity: &Identity,
) -> (Box<dyn Format>, Arc<dyn FormatOperations>) {
    let externals = Externals(config.externals.clone());
    match &config.dialect {
        Some(dialect) => {
            let format = AsenaFormat::new(dialect, identity, externals);
            (Box::new(format), Arc::new(AsenaOperations::default()))
        }
        None => {
            let names = Names::new(&identity.settings.namespace);
            (Box::new(NativeFormat { names, externals }), Arc::new(NativeOperations))
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.broker.close();
    }
}

impl KafkaTransport {
    /// A transport for `kafka://[user:password@]host[:port][,host…][?setting=value&…]`.
    ///
    /// A setting has the name of one of the methods below, or is one of librdkafka's.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self {
            config: Config::from_url(url)?,
            connection: OnceLock::new(),
            registry: OnceLock::new(),
            listener: Mutex::default(),
        })
    }

    /// The partitions of new event topics, and so the most replicas that share a service's events.
    /// Default: 12.
    #[must_use]
    pub fn partitions(mut self, count: u16) -> Self {
        self.config.event_partitions = count;
        self
    }

    /// The partitions of new request and reply topics, and so the most replicas that share a
    /// service's calls. Default: 6.
    #[must_use]
    pub fn request_partitions(mut self, count: u16) -> Self {
        self.config.request_partitions = count;
        self
    }

    /// The replication factor of new topics. Default: 3, or the brokers' default if that is higher,
    /// and at most one copy on each broker.
    #[must_use]
    pub fn replication(mut self, factor: u16) -> Self {
        self.config.replication = Some(factor);
        self
    }

    /// Whether missing topics are created. If not, an error names the one that is missing.
    /// Default: true.
    #[must_use]
    pub fn create_topics(mut self, create: bool) -> Self {
        self.config.create_topics = create;
        self
    }

    /// Adds a topic that others own, to emit to or to handle events from.
    #[must_use]
    pub fn external(mut self, topic: impl Into<ExternalTopic>) -> Self {
        self.config.externals.push(topic.into());
        self
    }

    /// Joins an Asena fleet, in its format. `docs/migration.md` says what holds there.
    #[must_use]
    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.config.dialect = Some(dialect);
        self
    }

    /// Passes a setting to librdkafka. The start fails on one that would break a guarantee.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl AsRef<str>) -> Self {
        self.config.set(name, value.as_ref());
        self
    }

    fn connection(&self) -> Result<&Connection> {
        match self.connection.get() {
            Some(connection) if !connection.broker.closed.is_cancelled() => Ok(connection),
            Some(_) => Err(Error::new(ErrorKind::Shutdown, "the Kafka transport has closed")),
            None => Err(Error::new(ErrorKind::Unavailable, "the Kafka transport has not started")),
        }
    }

    pub(crate) fn broker(&self) -> Result<&Arc<Broker>> {
        self.connection().map(|connection| &connection.broker)
    }

    pub(crate) fn directory(&self) -> Result<&Arc<Directory>> {
        self.connection().map(|connection| &connection.directory)
    }

    pub(crate) fn format_operations(&self) -> Result<&Arc<dyn FormatOperations>> {
        self.connection().map(|connection| &connection.operations)
    }
}

#[async_trait]
impl MicroserviceTransport for KafkaTransport {
    fn name(&self) -> &'static str {
        "kafka"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let (config, identity, runtime) =
            (self.config.clone(), identity.clone(), Handle::current());
        let connection = blocking(move || Connection::open(config, identity, runtime));
        let is_first = self.connection.set(connection.await?);
        is_first.map_err(|_| invalid("a Kafka transport serves one app: give each its own"))
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            let listener =
                Listener::start(self.broker()?, self.directory()?, &wanted, feed).await?;
            let is_first = self.registry.set(Arc::clone(&listener.registry));
            is_first.map_err(|_| invalid("a Kafka transport listens once"))?;
            *self.listener.lock() = Some(listener);
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        self.connection()?.replies.call(request).await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        let broker = self.broker()?;
        let (place, record) = broker.format.event(event)?;
        broker.write(place, record).await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        let Ok(Connection { broker, replies, .. }) = self.connection() else { return Ok(()) };
        replies.calls.close();
        let mut listener = self.listener.lock().take();
        let closing = async {
            if let Some(listener) = &mut listener {
                listener.finish().await;
            }
            broker.flush().await;
        };
        if timeout(CLOSING, closing).await.is_err() {
            tracing::warn!(
                "Kafka did not confirm the last commits or writes: events may be repeated"
            );
        }
        broker.close();
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        match self.broker() {
            Ok(broker) => broker.vitals.health().with_latency(broker.cluster.latency()),
            Err(error) => TransportHealth::down(error.message()),
        }
    }

    async fn probe(&self) -> Result<()> {
        self.broker()?.unblock(|broker| broker.probe()).await
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.connection()?;
        let Some(registry) = self.registry.get() else { return Ok(Vec::new()) };
        registry.table.catch_up().await?;
        Ok(registry.routes().patterns.keys().cloned().collect())
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        let broker = self.broker()?;
        let place = Place::HandOver(broker.identity.service.clone(), pattern.clone());
        broker.write(place, event_record(event)).await.map(drop)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

// The settings may hold secrets.
impl fmt::Debug for KafkaTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaTransport")
            .field("brokers", &self.config.brokers)
            .finish_non_exhaustive()
    }
}
