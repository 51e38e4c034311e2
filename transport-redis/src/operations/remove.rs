//! Removing a service, one of its patterns, or a whole namespace.

use postroad_core::{Pattern, Result};

use super::reads::scan;
use crate::{
    connection::command,
    names::Topic,
    registry::{self, Records, ReplicaKeys, subscription_field},
    script::Call,
    shared::Shared,
    upkeep::Upkeep,
};

/// The removal of a service or of one of its patterns, before it is carried out.
pub(crate) struct Removal<'a> {
    upkeep: &'a Upkeep,
    service: &'a str,
    is_whole_service: bool,
    patterns: Vec<Pattern>,
    /// The topics that the service will no longer read.
    topics: Vec<Topic>,
    /// The topics that stay, and whose backlog may go once the service is off the record.
    to_trim: Vec<Topic>,
}

impl<'a> Removal<'a> {
    pub async fn plan(
        upkeep: &'a Upkeep,
        service: &'a str,
        pattern: Option<&Pattern>,
    ) -> Result<Self> {
        let records = Records::read(&upkeep.shared).await?;
        let recorded = records.services.get(service).cloned().unwrap_or_default();
        let (patterns, kept): (Vec<_>, Vec<_>) =
            recorded.into_iter().partition(|own| pattern.is_none_or(|pattern| pattern == own));
        let is_whole_service = pattern.is_none();
        let topics = records.topics.into_keys().filter(|topic| {
            let is_still_read = !is_whole_service && topic.is_read_by(service, &kept);
            topic.is_read_by(service, &patterns) && !is_still_read
        });
        let topics = topics.collect();
        Ok(Self { upkeep, service, is_whole_service, patterns, topics, to_trim: Vec::new() })
    }

    /// Leaves the topic and its groups to the caller. Returns whether the removal included it.
    pub fn exclude(&mut self, topic: &Topic) -> bool {
        let Some(index) = self.topics.iter().position(|own| own == topic) else { return false };
        self.to_trim.push(self.topics.remove(index));
        true
    }

    pub async fn carry_out(mut self) -> Result<()> {
        let Upkeep { shared, registry, trimmer, .. } = self.upkeep;
        for topic in std::mem::take(&mut self.topics) {
            remove_groups(shared, &topic, self.service).await?;
            if topic.owner().is_some() {
                delete_topic(shared, &topic).await?;
            } else {
                self.to_trim.push(topic);
            }
        }
        // The records go last, so that a removal that is cut short can be run again.
        self.remove_records().await?;
        registry.notify_everyone().await?;

        registry.reload().await?;
        self.to_trim.iter().for_each(|topic| trimmer.schedule(topic));
        trimmer.trim_active().await;
        Ok(())
    }

    async fn remove_records(&self) -> Result<()> {
        let shared = &self.upkeep.shared;
        let key = registry::subscriptions_key(shared);
        let removal = |pattern| command!("HDEL", &key, subscription_field(self.service, pattern));
        let mut removals: Vec<_> = self.patterns.iter().map(Some).map(removal).collect();
        if self.is_whole_service {
            let ReplicaKeys { replicas, routes } = ReplicaKeys::of(shared, self.service);
            removals.extend([removal(None), command!("DEL", replicas, routes)]);
        }
        Ok(shared.servers.query_all(shared.servers.slot(&key), removals).await?)
    }
}

/// Removes the service's groups from a topic, with its leases and progress.
pub(crate) async fn remove_groups(shared: &Shared, topic: &Topic, service: &str) -> Result<()> {
    let keys = shared.keys.topic(topic);
    let call = Call::new("remove_groups")
        .key("replicas", &keys.replicas(service))
        .key("owners", &keys.owners(service))
        .key("progress", &keys.progress(service))
        .keys("streams", keys.all_streams(registry::shard_count(shared, topic).await?))
        .text("service", service);
    Ok(shared.servers.query(keys.stream(), call.build()).await?)
}

async fn delete_topic(shared: &Shared, topic: &Topic) -> Result<()> {
    let keys = shared.keys.topic(topic);
    let streams = keys.all_streams(registry::shard_count(shared, topic).await?);
    let deletion = command!("UNLINK", keys.meta(), keys.marks(), streams);
    shared.servers.query::<()>(keys.stream(), deletion).await?;
    let topics = registry::topics_key(shared);
    Ok(shared.servers.query(&topics, command!("HDEL", &topics, topic.to_string())).await?)
}

pub(crate) async fn remove_namespace(upkeep: &Upkeep) -> Result<()> {
    let Shared { servers, keys, .. } = &*upkeep.shared;
    upkeep.trimmer.forget_all();
    upkeep.expiries.forget_all();
    for slot in servers.one_slot_each().await? {
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            let found;
            (cursor, found) = scan(servers, slot, at, keys.namespace().glob()).await?;
            let deletions: Vec<_> = found.iter().map(|key| command!("UNLINK", key)).collect();
            servers.query_all::<()>(slot, deletions).await?;
        }
    }
    Ok(())
}
