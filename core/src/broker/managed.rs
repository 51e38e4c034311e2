//! The transport that is made of an adapter.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;

use super::{
    Connector, Frame, caller::Caller, listener, publisher::publish_failed, replica::Replica, status,
};
use crate::{
    Envelope, Error, ErrorKind, Pattern, Result,
    cluster::{Destination, ServiceRecord, Stream, Topic},
    transport::{
        Deliveries, Identity, MicroserviceTransport, Operations, Reply, Subscriptions,
        TransportHealth,
    },
};

/// How long a stop waits for the last acknowledgements.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

/// A full [`MicroserviceTransport`], with every guarantee and operation, on any [`Broker`](super::Broker).
///
/// It routes, orders, retries and times out the writes, reconnects, renews leases, moves keyed events
/// between replicas, keeps progress, counts deaths, makes calls and trims.
pub struct Managed {
    connector: Arc<dyn Connector>,
    started: OnceLock<(Replica, Arc<Caller>)>,
    is_listening: AtomicBool,
}

impl Managed {
    /// A transport for one app. It connects when the app starts.
    pub fn new(connector: impl Connector) -> Self {
        Self {
            connector: Arc::new(connector),
            started: OnceLock::new(),
            is_listening: false.into(),
        }
    }

    /// For tests: acts as if the app's process had been killed and its lease had run out.
    ///
    /// Its handlers are cancelled, and it settles and sends nothing more. Its shards move at once, and
    /// its other messages when the broker gives up on its dropped subscriptions.
    pub fn crash(&self) {
        if let Some((replica, caller)) = self.started.get() {
            replica.crashed.cancel();
            caller.fail_calls();
        }
    }

    /// For tests: whether no running replica in the namespace has a message left to read or to settle.
    ///
    /// The answer holds only if nothing was written to the broker meanwhile.
    pub async fn is_settled(&self) -> Result<bool> {
        status::is_settled(self.replica()?).await
    }

    fn replica(&self) -> Result<&Replica> {
        let problem = match self.started.get() {
            Some((replica, _)) if !replica.crashed.is_cancelled() => return Ok(replica),
            Some(_) => "this replica has crashed",
            None => "the transport has not been started",
        };
        Err(Error::new(ErrorKind::Unavailable, problem))
    }

    async fn publish(&self, to: Stream, event: Frame) -> Result<()> {
        let replica = self.replica().map_err(publish_failed)?;
        replica.publisher.publish(&Destination::Events(to), event).await
    }
}

#[async_trait]
impl MicroserviceTransport for Managed {
    fn name(&self) -> &'static str {
        self.connector.name()
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let in_use = || {
            let fix = "this transport belongs to another app: make a new one for each";
            Error::new(ErrorKind::InvalidConfig, fix)
        };
        if self.started.get().is_some() {
            return Err(in_use());
        }
        let replica = Replica::start(Arc::clone(&self.connector), identity).await?;
        let caller = Caller::new(&replica);
        self.started.set((replica, caller)).map_err(|(unused, _)| {
            unused.connection.tasks.abort();
            in_use()
        })
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let replica = self.replica()?;
        if !wanted.is_empty() && self.is_listening.swap(true, SeqCst) {
            return Err(Error::new(ErrorKind::InvalidConfig, "this transport listens already"));
        }
        listener::listen(replica, wanted).await
    }

    async fn send(&self, request: Envelope) -> Reply {
        self.replica().map_err(publish_failed)?;
        match self.started.get() {
            Some((_, caller)) => caller.call(request).await,
            None => Err(Error::new(ErrorKind::Unavailable, "the transport has not been started")),
        }
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.publish(Stream::of(Topic::of(&event), &event), Frame::event(event)).await
    }

    async fn destroy(&self) -> Result<()> {
        let Some((replica, caller)) = self.started.get() else { return Ok(()) };
        let (tasks, leaving) = (&replica.connection.tasks, Arc::clone(caller));
        tasks.spawn_finishing("the caller's farewell", async move {
            if let Err(error) = leaving.leave().await {
                tracing::debug!("could not remove this caller's replies, so others will: {error}");
            }
        });
        caller.fail_calls();
        tasks.close(CLOSE_LIMIT).await;
        replica.publisher.close();
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        match self.replica() {
            Ok(replica) if replica.connection.tasks.closed().is_cancelled() => {
                TransportHealth::down("the transport is closed")
            }
            Ok(replica) => {
                replica.connection.vitals.health().with_latency(replica.monitor.latency())
            }
            Err(error) => TransportHealth::down(error.message()),
        }
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        let replica = self.replica()?;
        let service = &replica.identity().service;
        let Some(record) = ServiceRecord::find(&*replica.connection, service).await? else {
            // After a loss of data the replicas have yet to record their patterns again.
            let why = format_args!("the broker has no record of {service}");
            return Err(Error::new(ErrorKind::Unavailable, why));
        };
        Ok(record.routes.events.into_iter().collect())
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        let service = self.replica()?.identity().service.clone();
        let stream = Stream::of(Topic::HandOver(service, pattern.clone()), &event);
        self.publish(stream, Frame::event(event)).await
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.started.get().map(|(replica, _)| replica as _)
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        if let Some((replica, _)) = self.started.get() {
            replica.connection.tasks.abort();
        }
    }
}

impl fmt::Debug for Managed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Managed").field(&self.name()).finish()
    }
}
