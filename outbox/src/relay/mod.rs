//! Moving committed rows to their brokers.
//!
//! The rows of one service for one transport form a queue. The [`MainLoop`] holds the queues'
//! [`leases`], finds newly committed rows with its [`poller`], and starts a [`pass`] over each queue
//! that has some. A pass reads, [`publish`]es and deletes the rows a [`batch`] at a time. Rows that
//! the broker keeps refusing are [`deferred`].

mod batch;
mod deferred;
mod leases;
mod main_loop;
mod metrics;
mod pass;
mod poller;
mod publish;
mod selection;
mod sequence;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{Backoff, Client, Component, Measurement, Outlet, Result, async_trait};
use sqlx::PgPool;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{database::Connections, emit::staged_count, outbox::identity, schema};
use main_loop::MainLoop;
use metrics::RelayMetrics;

/// The waits after failures of the database or a broker.
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), factor: 2, max: Duration::from_secs(2) };

/// How long a stop may take, flush included.
const STOP_LIMIT: Duration = Duration::from_secs(8);

/// Sends an app's committed rows, as a component of that app. Made by `Outbox::relay`.
///
/// It applies the schema when it starts, and flushes when it stops. Any number may run: for each
/// service and transport, one holds the lease and the others stand by.
#[must_use = "a relay runs only as a component of an app"]
pub struct Relay {
    pool: PgPool,
    all_services: bool,
    running: Mutex<Option<Running>>,
}

struct Running {
    shared: Arc<Shared>,
    stop: CancellationToken,
    /// This is `None` once a stop has begun.
    task: Option<AbortOnDropHandle<()>>,
}

/// What the parts of a running relay share.
struct Shared {
    client: Client,
    /// The one service whose rows are relayed; `None` for all.
    service: Option<String>,
    /// The connections for passes and counting. The main loop has one of its own.
    connections: Connections,
    metrics: RelayMetrics,
    /// This is cancelled at the end of a stop, to give up waiting for the brokers.
    abandon: CancellationToken,
}

impl Shared {
    fn outlet(&self, transport: &str) -> Option<&Outlet> {
        Outlet::all_of(&self.client).iter().find(|outlet| outlet.name() == transport)
    }

    fn transports(&self) -> impl Iterator<Item = &str> {
        Outlet::all_of(&self.client).iter().map(Outlet::name)
    }
}

impl Relay {
    pub(crate) fn new(pool: PgPool) -> Self {
        Self { pool, all_services: false, running: Mutex::default() }
    }

    /// Relays the rows of every service in the database, and not only the app's own.
    pub fn all_services(self) -> Self {
        Self { all_services: true, ..self }
    }
}

#[async_trait]
impl Component for Relay {
    async fn start(&self, client: &Client) -> Result<()> {
        let identity = identity(client)?;
        schema::migrate(&self.pool).await?;
        let shared = Arc::new(Shared {
            client: client.clone(),
            service: (!self.all_services).then(|| identity.service.to_string()),
            connections: Connections::new(self.pool.clone(), 2),
            metrics: RelayMetrics::new(staged_count(&identity.service).subscribe()),
            abandon: CancellationToken::new(),
        });
        let main_loop = MainLoop::new(Arc::clone(&shared), self.pool.clone(), identity);
        let stop = CancellationToken::new();
        let task = tokio::spawn(identity.supervisor.watch("the outbox's relay", {
            let (shared, stop) = (Arc::clone(&shared), stop.clone());
            async move {
                let counting = stop.run_until_cancelled(metrics::keep_counting(&shared));
                tokio::join!(main_loop.run(&stop), counting);
                shared.connections.close().await;
            }
        }));
        let task = Some(AbortOnDropHandle::new(task));
        *self.running.lock() = Some(Running { shared, stop, task });
        Ok(())
    }

    async fn stop(&self) {
        let task = self.running.lock().as_mut().and_then(|running| {
            running.stop.cancel();
            running.task.take()
        });
        if let Some(task) = task
            && tokio::time::timeout(STOP_LIMIT, task).await.is_err()
        {
            tracing::warn!("the outbox's relay stopped without an answer from the database");
        }
    }

    fn measurements(&self) -> Vec<Measurement> {
        let running = self.running.lock();
        running.as_ref().map(|running| running.shared.metrics.measurements()).unwrap_or_default()
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("all_services", &self.all_services).finish_non_exhaustive()
    }
}
