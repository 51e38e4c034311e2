//! The operations for people, in an Asena fleet.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use futures::stream::BoxStream;
use postroad_core::{
    Envelope, Error, ErrorKind, Pattern, Result,
    transport::{Operations, ServiceStatus, StoredDeadLetter},
};

use super::codec::{self, LETTERS};
use crate::{
    endpoint::{Connected, Endpoint},
    fleet::{
        ClaimIdle, Members, group_names,
        letters::{self, ORIGIN_GROUP, ORIGIN_STREAM},
    },
    names::Topic,
    operations::{
        dead_letters, remove,
        tail::{self, Watched},
    },
    registry::{self, Records},
    script::{Call, results},
    shared::Shared,
    wire::{Entry, EntryId},
    writer::Encoding,
};

pub(super) struct AsenaOperations {
    endpoint: Arc<Endpoint>,
    members: Members,
}

impl AsenaOperations {
    pub fn new(endpoint: Arc<Endpoint>, claim_idle: ClaimIdle) -> Self {
        Self { members: Members::new(Arc::clone(&endpoint), claim_idle), endpoint }
    }
}

#[async_trait]
impl Operations for AsenaOperations {
    async fn status(&self, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
        let shared = &self.endpoint.connected()?.shared;
        let groups = group_names(shared, &Topic::AllEvents).await?;
        let services = groups.into_iter().map(|group| (group.into(), Topic::AllEvents));
        let mut statuses = self.members.status(only, services.collect()).await?;
        let letters = count_letters(shared).await?;
        for status in &mut statuses {
            status.dead_letters = letters.get(status.service.as_bytes()).copied().unwrap_or(0);
        }
        Ok(statuses)
    }

    async fn tail(&self, pattern: &Pattern) -> Result<BoxStream<'static, Result<Envelope>>> {
        let shared = &self.endpoint.connected()?.shared;
        let stream = events_stream(shared);
        tail::follow(shared, pattern, vec![stream.clone()], WatchedEvents { stream }).await
    }

    async fn dead_letters(
        &self,
        service: &str,
    ) -> Result<BoxStream<'static, Result<StoredDeadLetter>>> {
        let group = service.to_owned();
        let decode = move |letter: &Entry| {
            if letter.text(ORIGIN_GROUP) != Some(&group) {
                return None;
            }
            Some(LETTERS.read(letter, |entry| codec::read_event(entry).ok()))
        };
        dead_letters::list(&self.endpoint.connected()?.shared, service, decode).await
    }

    /// Written to the fleet's stream again, the event would reach every service. So it goes to the
    /// service's private inbox, or its entry is made pending again in the service's group.
    async fn replay(&self, event: &Envelope, position: &str) -> Result<bool> {
        let Some(service) = &event.target else { return Ok(false) };
        let Connected { shared, writers, .. } = self.endpoint.connected()?;
        let Some(letter) = dead_letters::read(shared, service, position).await? else {
            return Ok(true);
        };
        if letter.field(codec::REPLY_TO).is_some() {
            return Err(letters::is_a_call());
        }
        let is_ours = Records::read(shared).await?.services.contains_key(service);
        let prefers_inbox = is_ours
            && (event.handler.is_some()
                || !registry::running_replicas(shared, service, &[]).await?.is_empty());
        if !prefers_inbox && make_pending(shared, service, &letter).await? {
            return Ok(true);
        }
        if !is_ours {
            let stream = events_stream(shared);
            let why = format_args!(
                "Asena cannot send to {service} alone, and {stream} no longer has the event or the group"
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        writers.add_event(Topic::Inbox(service.clone()), event.clone(), Encoding::Batch)?.await?;
        Ok(true)
    }

    async fn delete_dead_letters(&self, service: &str, positions: &[String]) -> Result<()> {
        dead_letters::delete(&self.endpoint.connected()?.shared, service, positions).await
    }

    async fn remove_service(&self, service: &str, pattern: Option<&Pattern>) -> Result<()> {
        self.members.remove(service, pattern, &Topic::AllEvents).await
    }

    async fn remove_namespace(&self) -> Result<()> {
        remove::remove_namespace(&self.endpoint.connected()?.upkeep).await
    }
}

fn events_stream(shared: &Shared) -> String {
    shared.keys.topic(&Topic::AllEvents).stream().into()
}

/// Makes the letter's original entry pending for the service. Returns false if that cannot be done.
async fn make_pending(shared: &Shared, service: &str, letter: &Entry) -> Result<bool> {
    let stream = events_stream(shared);
    if letter.text(ORIGIN_STREAM) != Some(&stream) {
        return Ok(false);
    }
    let call = Call::new("make_pending")
        .key("stream", &stream)
        .text("group", service)
        .text("id", LETTERS.original(letter).id);
    Ok(shared.servers.query(&stream, call.build()).await?)
}

results! {
    struct FieldValues {
        /// The page's last entry, unless it was empty.
        reached: Option<EntryId>,
        values: Vec<Vec<u8>>,
    }
}

/// How many letters each service has in the stream that all of them share.
async fn count_letters(shared: &Shared) -> Result<HashMap<Vec<u8>, u64>> {
    let stream = shared.keys.dead_letters("");
    let (mut counts, mut after) = (HashMap::new(), Some(EntryId::default()));
    while let Some(id) = after {
        let call = Call::new("field_values")
            .key("stream", &stream)
            .text("after", id)
            .text("field", ORIGIN_GROUP);
        let page: FieldValues = shared.servers.query(&stream, call.build()).await?;
        for service in page.values {
            *counts.entry(service).or_default() += 1;
        }
        after = page.reached;
    }
    Ok(counts)
}

struct WatchedEvents {
    stream: String,
}

#[async_trait]
impl Watched for WatchedEvents {
    async fn streams(&mut self) -> Vec<Vec<String>> {
        vec![vec![self.stream.clone()]]
    }

    fn decode(&self, entry: &Entry, _: &str) -> Vec<Envelope> {
        codec::read_event(entry).into_iter().collect()
    }
}
