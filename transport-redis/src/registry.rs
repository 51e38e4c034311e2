//! What a namespace records about itself: its families, its subscriptions and its running replicas.
//!
//! Whoever changes it writes a new token to the bell, which every pulse reads.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use postroad_core::{Pattern, Result, SmolStr, Subject, transport::Subscriptions};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{connection::command, hub::Hub, names::Family, script};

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
        match family {
            Family::Inbox(service) | Family::HandOver(service, _) => vec![service],
            Family::Segment(_) | Family::Fleet => {
                let services = self.services.iter();
                let readers =
                    services.filter(|(service, patterns)| family.is_read_by(service, patterns));
                readers.map(|(service, _)| service.as_str()).collect()
            }
        }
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
}

impl Routes {
    pub fn to_json(wanted: &Subscriptions) -> String {
        let events = wanted.events.iter().map(Pattern::to_string).collect();
        let requests = wanted.requests.iter().map(Subject::to_string).collect();
        serde_json::to_string(&Self { events, requests }).unwrap_or_default()
    }

    pub fn from_json(json: &str) -> Subscriptions {
        let Self { events, requests } = serde_json::from_str(json).unwrap_or_default();
        Subscriptions::new(
            events.iter().filter_map(|text| text.parse().ok()).collect(),
            requests.iter().filter_map(|text| text.parse().ok()).collect(),
        )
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

/// The bell's token for the namespace, and for this service.
type Tokens = (Option<String>, Option<String>);

#[derive(Default)]
pub(crate) struct Registry {
    tokens: Mutex<Option<Tokens>>,
    /// Also marked as changed when this service's bell rings.
    pub records: watch::Sender<Arc<Records>>,
}

impl Registry {
    /// The bell's field for the namespace. A service's field is its name.
    pub const BELL: &str = "*";

    pub fn current(&self) -> Arc<Records> {
        Arc::clone(&self.records.borrow())
    }

    pub async fn hear(&self, hub: &Hub, tokens: Tokens) -> Result<()> {
        let before = self.tokens.lock().clone();
        match before {
            Some(before) if before == tokens => {}
            Some(before) if before.0 == tokens.0 => self.records.send_modify(|_| {}),
            _ => drop(self.records.send_replace(Arc::new(Records::read(hub).await?))),
        }
        *self.tokens.lock() = Some(tokens);
        Ok(())
    }
}

async fn announce(hub: &Hub, bell_field: &str, hash: &str, fields: &[(String, u16)]) -> Result<()> {
    let keys = ["bell", hash].map(|part| hub.names.registry(part));
    let token = uuid::Uuid::new_v4().simple().to_string();
    let call = script::call("announce", &keys, (bell_field, token, fields));
    Ok(hub.servers.query(&keys[0], call).await?)
}

/// Has the readers of `field` look again: this service's replicas, or with [`Registry::BELL`] all.
pub(crate) async fn ring(hub: &Hub, field: &str) -> Result<()> {
    announce(hub, field, "families", &[]).await
}

pub(crate) async fn record_families(hub: &Hub, families: &[(&Family, u16)]) -> Result<()> {
    let fields: Vec<_> =
        families.iter().map(|(family, shards)| (family.to_string(), *shards)).collect();
    if fields.is_empty() {
        Ok(())
    } else {
        announce(hub, Registry::BELL, "families", &fields).await
    }
}

pub(crate) async fn record_subscriptions(hub: &Hub, patterns: &[Pattern]) -> Result<()> {
    let patterns = patterns.iter().map(Some).chain([None]);
    let fields: Vec<_> =
        patterns.map(|pattern| (subscription_field(&hub.identity.service, pattern), 1)).collect();
    announce(hub, Registry::BELL, "subscriptions", &fields).await
}

/// The family's shard count, which becomes `offer` if it has none. The registry's may lag behind.
pub(crate) async fn shard_count(hub: &Hub, family: &Family, offer: u16) -> Result<u16> {
    let meta = hub.names.family(family).meta();
    let count = match offer {
        0 => hub.servers.query::<Option<u16>>(&meta, command!("HGET", &meta, "shards")).await?,
        _ => hub.servers.query(&meta, script::call("shard_count", &meta, offer)).await?,
    };
    Ok(count.unwrap_or(0))
}
