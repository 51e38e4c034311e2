//! The life of a transport from `init` to `destroy`, which is the same in every format.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use postroad_core::{
    Error, ErrorKind, Pattern, Result,
    transport::{Feed, Identity, Subscriptions, TransportHealth},
};
use tokio::time::timeout;

use crate::{
    config::{Config, Layout},
    connection::command,
    consumer::{Consumer, ReadPlan},
    names::Keyspace,
    registry::POLL_INTERVAL,
    server_check,
    shared::Shared,
    upkeep::Upkeep,
    writer::Writers,
};

/// How long a stop waits for Redis. What is not written by then is delivered again.
const CLOSING: Duration = Duration::from_secs(3);

/// A transport's connection to Redis, once it has one. Dropping it closes the connection.
pub(crate) struct Endpoint {
    config: Config,
    connected: OnceLock<Connected>,
}

/// The running parts of a transport.
pub(crate) struct Connected {
    pub shared: Arc<Shared>,
    pub upkeep: Arc<Upkeep>,
    pub writers: Arc<Writers>,
    consumer: OnceLock<Arc<Consumer>>,
}

impl Endpoint {
    pub fn new(config: Config) -> Self {
        Self { config, connected: OnceLock::new() }
    }

    pub async fn connect(
        &self,
        identity: &Identity,
        keys: impl Keyspace + 'static,
    ) -> Result<&Connected> {
        self.config.check()?;
        let shared = Shared::new(self.config.clone(), identity.clone(), Box::new(keys))?;
        let connected = Connected::start(Arc::new(shared)).await?;
        self.connected.set(connected).map_err(|_| used_twice())?;
        self.connected()
    }

    pub fn connected(&self) -> Result<&Connected> {
        self.connected.get().ok_or_else(|| {
            Error::new(ErrorKind::InvalidConfig, "the Redis transport has not been initialised")
        })
    }

    /// The running parts, unless the transport has yet to connect or has closed.
    pub fn open(&self) -> Option<&Connected> {
        self.connected.get().filter(|connected| !connected.shared.is_closed())
    }

    pub fn health(&self) -> TransportHealth {
        match self.open() {
            Some(Connected { shared, .. }) => {
                shared.vitals.health().with_latency(shared.latency.last())
            }
            None => TransportHealth::down("not connected"),
        }
    }

    /// Tests whether Redis takes a write. If it is full, this frees what it can for the next test.
    pub async fn probe(&self) -> Result<()> {
        let Connected { shared, upkeep, .. } = self.connected()?;
        let key = shared.keys.namespace().registry("probe");
        let written = shared.servers.query::<()>(&key, command!("SET", &key, 1, "PX", 100)).await;
        if written.as_ref().is_err_and(|fault| fault.is_out_of_memory()) {
            upkeep.trimmer.make_room(shared.servers.slot(&key)).await;
        }
        Ok(written?)
    }

    pub async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        match self.connected.get().and_then(|connected| connected.consumer.get()) {
            Some(consumer) => consumer.sibling_patterns().await,
            None => Ok(Vec::new()),
        }
    }
}

impl Connected {
    async fn start(shared: Arc<Shared>) -> Result<Self> {
        server_check::check(&shared.servers, &shared.config).await?;
        server_check::check_permissions(&shared.servers, shared.keys.namespace()).await?;
        let upkeep = Arc::new(Upkeep::new(Arc::clone(&shared)));
        upkeep.registry.poll().await?;
        shared.spawn("the Redis connection check", Arc::clone(&upkeep.registry).keep_polling());
        shared.spawn("trimming Redis", Arc::clone(&upkeep).keep_running());
        if matches!(shared.config.layout, Layout::Sentinel { .. }) {
            shared.spawn("following Sentinel", follow_sentinel(Arc::clone(&shared)));
        }
        let writers = Arc::new(Writers::new(Arc::clone(&upkeep)));
        Ok(Self { shared, upkeep, writers, consumer: OnceLock::new() })
    }

    /// Starts to read into `feed`.
    pub async fn consume(&self, wanted: Subscriptions, feed: Feed, plan: ReadPlan) -> Result<()> {
        let (upkeep, writers) = (Arc::clone(&self.upkeep), Arc::clone(&self.writers));
        let consumer = Arc::new(Consumer::new(upkeep, writers, wanted, feed, plan));
        self.consumer.set(Arc::clone(&consumer)).map_err(|_| used_twice())?;
        consumer.start().await
    }

    pub fn is_consuming(&self) -> bool {
        self.consumer.get().is_some()
    }

    pub async fn delete_key(&self, key: &str) -> Result<()> {
        Ok(self.shared.servers.query(key, command!("DEL", key)).await?)
    }

    /// Writes out what is queued and settled, awaits the format's own `last_steps`, and closes.
    pub async fn stop(&self, last_steps: impl Future<Output = Result<()>>) {
        self.shared.calls.close();
        let leave = async {
            self.writers.flushed().await;
            if let Some(consumer) = self.consumer.get() {
                consumer.leave().await?;
            }
            last_steps.await?;
            self.upkeep.finish().await
        };
        // Leases and expiry clean up after a stop that Redis missed, so that is no failure.
        match timeout(CLOSING, leave).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("stopped without telling Redis: {error}"),
            Err(_) => tracing::warn!("stopped without telling Redis, which does not answer"),
        }
        self.close();
    }

    fn close(&self) {
        self.shared.close();
        self.writers.close();
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.close();
    }
}

async fn follow_sentinel(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        shared.servers.follow_sentinel().await;
    }
}

fn used_twice() -> Error {
    Error::new(ErrorKind::InvalidConfig, "a Redis transport serves one app, once: make a new one")
}
