//! Choosing one relay for each queue, among those that have its transport.
//!
//! A lease only saves duplicates. Order does not depend on it: see [`publish`](super::publish).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Result, SmolStr};
use tokio::time::Instant;

use super::selection::Queue;
use crate::{
    database::{self, Connections},
    sql::{Sql, sql},
};

/// How often a relay asks for a lease that another holds.
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);

/// The end of a lease by this process's clock, so that a frozen relay sends nothing when it wakes.
#[derive(Clone, Default)]
pub(super) struct LeaseExpiry(Arc<Mutex<Option<Instant>>>);

impl LeaseExpiry {
    pub fn has_passed(&self) -> bool {
        self.0.lock().is_none_or(|end| Instant::now() >= end)
    }

    fn set(&self, end: Option<Instant>) {
        *self.0.lock() = end;
    }
}

pub(super) struct Leases {
    holder: SmolStr,
    length: Duration,
    wanted: BTreeSet<Queue>,
    held: BTreeMap<Queue, LeaseExpiry>,
    renewal: Instant,
}

impl Leases {
    pub fn new(holder: SmolStr, length: Duration) -> Self {
        Self {
            holder,
            length,
            wanted: BTreeSet::new(),
            held: BTreeMap::new(),
            renewal: Instant::now(),
        }
    }

    /// Asks for the lease of `queue` from now on.
    pub fn want(&mut self, queue: &Queue) {
        if self.wanted.insert(queue.clone()) {
            self.renew_soon();
        }
    }

    pub fn expiry(&self, queue: &Queue) -> Option<&LeaseExpiry> {
        self.held.get(queue)
    }

    pub fn held(&self) -> impl ExactSizeIterator<Item = &Queue> + Clone {
        self.held.keys()
    }

    /// When [`renew`](Self::renew) next has something to do.
    pub fn renewal(&self) -> Instant {
        self.renewal
    }

    pub fn renew_soon(&mut self) {
        self.renewal = Instant::now();
    }

    /// Extends the held leases and takes the free ones, if it is time. Returns whether it took one.
    pub async fn renew(&mut self, connections: &Connections) -> Result<bool> {
        let asked = Instant::now();
        if asked < self.renewal {
            return Ok(false);
        }
        let granted: BTreeSet<(String, String)> = if self.wanted.is_empty() {
            BTreeSet::new()
        } else {
            database::decode(connections.rows(self.claim_query()).await?)?.into_iter().collect()
        };
        let mut before = std::mem::take(&mut self.held);
        let mut took_one = false;
        for (service, transport) in granted {
            let queue = Queue { service, transport };
            let expiry = before.remove(&queue).unwrap_or_else(|| {
                let Queue { service, transport } = &queue;
                tracing::info!(service, transport, "this relay now sends the outbox");
                took_one = true;
                LeaseExpiry::default()
            });
            expiry.set(Some(asked + self.length));
            self.held.insert(queue, expiry);
        }
        for (Queue { service, transport }, expiry) in before {
            tracing::warn!(service, transport, "another relay has taken over the outbox");
            expiry.set(None);
        }
        let stands_by = self.held.len() < self.wanted.len();
        let interval = self.length / 3;
        self.renewal = asked + if stands_by { interval.min(STANDBY_INTERVAL) } else { interval };
        Ok(took_one)
    }

    /// The `NOT EXISTS` keeps a relay that stands by from locking, and so from writing, anything.
    fn claim_query(&self) -> Sql {
        let holder = &self.holder;
        let is_anothers = sql!("lease.holder <> {holder} AND lease.expires_at > now()", holder);
        sql!(
            "INSERT INTO postroad_outbox_lease AS lease (service, transport, holder, expires_at)
             SELECT wanted.*, {holder}, now() + {length} FROM {wanted} AS wanted (service, transport)
             WHERE NOT EXISTS (SELECT FROM postroad_outbox_lease AS lease
                 WHERE service = wanted.service AND transport = wanted.transport AND {is_anothers})
             ON CONFLICT (service, transport) DO UPDATE
             SET holder = excluded.holder, expires_at = excluded.expires_at WHERE NOT ({is_anothers})
             RETURNING service, transport",
            holder, is_anothers, length = self.length,
            wanted = Queue::table(self.wanted.iter()),
        )
    }

    /// Makes every lease count as expired in this process, so that no more sends start.
    pub fn expire_all(&self) {
        self.held.values().for_each(|expiry| expiry.set(None));
    }

    /// Frees the leases for other relays.
    pub async fn release(&self, connections: &Connections) -> Result<()> {
        let holder = &self.holder;
        let delete = sql!("DELETE FROM postroad_outbox_lease WHERE holder = {holder}", holder);
        connections.rows(delete).await.map(drop)
    }
}
