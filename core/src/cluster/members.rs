//! The running replicas of one service.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Address, Document, Routes, Store, Topic};
use crate::{Result, transport::Stall};

/// A service's replicas. Each renews its own entry with a heartbeat, and removes those that expired.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Members {
    builds: Vec<Build>,
}

/// Replicas with the same routes, which are stored once for all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Build {
    routes: Routes,
    replicas: BTreeMap<SmolStr, Member>,
}

/// One replica's latest heartbeat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    /// When its lease ends, in Unix milliseconds by the broker's clock.
    pub expires_at: u64,
    pub lease_millis: u64,
    /// It finishes what it has, and takes no shard.
    pub is_stopping: bool,
    pub stalls: Vec<Stall>,
}

impl Members {
    pub fn key(service: &str) -> String {
        format!("members.{}", Address::word(service))
    }

    /// The replicas whose leases last beyond `now`.
    pub async fn living(store: &dyn Store, service: &str, now: u64) -> Result<Self> {
        let mut members = Document::<Self>::load(store, Self::key(service)).await?.into_value();
        members.remove_dead(store, now);
        Ok(members)
    }

    pub fn insert(&mut self, replica: &SmolStr, routes: &Routes, member: Member) {
        match self.builds.iter_mut().find(|build| build.routes == *routes) {
            Some(build) => drop(build.replicas.insert(replica.clone(), member)),
            None => {
                let replicas = BTreeMap::from([(replica.clone(), member)]);
                self.builds.push(Build { routes: routes.clone(), replicas });
            }
        }
    }

    pub fn remove(&mut self, replica: &str) {
        self.retain(|id, _| id != replica);
    }

    pub fn remove_dead(&mut self, store: &dyn Store, now: u64) {
        self.retain(|id, member| member.expires_at > now && !store.has_ended(id));
    }

    fn retain(&mut self, keep: impl Fn(&SmolStr, &Member) -> bool) {
        for build in &mut self.builds {
            build.replicas.retain(|id, member| keep(id, member));
        }
        self.builds.retain(|build| !build.replicas.is_empty());
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SmolStr, &Member)> {
        self.builds.iter().flat_map(|build| &build.replicas)
    }

    pub fn contains(&self, replica: &str) -> bool {
        self.builds.iter().any(|build| build.replicas.contains_key(replica))
    }

    /// All that any of them listens to.
    pub fn routes(&self) -> Routes {
        let mut routes = Routes::default();
        self.builds.iter().for_each(|build| routes.extend(&build.routes));
        routes
    }

    /// The replicas of `service` that read `topic` and are not stopping.
    pub fn readers_of(&self, service: &str, topic: &Topic) -> Vec<&str> {
        let builds = self.builds.iter().filter(|build| topic.is_read_by(service, &build.routes));
        let replicas = builds.flat_map(|build| &build.replicas);
        replicas.filter(|(_, member)| !member.is_stopping).map(|(id, _)| id.as_str()).collect()
    }

    /// The same replicas, without what changes at each heartbeat.
    pub fn roster(mut self) -> Self {
        for member in self.builds.iter_mut().flat_map(|build| build.replicas.values_mut()) {
            member.expires_at = 0;
            member.stalls.clear();
        }
        self
    }

    pub fn longest_lease(&self) -> Duration {
        let longest = self.iter().map(|(_, member)| member.lease_millis).max();
        Duration::from_millis(longest.unwrap_or(0))
    }
}
