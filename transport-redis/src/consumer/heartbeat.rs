//! Telling a service's other replicas what this one handles, and learning what they do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Pattern, Result, transport::Subscriptions};
use tokio::time::Instant;

use crate::{
    connection::command,
    registry::{self, Registry, ReplicaKeys, Routes},
    shared::Shared,
};

/// After an outage or a loss of data the list of replicas may be incomplete. The others get this
/// long to send a heartbeat, before the list is trusted to say that an event can be skipped.
const RELISTING: Duration = Duration::from_secs(2);

pub(super) struct Heartbeat {
    shared: Arc<Shared>,
    keys: ReplicaKeys,
    wanted: Subscriptions,
    own_patterns: BTreeSet<Pattern>,
    /// It is locked while a heartbeat is written, so that none follows the withdrawal.
    listing: tokio::sync::Mutex<Listing>,
    trusted_from: Mutex<Instant>,
    /// For each running replica, its patterns that this one lacks.
    siblings: Mutex<BTreeMap<String, Vec<Pattern>>>,
}

enum Listing {
    NotYet,
    /// Redis has these routes.
    Listed(String),
    Withdrawn,
}

impl Heartbeat {
    pub fn new(shared: Arc<Shared>, wanted: &Subscriptions) -> Self {
        Self {
            keys: ReplicaKeys::of(&shared, &shared.identity.service),
            shared,
            wanted: wanted.clone(),
            own_patterns: wanted.events.iter().cloned().collect(),
            listing: Listing::NotYet.into(),
            trusted_from: Instant::now().into(),
            siblings: Mutex::default(),
        }
    }

    /// Lists this replica with its routes and stalls. Returns whether it was still listed.
    pub async fn send(&self) -> Result<bool> {
        let routes = Routes::to_json(&self.wanted, self.shared.identity.stalls.list());
        let mut listing = self.listing.lock().await;
        let was_listed = match &*listing {
            Listing::Withdrawn => return Ok(true),
            Listing::NotYet => false,
            Listing::Listed(stored) => {
                let outcome = self.write(if *stored == routes { "" } else { &routes }).await;
                if !matches!(outcome, Ok(true)) {
                    *self.trusted_from.lock() = Instant::now() + RELISTING;
                }
                outcome?
            }
        };
        if !was_listed {
            self.write(&routes).await?;
        }
        *listing = Listing::Listed(routes);
        Ok(was_listed)
    }

    /// Empty `routes` stand for those that Redis has.
    async fn write(&self, routes: &str) -> Result<bool> {
        let Shared { identity, servers, .. } = &*self.shared;
        let call = self
            .keys
            .call("heartbeat")
            .text("replica", &*identity.replica)
            .number("lease", identity.settings.lease.as_millis())
            .text("routes", routes);
        Ok(servers.query(&self.keys.replicas, call.build()).await?)
    }

    pub async fn withdraw(&self) -> Result<()> {
        *self.listing.lock().await = Listing::Withdrawn;
        let Shared { identity, servers, .. } = &*self.shared;
        let ReplicaKeys { replicas, routes } = &self.keys;
        let removals = [replicas, routes].map(|key| command!("HDEL", key, &*identity.replica));
        Ok(servers.query_all(servers.slot(replicas), removals).await?)
    }

    /// The patterns of running replicas, and the others on record.
    /// It leaves out this replica's own patterns, which no event that it asks about matches.
    pub async fn sibling_patterns(&self, registry: &Registry) -> Result<Vec<Pattern>> {
        let identity = &self.shared.identity;
        loop {
            let (asked, known) = (Instant::now(), self.siblings.lock().clone());
            let names: Vec<_> = known.keys().cloned().collect();
            let running =
                registry::running_replicas(&self.shared, &identity.service, &names).await?;
            let recorded = self.without_own(registry.recorded_patterns().await?);
            if !running.contains_key(&*identity.replica) {
                return Err(Error::new(ErrorKind::Unavailable, "the list of replicas was lost"));
            }
            let trusted_from = *self.trusted_from.lock();
            if asked < trusted_from {
                tokio::time::sleep_until(trusted_from).await;
                continue;
            }
            let siblings = running.into_iter().map(|(replica, routes)| {
                let patterns = match known.get(&replica) {
                    Some(patterns) => patterns.clone(),
                    None => self.without_own(Routes::from_json(&routes).0.events),
                };
                (replica, patterns)
            });
            let mut cached = self.siblings.lock();
            *cached = siblings.collect();
            let distinct: BTreeSet<_> =
                cached.values().flatten().cloned().chain(recorded).collect();
            return Ok(distinct.into_iter().collect());
        }
    }

    fn without_own(&self, mut patterns: Vec<Pattern>) -> Vec<Pattern> {
        patterns.retain(|pattern| !self.own_patterns.contains(pattern));
        patterns
    }
}
