//! Handlers that take many events in one call.
//!
//! To the dispatcher each event still has a run of its own, so retries, dead letters and key order
//! need know nothing of batches. That run joins a batch and waits for its own result.

mod busy_keys;
mod gather;
mod split;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{Inbound, RouteKind, route::BoundRoute};
use crate::{HandlerError, Result, Stack, settings::require, transport::Lease};
use busy_keys::BusyKeys;
use gather::Gatherer;

/// A result for each event of a batch, in order, or the failure of the whole batch.
pub type BatchOutcome = Result<Vec<Result<(), HandlerError>>, HandlerError>;

type BatchHandler = Arc<dyn Fn(Vec<Inbound>) -> BoxFuture<'static, BatchOutcome> + Send + Sync>;

/// When a batch is complete.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// The most events in it.
    pub size: usize,
    /// The longest that its first event waits for others.
    pub wait: Duration,
}

impl BatchLimits {
    pub(super) fn check(self, kind: RouteKind) -> Result<()> {
        require(
            kind == RouteKind::Event,
            "a batch handler takes events, so route it with `event` or `on`",
        )?;
        require((1..=100_000).contains(&self.size), "a batch's size must be 1 to 100,000")
    }

    /// How long an event's run may take when each call of the handler may take `timeout`. It covers
    /// the wait, one call for the whole batch, one for each halving, and one `timeout` for the layers.
    pub(super) fn longest_run(self, timeout: Duration) -> Duration {
        let halvings = self.size.next_power_of_two().ilog2();
        self.wait.saturating_add(timeout.saturating_mul(halvings + 2))
    }
}

/// The service of a route whose settings have [`BatchLimits`]. It gathers events for `handler`.
pub fn batched(
    handler: impl Fn(Vec<Inbound>) -> BoxFuture<'static, BatchOutcome> + Send + Sync + 'static,
) -> Stack<Inbound> {
    let handler: BatchHandler = Arc::new(handler);
    // An event that failed before is likely to fail its batch again, so it stays out of fresh ones.
    let (fresh, retried) = (Gatherer::new(Arc::clone(&handler)), Gatherer::new(handler));
    let busy_keys = Arc::<BusyKeys>::default();
    Stack::from_fn(move |message: Inbound| {
        let gatherer = Arc::clone(if message.attempt() == 1 { &fresh } else { &retried });
        let busy_keys = Arc::clone(&busy_keys);
        Box::pin(async move {
            message.start_handler().await;
            let key = busy_keys.key_of(message.envelope());
            let had_queued = key.is_some_and(|key| busy_keys.remove(key));
            gatherer.handle(&message, had_queued).await?;
            if let Some(key) = key {
                busy_keys.record_done(key);
            }
            Ok(Bytes::new())
        })
    })
}

/// What the dispatcher knows of an event that its batch must respect.
#[derive(Clone)]
pub(super) struct BatchContext {
    limits: BatchLimits,
    /// The timeout of each call of the handler.
    timeout: Duration,
    lease: Lease,
    stopping: CancellationToken,
}

impl BatchContext {
    /// Gives `None` unless the route's handler takes batches.
    pub fn new(route: &BoundRoute, lease: &Lease, is_isolated: bool) -> Option<Self> {
        let limits = route.route.settings.batch?;
        let max_size = if is_isolated { 1 } else { route.concurrency };
        Some(Self {
            limits: BatchLimits { size: limits.size.min(max_size), ..limits },
            timeout: route.timeout,
            lease: lease.clone(),
            stopping: route.stopping.clone(),
        })
    }
}
