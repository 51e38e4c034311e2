//! Looking after what a transport stores: trimming it, expiring it, and noticing when it is lost.

pub(crate) mod expiry;
mod loss;
mod trim;

use std::sync::Arc;

use postroad_core::Result;

use crate::{
    registry::{POLL_INTERVAL, Registry},
    shared::Shared,
};
use expiry::Expiries;
use loss::Losses;
use trim::Trimmer;

/// Writers and readers report here what they have done, and one task acts on it.
pub(crate) struct Upkeep {
    pub shared: Arc<Shared>,
    pub registry: Arc<Registry>,
    pub trimmer: Trimmer,
    pub expiries: Expiries,
    pub losses: Losses,
}

impl Upkeep {
    pub fn new(shared: Arc<Shared>) -> Self {
        let registry = Arc::new(Registry::new(Arc::clone(&shared)));
        Self {
            trimmer: Trimmer::new(Arc::clone(&shared), Arc::clone(&registry)),
            expiries: Expiries::new(Arc::clone(&shared)),
            losses: Losses::new(Arc::clone(&shared), Arc::clone(&registry)),
            shared,
            registry,
        }
    }

    /// This is no part of the poll loop, since the other nodes of a cluster need it while the
    /// registry's node is down.
    pub async fn keep_running(self: Arc<Self>) {
        loop {
            self.losses.check().await;
            self.trimmer.trim_due().await;
            if let Err(error) = self.expiries.write_and_sweep().await {
                tracing::debug!("could not delete the expired keys of calls: {error}");
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Does what is outstanding, before a stop.
    pub async fn finish(&self) -> Result<()> {
        self.trimmer.trim_active().await;
        self.expiries.write().await
    }
}
