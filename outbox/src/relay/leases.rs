//! Choosing one relay for each lane, among those that have its transport.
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

use super::news::Lane;
use crate::sql::{self, Connections, Literal};

/// How often a relay asks for a lease that another holds.
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);

/// The end of a lease by this process's clock, so that a frozen relay sends nothing when it wakes.
#[derive(Clone, Default)]
pub(super) struct Term(Arc<Mutex<Option<Instant>>>);

impl Term {
    pub fn is_running(&self) -> bool {
        self.0.lock().is_some_and(|end| Instant::now() < end)
    }

    fn set_end(&self, end: Option<Instant>) {
        *self.0.lock() = end;
    }
}

pub(super) struct Leases {
    holder: SmolStr,
    length: Duration,
    wanted: BTreeSet<Lane>,
    held: BTreeMap<Lane, Term>,
    renewal: Instant,
}

impl Leases {
    pub fn new(holder: SmolStr, length: Duration) -> Self {
        let (wanted, held) = Default::default();
        Self { holder, length, wanted, held, renewal: Instant::now() }
    }

    /// Asks for the lease of `lane` from now on.
    pub fn want(&mut self, lane: &Lane) {
        if self.wanted.insert(lane.clone()) {
            self.renew_soon();
        }
    }

    pub fn term(&self, lane: &Lane) -> Option<&Term> {
        self.held.get(lane)
    }

    pub fn held(&self) -> impl ExactSizeIterator<Item = &Lane> + Clone {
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
    pub async fn renew(&mut self, database: &Connections) -> Result<bool> {
        let asked = Instant::now();
        if asked < self.renewal {
            return Ok(false);
        }
        let granted: BTreeSet<(String, String)> = match self.wanted.is_empty() {
            true => BTreeSet::new(),
            false => sql::decode(database.rows(self.claim()).await?)?.into_iter().collect(),
        };
        let mut before = std::mem::take(&mut self.held);
        let mut took_one = false;
        for (service, transport) in granted {
            let lane = Lane { service, transport };
            let term = before.remove(&lane).unwrap_or_else(|| {
                let Lane { service, transport } = &lane;
                tracing::info!(service, transport, "this relay now sends the outbox");
                took_one = true;
                Term::default()
            });
            term.set_end(Some(asked + self.length));
            self.held.insert(lane, term);
        }
        for (Lane { service, transport }, term) in before {
            tracing::warn!(service, transport, "another relay has taken over the outbox");
            term.set_end(None);
        }
        let stands_by = self.held.len() < self.wanted.len();
        let interval = self.length / 3;
        self.renewal = asked + if stands_by { interval.min(STANDBY_INTERVAL) } else { interval };
        Ok(took_one)
    }

    /// The `NOT EXISTS` keeps a relay that stands by from locking, and so from writing, anything.
    fn claim(&self) -> String {
        let holder = Literal(&self.holder);
        let is_anothers = format!("lease.holder <> {holder} AND lease.expires_at > now()");
        format!(
            "INSERT INTO postroad_outbox_lease AS lease (service, transport, holder, expires_at)
             SELECT wanted.*, {holder}, now() + {} FROM {} AS wanted (service, transport)
             WHERE NOT EXISTS (SELECT FROM postroad_outbox_lease AS lease
                 WHERE service = wanted.service AND transport = wanted.transport AND {is_anothers})
             ON CONFLICT (service, transport) DO UPDATE
             SET holder = excluded.holder, expires_at = excluded.expires_at WHERE NOT ({is_anothers})
             RETURNING service, transport",
            sql::interval(self.length),
            Lane::table(self.wanted.iter()),
        )
    }

    /// Lets no more sends start.
    pub fn end_terms(&self) {
        self.held.values().for_each(|term| term.set_end(None));
    }

    /// Frees the leases for other relays.
    pub async fn release(&self, database: &Connections) -> Result<()> {
        let holder = Literal(&self.holder);
        let delete = format!("DELETE FROM postroad_outbox_lease WHERE holder = {holder}");
        database.rows(delete).await.map(drop)
    }
}
