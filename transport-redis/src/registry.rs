//! What a namespace records about itself: its families, its subscriptions and its running replicas.
//!
//! Whoever changes it writes a new token to the bell, which every pulse reads.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use postroad_core::{
    Pattern, Result, SmolStr, Subject,
    transport::{Stall, Subscriptions},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    connection::{Fault, command},
    hub::Hub,
    names::Family,
    script,
};

/// The registry at one moment.
#[derive(Default)]
pub(crate) struct Records {
    /// With each one's shard count.
    pub families: BTreeMap<Family, u16>,
    /// Every service that has listened, with its event patterns.
    pub services: BTreeMap<SmolStr, Vec<Pattern>>,
}

impl Records {
    pub async fn read(hub: &Hub) -> Result<Self> {
        let keys = ["families", "subscriptions"].map(|part| hub.names.registry(part));
        let read = [command!("HGETALL", &keys[0]), command!("HKEYS", &keys[1])];
        let (families, subscriptions): (HashMap<String, String>, Vec<String>) =
            hub.servers.query_all(hub.servers.slot(&keys[0]), read).await?;
        let mut records = Self::default();
        for (field, shards) in families {
            records
                .families
                .extend(Family::parse(&field).map(|family| (family, shards.parse().unwrap_or(0))));
        }
        for field in subscriptions {
            let (service, pattern) = field.split_once(' ').unwrap_or((&field, ""));
            records.services.entry(service.into()).or_default().extend(Pattern::new(pattern));
        }
        records.services.values_mut().for_each(|patterns| patterns.sort());
        Ok(records)
    }

    /// The services whose unread events must stay in the family.
    pub fn subscribers<'a>(&'a self, family: &'a Family) -> Vec<&'a str> {
        let readers =
            self.services.iter().filter(|(service, patterns)| family.is_read_by(service, patterns));
        readers.map(|(service, _)| service.as_str()).collect()
    }
}

/// The field that records a subscription. With no pattern it records the service itself.
pub(crate) fn subscription_field(service: &str, pattern: Option<&Pattern>) -> String {
    pattern.map_or_else(|| service.into(), |pattern| format!("{service} {pattern}"))
}

/// What a running replica advertises.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Routes {
    events: Vec<String>,
    requests: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stalls: Vec<Stall>,
}

impl Routes {
    pub fn to_json(wanted: &Subscriptions, stalls: Vec<Stall>) -> String {
        let events = wanted.events.iter().map(Pattern::to_string).collect();
        let requests = wanted.requests.iter().map(Subject::to_string).collect();
        serde_json::to_string(&Self { events, requests, stalls }).unwrap_or_default()
    }

    pub fn from_json(json: &str) -> (Subscriptions, Vec<Stall>) {
        let Self { events, requests, stalls } = serde_json::from_str(json).unwrap_or_default();
        let wanted = Subscriptions::new(
            events.iter().filter_map(|text| text.parse().ok()).collect(),
            requests.iter().filter_map(|text| text.parse().ok()).collect(),
        );
        (wanted, stalls)
    }

    /// The hashes of a service's running replicas, and of their routes.
    pub fn keys(hub: &Hub, service: &str) -> [String; 2] {
        ["replicas", "routes"].map(|part| hub.names.registry(format_args!("{part}:{service}")))
    }

    /// Each running replica with its routes as JSON, which is empty for those in `known`.
    pub async fn read(
        hub: &Hub,
        service: &str,
        known: &[String],
    ) -> Result<BTreeMap<String, String>> {
        let keys = Self::keys(hub, service);
        Ok(hub.servers.query(&keys[0], script::call("siblings", &keys, known)).await?)
    }
}

/// The bell's token for the namespace, and how many families and subscriptions there are.
type Version = (Option<String>, u64, u64);

#[derive(Default)]
pub(crate) struct Registry {
    /// With the bell's token for this service.
    heard: Mutex<Option<(Version, Option<String>)>>,
    /// Whether the next pulse rings this service's bell.
    is_ring_due: AtomicBool,
    /// Also marked as changed when this service's bell rings.
    pub records: watch::Sender<Arc<Records>>,
}

