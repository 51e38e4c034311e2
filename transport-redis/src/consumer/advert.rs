//! Telling a service's other replicas what this one handles, and learning what they do.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Pattern, Result, transport::Subscriptions};
use tokio::time::Instant;

use crate::{connection::command, hub::Hub, registry::Routes, script};

/// After an outage or a flush, how long siblings get to advertise again before an event is skipped.
const REGROUPING: Duration = Duration::from_secs(2);

pub(crate) struct Advert {
    json: String,
    own: BTreeSet<Pattern>,
    /// Held while the advert is written, so that none follows its withdrawal.
    stage: tokio::sync::Mutex<Stage>,
    trusted_from: Mutex<Instant>,
    /// For each running replica, its patterns that this one lacks.
    siblings: Mutex<BTreeMap<String, Vec<Pattern>>>,
}

#[derive(PartialEq)]
enum Stage {
    Unlisted,
    Listed,
    Withdrawn,
}

impl Advert {
    pub fn new(wanted: &Subscriptions) -> Self {
        Self {
            json: Routes::to_json(wanted),
            own: wanted.events.iter().cloned().collect(),
            stage: Stage::Unlisted.into(),
            trusted_from: Instant::now().into(),
            siblings: Mutex::default(),
        }
    }

    /// Returns whether the advert was still there.
    pub async fn renew(&self, hub: &Hub) -> Result<bool> {
        let keys = Routes::keys(hub, &hub.identity.service);
        let lease = hub.identity.settings.lease.as_millis() as u64;
        let advertise = |routes| {
            let call = script::call("advertise", &keys, (&*hub.identity.replica, lease, routes));
            hub.servers.query::<bool>(&keys[0], call)
        };
        let mut stage = self.stage.lock().await;
        let distrust = || *self.trusted_from.lock() = Instant::now() + REGROUPING;
        match *stage {
            Stage::Withdrawn => return Ok(true),
            Stage::Listed if advertise("").await.inspect_err(|_| distrust())? => return Ok(true),
            Stage::Listed => distrust(),
            Stage::Unlisted => {}
        }
        advertise(&self.json).await?;
        *stage = Stage::Listed;
        Ok(false)
    }

    pub async fn withdraw(&self, hub: &Hub) -> Result<()> {
        *self.stage.lock().await = Stage::Withdrawn;
        let keys = Routes::keys(hub, &hub.identity.service);
        let removals = keys.iter().map(|key| command!("HDEL", key, &*hub.identity.replica));
        Ok(hub.servers.query_all(hub.servers.slot(&keys[0]), removals.collect::<Vec<_>>()).await?)
    }

    /// Leaves out this replica's own patterns, which no event that it asks about matches.
    pub async fn sibling_patterns(&self, hub: &Hub) -> Result<Vec<Pattern>> {
        loop {
            let (asked, known) = (Instant::now(), self.siblings.lock().clone());
            let names: Vec<_> = known.keys().cloned().collect();
            let running = Routes::read(hub, &hub.identity.service, &names).await?;
            if !running.contains_key(&*hub.identity.replica) {
                return Err(Error::new(ErrorKind::Unavailable, "the list of replicas was lost"));
            }
            let trusted_from = *self.trusted_from.lock();
            if asked < trusted_from {
                tokio::time::sleep_until(trusted_from).await;
                continue;
            }
            let lacked = |json: &str| {
                let mut patterns = Routes::from_json(json).events;
                patterns.retain(|pattern| !self.own.contains(pattern));
                patterns
            };
            let siblings = running.into_iter().map(|(replica, json)| {
                let patterns = known.get(&replica).cloned().unwrap_or_else(|| lacked(&json));
                (replica, patterns)
            });
            let mut cached = self.siblings.lock();
            *cached = siblings.collect();
            let distinct: BTreeSet<_> = cached.values().flatten().cloned().collect();
            return Ok(distinct.into_iter().collect());
        }
    }
}
