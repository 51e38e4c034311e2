//! Choosing one relay for each service.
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
    wanted: BTreeSet<String>,
    held: BTreeMap<String, Term>,
    renewal: Instant,
}

impl Leases {
    pub fn new(holder: SmolStr, length: Duration) -> Self {
        let (wanted, held) = Default::default();
        Self { holder, length, wanted, held, renewal: Instant::now() }
    }

    /// Asks for the lease of `service` from now on.
    pub fn want(&mut self, service: &str) {
        if self.wanted.insert(service.into()) {
            self.renew_soon();
        }
    }

    pub fn term(&self, service: &str) -> Option<&Term> {
        self.held.get(service)
    }

    pub fn held(&self) -> impl ExactSizeIterator<Item = &String> {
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
        let granted: BTreeSet<(String,)> = match self.wanted.is_empty() {
            true => BTreeSet::new(),
            false => sql::decode(database.rows(self.claim()).await?)?.into_iter().collect(),
        };
        let mut before = std::mem::take(&mut self.held);
        let mut took_one = false;
        for (service,) in granted {
            let term = before.remove(&service).unwrap_or_else(|| {
                tracing::info!(service, "this relay now sends the outbox");
                took_one = true;
                Term::default()
            });
            term.set_end(Some(asked + self.length));
            self.held.insert(service, term);
        }
        for (service, term) in before {
            tracing::warn!(service, "another relay has taken over the outbox");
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
            "INSERT INTO postroad_outbox_lease AS lease (service, holder, expires_at)
             SELECT wanted, {holder}, now() + {} FROM unnest({}) AS wanted
             WHERE NOT EXISTS (
                 SELECT FROM postroad_outbox_lease AS lease WHERE service = wanted AND {is_anothers})
             ON CONFLICT (service) DO UPDATE
             SET holder = excluded.holder, expires_at = excluded.expires_at WHERE NOT ({is_anothers})
             RETURNING service",
            sql::interval(self.length),
            sql::array(&self.wanted),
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