impl Registry {
    /// The bell's field for the namespace. A service's field is its name.
    pub const BELL: &str = "*";

    pub fn current(&self) -> Arc<Records> {
        Arc::clone(&self.records.borrow())
    }

    pub async fn hear(&self, hub: &Hub, version: Version, token: Option<String>) -> Result<()> {
        let before = self.heard.lock().clone();
        match before {
            Some(before) if before.0 == version && before.1 == token => {}
            Some(before) if before.0 == version => self.records.send_modify(|_| {}),
            _ => drop(self.records.send_replace(Arc::new(Records::read(hub).await?))),
        }
        *self.heard.lock() = Some((version, token));
        Ok(())
    }
}

/// Runs a script that changes `hash`, and may put a new token in `bell_field`.
async fn change<T: redis::FromRedisValue>(
    hub: &Hub,
    operation: &str,
    (hash, bell_field): (&str, &str),
    arguments: impl redis::ToRedisArgs,
) -> Result<T, Fault> {
    let keys = ["bell", hash].map(|part| hub.names.registry(part));
    let token = uuid::Uuid::new_v4().simple().to_string();
    hub.servers
        .query(&keys[0], script::call(operation, &keys, (bell_field, token, arguments)))
        .await
}

/// Has the readers of `field` look again: this service's replicas, or with [`Registry::BELL`] all.
pub(crate) async fn ring(hub: &Hub, field: &str) -> Result<()> {
    Ok(change(hub, "announce", ("families", field), None::<u8>).await?)
}

/// Has the pulse ring this service's bell, so that the caller does not wait for the registry's node.
pub(crate) fn ring_soon(hub: &Hub) {
    hub.registry.is_ring_due.store(true, SeqCst);
    hub.wake.notify_one();
}

/// Siblings also look by themselves, only later, so a ring that fails is not repeated.
pub(crate) async fn ring_if_asked(hub: &Hub) -> Result<()> {
    if hub.registry.is_ring_due.swap(false, SeqCst) {
        ring(hub, &hub.identity.service).await?;
    }
    Ok(())
}

/// Records a family that a sender wants. Returns false if there are too many of its kind.
pub(crate) async fn admit(hub: &Hub, family: &Family) -> Result<bool, Fault> {
    let most = match family {
        Family::Segment(_) | Family::Inbox(_) => hub.config.max_segments,
        // Only a service's own patterns make these.
        Family::HandOver(..) | Family::Fleet => u32::MAX,
    };
    change(hub, "admit", ("families", Registry::BELL), (family.to_string(), most)).await
}

pub(crate) async fn record_families(hub: &Hub, families: &[(&Family, u16)]) -> Result<(), Fault> {
    let fields: Vec<_> =
        families.iter().map(|(family, shards)| (family.to_string(), *shards)).collect();
    if fields.is_empty() {
        Ok(())
    } else {
        change(hub, "announce", ("families", Registry::BELL), fields).await
    }
}

pub(crate) async fn record_subscriptions(hub: &Hub, patterns: &[Pattern]) -> Result<()> {
    let patterns = patterns.iter().map(Some).chain([None]);
    let fields: Vec<_> =
        patterns.map(|pattern| (subscription_field(&hub.identity.service, pattern), 1)).collect();
    Ok(change(hub, "announce", ("subscriptions", Registry::BELL), fields).await?)
}

/// The patterns that this service has on record now.
pub(crate) async fn recorded_patterns(hub: &Hub) -> Result<Vec<Pattern>> {
    let key = hub.names.registry("subscriptions");
    let call = script::call("patterns", &key, &*hub.identity.service);
    let patterns: Vec<String> = hub.servers.query(&key, call).await?;
    Ok(patterns.iter().filter_map(|text| text.parse().ok()).collect())
}

/// The family's shard count, or 0 if it has had no keyed event. The registry's may lag behind.
pub(crate) async fn shard_count(hub: &Hub, family: &Family) -> Result<u16> {
    let meta = hub.names.family(family).meta();
    let count: Option<u16> = hub.servers.query(&meta, command!("HGET", &meta, "shards")).await?;
    Ok(count.unwrap_or(0))
}
