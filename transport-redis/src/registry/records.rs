//! The topics and subscriptions that a namespace has on record.

use std::collections::{BTreeMap, HashMap};

use postroad_core::{Pattern, Result, SmolStr};

use crate::{
    connection::command,
    names::{Topic, service_from_field, service_to_field},
    shared::Shared,
};

/// The hash from each topic to its shard count.
pub(crate) fn topics_key(shared: &Shared) -> String {
    shared.keys.namespace().registry("families")
}

/// The hash that has a [`subscription_field`] for each service and each of its patterns.
pub(crate) fn subscriptions_key(shared: &Shared) -> String {
    shared.keys.namespace().registry("subscriptions")
}

/// The field that records a subscription. With no pattern it records the service itself.
pub(crate) fn subscription_field(service: &str, pattern: Option<&Pattern>) -> String {
    let service = service_to_field(service);
    match pattern {
        Some(pattern) => format!("{service} {pattern}"),
        None => service.to_string(),
    }
}

/// The registry at one moment.
#[derive(Default)]
pub(crate) struct Records {
    /// Every topic, with its shard count.
    pub topics: BTreeMap<Topic, u16>,
    /// Every service that has listened, with its event patterns.
    pub services: BTreeMap<SmolStr, Vec<Pattern>>,
}

impl Records {
    pub async fn read(shared: &Shared) -> Result<Self> {
        let topics_key = topics_key(shared);
        let read = [command!("HGETALL", &topics_key), command!("HKEYS", subscriptions_key(shared))];
        let (topics, subscriptions): (HashMap<String, String>, Vec<String>) =
            shared.servers.query_all(shared.servers.slot(&topics_key), read).await?;
        let mut records = Self::default();
        for (field, shards) in topics {
            if let Some(topic) = Topic::parse(&field) {
                records.topics.insert(topic, shards.parse().unwrap_or(0));
            }
        }
        for field in subscriptions {
            let (service, pattern) = field.split_once(' ').unwrap_or((&field, ""));
            let patterns = records.services.entry(service_from_field(service)).or_default();
            patterns.extend(Pattern::new(pattern));
        }
        records.services.values_mut().for_each(|patterns| patterns.sort());
        Ok(records)
    }

    /// The services whose unread events must stay in the topic.
    pub fn subscribers<'a>(&'a self, topic: &'a Topic) -> Vec<&'a str> {
        let readers =
            self.services.iter().filter(|(service, patterns)| topic.is_read_by(service, patterns));
        readers.map(|(service, _)| service.as_str()).collect()
    }
}

/// The topic's shard count, or 0 if it has had no keyed event. The count in [`Records`] may lag behind.
pub(crate) async fn shard_count(shared: &Shared, topic: &Topic) -> Result<u16> {
    let meta = shared.keys.topic(topic).meta();
    let count: Option<u16> = shared.servers.query(&meta, command!("HGET", &meta, "shards")).await?;
    Ok(count.unwrap_or(0))
}
