//! Deleting the keys of calls once nobody uses them.
//!
//! They have no TTL, because a `volatile-*` policy would evict them with the calls in them. Their
//! times are in a hash of the registry, and every process deletes what is due.

use std::time::Duration;

use foldhash::HashMap;
use futures::future::try_join_all;
use parking_lot::Mutex;
use postroad_core::Result;
use tokio::time::Instant;

use crate::{hub::Hub, script};

/// How long replies wait for a caller that is cut off, or gone.
pub(crate) const REPLIES: Duration = Duration::from_secs(10 * 60);
/// A request stream that has had no responder for so long gives `NOT_FOUND` again.
pub(crate) const REQUESTS: Duration = Duration::from_secs(24 * 3600);

/// How often a key's time is written while it is in use.
const RENEWAL: Duration = Duration::from_secs(30);
const SWEEP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Expiries(Mutex<State>);

#[derive(Default)]
struct State {
    renewed_at: HashMap<String, Instant>,
    /// Keys and their lifetimes in milliseconds.
    unwritten: Vec<(String, u64)>,
    swept_at: Option<Instant>,
}

impl Expiries {
    /// Keeps `key` for at least `lifetime` from now.
    pub fn extend(&self, key: &str, lifetime: Duration) {
        let mut state = self.0.lock();
        if state.renewed_at.get(key).is_none_or(|at| at.elapsed() > RENEWAL) {
            state.renewed_at.insert(key.into(), Instant::now());
            state.unwritten.push((key.into(), (lifetime + RENEWAL).as_millis() as u64));
        }
    }

    pub fn forget_all(&self) {
        *self.0.lock() = State::default();
    }

    pub async fn write(&self, hub: &Hub) -> Result<()> {
        let unwritten = self.0.lock().unwritten.clone();
        if unwritten.is_empty() {
            return Ok(());
        }
        let hash = hub.names.registry("expiries");
        hub.servers.query::<()>(&hash, script::call("extend", &hash, &unwritten)).await?;
        self.0.lock().unwritten.retain(|entry| !unwritten.contains(entry));
        Ok(())
    }

    /// Writes the new times, and once a minute deletes the keys whose time is up.
    pub async fn write_and_sweep(&self, hub: &Hub) -> Result<()> {
        self.write(hub).await?;
        {
            let mut state = self.0.lock();
            if state.swept_at.is_some_and(|at| at.elapsed() < SWEEP) {
                return Ok(());
            }
            state.swept_at = Some(Instant::now());
            state.renewed_at.retain(|_, at| at.elapsed() < RENEWAL);
        }
        let (hash, mut expired) = (hub.names.registry("expiries"), Vec::<String>::new());
        loop {
            expired = hub.servers.query(&hash, script::call("expired", &hash, &expired)).await?;
            if expired.is_empty() {
                return Ok(());
            }
            let own = expired.iter().filter(|key| hub.names.is_for_calls(key));
            let delete =
                |key| hub.servers.query::<()>(key, script::call("expire", key, None::<u8>));
            try_join_all(own.map(String::as_str).map(delete).collect::<Vec<_>>()).await?;
        }
    }
}
