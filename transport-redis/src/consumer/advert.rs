//! Telling a service's other replicas what this one handles, and learning what they do.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Pattern, Result, transport::Subscriptions};
use tokio::time::Instant;

use crate::{
    connection::command,
    hub::Hub,
    registry::{self, Routes},
    script,
};

/// After an outage or a flush, how long siblings get to advertise again before an event is skipped.
const REGROUPING: Duration = Duration::from_secs(2);

pub(crate) struct Advert {
    wanted: Subscriptions,
    own: BTreeSet<Pattern>,
    /// Held while the advert is written, so that none follows its withdrawal.
    stage: tokio::sync::Mutex<Stage>,
    trusted_from: Mutex<Instant>,
    /// For each running replica, its patterns that this one lacks.
    siblings: Mutex<BTreeMap<String, Vec<Pattern>>>,
}

enum Stage {
    Unlisted,
    /// With the JSON that Redis has.
    Listed(String),
    Withdrawn,
}

impl Advert {
    pub fn new(wanted: &Subscriptions) -> Self {
        Self {
            wanted: wanted.clone(),
            own: wanted.events.iter().cloned().collect(),
            stage: Stage::Unlisted.into(),
            trusted_from: Instant::now().into(),
            siblings: Mutex::default(),
        }
    }

    /// Also publishes the replica's stalls. Returns whether the advert was still there.
    pub async fn renew(&self, hub: &Hub) -> Result<bool> {
        let keys = Routes::keys(hub, &hub.identity.service);
        let lease = hub.identity.settings.lease.as_millis() as u64;
        let advertise = |routes| {
            let call = script::call("advertise", &keys, (&*hub.identity.replica, lease, routes));
            hub.servers.query::<bool>(&keys[0], call)
        };
        let json = Routes::to_json(&self.wanted, hub.identity.stalls.list());
        let mut stage = self.stage.lock().await;
        let distrust = || *self.trusted_from.lock() = Instant::now() + REGROUPING;
        let was_listed = match &*stage {
            Stage::Withdrawn => return Ok(true),
            Stage::Unlisted => false,
            Stage::Listed(stored) => {
                let news = if *stored == json { "" } else { json.as_str() };
                let outcome = advertise(news).await;
                if !matches!(outcome, Ok(true)) {
                    distrust();
                }
                outcome?
            }
        };
        if !was_listed {
            advertise(&json).await?;
        }
        *stage = Stage::Listed(json.clone());
        Ok(was_listed)
    }

    pub async fn withdraw(&self, hub: &Hub) -> Result<()> {
        *self.stage.lock().await = Stage::Withdrawn;
        let keys = Routes::keys(hub, &hub.identity.service);
        let removals = keys.iter().map(|key| command!("HDEL", key, &*hub.identity.replica));
        Ok(hub.servers.query_all(hub.servers.slot(&keys[0]), removals.collect::<Vec<_>>()).await?)
    }

    /// The patterns of running replicas, and the others on record.
    /// It leaves out this replica's own patterns, which no event that it asks about matches.
    pub async fn sibling_patterns(&self, hub: &Hub) -> Result<Vec<Pattern>> {
        loop {
            let (asked, known) = (Instant::now(), self.siblings.lock().clone());
            let names: Vec<_> = known.keys().cloned().collect();
            let running = Routes::read(hub, &hub.identity.service, &names).await?;
            let mut recorded = registry::recorded_patterns(hub).await?;
            if !running.contains_key(&*hub.identity.replica) {
                return Err(Error::new(ErrorKind::Unavailable, "the list of replicas was lost"));
            }
            let trusted_from = *self.trusted_from.lock();
            if asked < trusted_from {
                tokio::time::sleep_until(trusted_from).await;
                continue;
            }
            let lacked = |json: &str| {
                let mut patterns = Routes::from_json(json).0.events;
                patterns.retain(|pattern| !self.own.contains(pattern));
                patterns
            };
            let siblings = running.into_iter().map(|(replica, json)| {
                let patterns = known.get(&replica).cloned().unwrap_or_else(|| lacked(&json));
                (replica, patterns)
            });
            let mut cached = self.siblings.lock();
            *cached = siblings.collect();
            recorded.retain(|pattern| !self.own.contains(pattern));
            let distinct: BTreeSet<_> =
                cached.values().flatten().cloned().chain(recorded).collect();
            return Ok(distinct.into_iter().collect());
        }
    }
}
