//! The operations for people, in the native format.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use postroad_core::{
    Envelope, Pattern, Result,
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};

use crate::{
    connection::command,
    endpoint::Endpoint,
    names::Topic,
    operations::{
        BacklogCounter, dead_letters,
        remove::{self, Removal},
        status,
        tail::{self, Watched},
    },
    registry::{self, Records},
    upkeep::Upkeep,
    wire::{self, Entry},
};

pub(super) struct NativeOperations {
    endpoint: Arc<Endpoint>,
    backlogs: BacklogCounter,
}

impl NativeOperations {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, backlogs: BacklogCounter::default() }
    }
}

#[async_trait]
impl Operations for NativeOperations {
    async fn status(&self, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
        let shared = &self.endpoint.connected()?.shared;
        let records = Records::read(shared).await?;
        let mut statuses = Vec::new();
        for service in status::services(&records) {
            if only.is_none_or(|only| only == service) {
                statuses.push(
                    status::of_service(shared, &self.backlogs, &records, &service, None).await?,
                );
            }
        }
        Ok(statuses)
    }

    async fn is_unknown_target(&self, service: &str) -> Result<bool> {
        let shared = &self.endpoint.connected()?.shared;
        let subscriptions = registry::subscriptions_key(shared);
        let questions = [
            command!("HEXISTS", &subscriptions, registry::subscription_field(service, None)),
            command!(
                "HEXISTS",
                registry::topics_key(shared),
                Topic::Inbox(service.into()).to_string()
            ),
        ];
        let (has_listened, has_inbox): (bool, bool) =
            shared.servers.query_all(shared.servers.slot(&subscriptions), questions).await?;
        Ok(has_inbox && !has_listened)
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        let upkeep = &self.endpoint.connected()?.upkeep;
        let watched = WatchedTopics { upkeep: Arc::clone(upkeep), pattern: pattern.clone() };
        let existing = watched.streams_in(&Records::read(&upkeep.shared).await?).concat();
        tail::follow(&upkeep.shared, pattern, existing, watched).await
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let shared = &self.endpoint.connected()?.shared;
        let stream = shared.keys.dead_letters(service);
        let decode = move |entry: &Entry| Some(wire::decode_dead_letter(entry, &stream));
        dead_letters::list(shared, service, decode).await
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        dead_letters::delete(&self.endpoint.connected()?.shared, service, positions).await
    }

    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()> {
        let upkeep = &self.endpoint.connected()?.upkeep;
        Removal::plan(upkeep, service, pattern).await?.carry_out().await
    }

    async fn remove_namespace(&self) -> Result<()> {
        remove::remove_namespace(&self.endpoint.connected()?.upkeep).await
    }
}

/// The first segments that a pattern reaches, and all the inboxes.
struct WatchedTopics {
    upkeep: Arc<Upkeep>,
    pattern: Pattern,
}

impl WatchedTopics {
    fn streams_in(&self, records: &Records) -> Vec<Vec<String>> {
        let watched = records.topics.iter().filter(|(topic, _)| match topic {
            Topic::Segment(segment) => self.pattern.reaches(segment),
            Topic::Inbox(_) => true,
            Topic::HandOver(..) | Topic::AllEvents => false,
        });
        let keys = &self.upkeep.shared.keys;
        watched.map(|(topic, &shards)| keys.topic(topic).all_streams(shards)).collect()
    }
}

#[async_trait]
impl Watched for WatchedTopics {
    async fn streams(&mut self) -> Vec<Vec<String>> {
        self.streams_in(&self.upkeep.registry.current())
    }

    fn decode(&self, entry: &Entry, stream: &str) -> Vec<Envelope> {
        wire::decode_events(entry, stream).unwrap_or_default()
    }
}
