//! Deleting the keys of calls once nobody uses them.
//!
//! They have no TTL, because a `volatile-*` policy would evict them with the calls in them. Their
//! times are in a hash of the registry, and every process deletes what is due.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures::future::try_join_all;
use parking_lot::Mutex;
use postroad_core::Result;
use tokio::time::Instant;

use crate::{script::Call, shared::Shared};

/// How long replies wait for a caller that is cut off, or gone.
pub(crate) const REPLIES: Duration = Duration::from_secs(10 * 60);
/// A request stream that has had no responder for so long gives `NOT_FOUND` again.
pub(crate) const REQUESTS: Duration = Duration::from_secs(24 * 3600);

/// How often a key's time is written while it is in use.
const RENEWAL: Duration = Duration::from_secs(30);
const SWEEP: Duration = Duration::from_secs(60);

pub(crate) struct Expiries {
    shared: Arc<Shared>,
    /// The hash that has each key's time.
    hash: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    renewed_at: HashMap<String, Instant>,
    /// Keys and their lifetimes in milliseconds.
    unwritten: Vec<(String, u64)>,
    swept_at: Option<Instant>,
}

impl Expiries {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { hash: shared.keys.namespace().registry("expiries"), shared, state: Mutex::default() }
    }

    /// Keeps `key` for at least `lifetime` from now.
    pub fn extend(&self, key: &str, lifetime: Duration) {
        let mut state = self.state.lock();
        if state.renewed_at.get(key).is_none_or(|at| at.elapsed() > RENEWAL) {
            state.renewed_at.insert(key.into(), Instant::now());
            state.unwritten.push((key.into(), (lifetime + RENEWAL).as_millis() as u64));
        }
    }

    pub fn forget_all(&self) {
        *self.state.lock() = State::default();
    }

    pub async fn write(&self) -> Result<()> {
        let unwritten = self.state.lock().unwritten.clone();
        if unwritten.is_empty() {
            return Ok(());
        }
        let (names, lifetimes): (Vec<_>, Vec<_>) = unwritten.iter().cloned().unzip();
        let call = Call::new("extend_expiries")
            .key("expiries", &self.hash)
            .list("names", names)
            .list("lifetimes", lifetimes);
        self.shared.servers.query::<()>(&self.hash, call.build()).await?;
        self.state.lock().unwritten.retain(|entry| !unwritten.contains(entry));
        Ok(())
    }

    /// Writes the new times, and once a minute deletes the keys whose time is up.
    pub async fn write_and_sweep(&self) -> Result<()> {
        self.write().await?;
        {
            let mut state = self.state.lock();
            if state.swept_at.is_some_and(|at| at.elapsed() < SWEEP) {
                return Ok(());
            }
            state.swept_at = Some(Instant::now());
            state.renewed_at.retain(|_, at| at.elapsed() < RENEWAL);
        }
        self.sweep().await
    }

    async fn sweep(&self) -> Result<()> {
        let Shared { servers, keys, .. } = &*self.shared;
        let mut expired = Vec::<String>::new();
        loop {
            let call =
                Call::new("expired_keys").key("expiries", &self.hash).list("deleted", &expired);
            expired = servers.query(&self.hash, call.build()).await?;
            if expired.is_empty() {
                return Ok(());
            }
            let mut deletions = Vec::new();
            for key in expired.iter().filter(|key| keys.may_expire(key)) {
                let call = Call::new("delete_expired").key("expired", key);
                deletions.push(servers.query::<()>(key, call.build()));
            }
            try_join_all(deletions).await?;
        }
    }
}
