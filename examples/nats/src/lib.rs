//! A NATS JetStream transport: the worked example of `docs/writing-a-transport.md`.

#![cfg_attr(doctest, doc = include_str!("../../../docs/writing-a-transport.md"))]

mod calls;
mod events;
mod link;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_nats::ServerAddr;
use postroad_core::{
    Envelope, Error, ErrorKind, Result, async_trait,
    transport::{
        Deliveries, Identity, MicroserviceTransport, Reply, Subscriptions, TransportHealth,
        register_scheme,
    },
};

use link::Link;

/// Lets `postroad::transport` take `nats://` URLs.
pub fn register() {
    register_scheme("nats", |url| Ok(Arc::new(NatsTransport::new(url)?)));
}

/// Events over NATS JetStream, and calls over core NATS.
pub struct NatsTransport {
    server: ServerAddr,
    link: OnceLock<Arc<Link>>,
}

impl NatsTransport {
    /// A transport for `nats://[user:password@]host[:port]`. It connects when the app starts.
    pub fn new(url: &str) -> Result<Self> {
        // The URL may hold a password, so it stays out of the error.
        let fix = "write the URL as nats://[user:password@]host[:port]";
        let server = url.parse().map_err(|_| Error::new(ErrorKind::InvalidConfig, fix))?;
        Ok(Self { server, link: OnceLock::new() })
    }

    fn link(&self) -> Result<&Arc<Link>> {
        self.link.get().ok_or_else(|| link::unavailable("the transport has not been started"))
    }
}

#[async_trait]
impl MicroserviceTransport for NatsTransport {
    fn name(&self) -> &'static str {
        "nats"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let link = Link::connect(&self.server, identity).await?;
        let in_use = Error::new(ErrorKind::InvalidConfig, "this transport belongs to another app");
        self.link.set(Arc::clone(&link)).map_err(|_| in_use)?;
        calls::read_replies(&link).await?;
        events::keep_streams(&link).await
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        if !wanted.is_empty() {
            // Making the consumers takes a round trip, which confirms these subscriptions too.
            calls::serve(self.link()?, &feed, &wanted.requests).await?;
            events::consume(self.link()?, &feed, !wanted.events.is_empty()).await?;
        }
        Ok(deliveries)
    }

    async fn send(&self, request: Envelope) -> Reply {
        calls::send(self.link()?, request).await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        events::emit(self.link()?, event).await
    }

    async fn destroy(&self) -> Result<()> {
        if let Ok(link) = self.link() {
            link.close(Duration::from_secs(3)).await;
        }
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        self.link().map_or_else(TransportHealth::down, |link| link.vitals.health())
    }
}

impl Drop for NatsTransport {
    fn drop(&mut self) {
        self.link.get().inspect(|link| link.closed.cancel());
    }
}
