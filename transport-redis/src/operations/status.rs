//! What the broker knows of each service.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use postroad_core::{
    Result, SmolStr,
    transport::{Backlog, ServiceStatus},
};

use super::backlog::BacklogCounter;
use crate::{
    connection::command,
    names::Topic,
    registry::{self, Records, Routes},
    shared::Shared,
};

/// A topic that a service reads though the registry may not say so, and the replicas that are seen there.
pub(crate) struct Unrecorded {
    pub topic: Topic,
    pub replicas: Vec<String>,
}

/// The services that have listened, and those that have an inbox. Events may be waiting for a
/// service that has never started, or whose name was mistyped.
pub(crate) fn services(records: &Records) -> BTreeSet<SmolStr> {
    let inboxes = records.topics.keys().filter(|topic| matches!(topic, Topic::Inbox(_)));
    records.services.keys().chain(inboxes.filter_map(Topic::owner)).cloned().collect()
}

pub(crate) async fn of_service(
    shared: &Shared,
    counter: &BacklogCounter,
    records: &Records,
    service: &str,
    unrecorded: Option<Unrecorded>,
) -> Result<ServiceStatus> {
    let mut status = ServiceStatus::default();
    status.service = service.into();
    status.patterns = records.services.get(service).cloned().unwrap_or_default();

    let running = registry::running_replicas(shared, service, &[]).await?;
    let (mut live_patterns, mut requests) = (BTreeSet::new(), BTreeSet::new());
    for (routes, stalls) in running.values().map(|json| Routes::from_json(json)) {
        live_patterns.extend(routes.events);
        requests.extend(routes.requests);
        status.stalls.extend(stalls);
    }
    status.live_patterns = live_patterns.into_iter().collect();
    status.requests = requests.into_iter().collect();

    let mut topics: BTreeSet<_> =
        records.topics.keys().filter(|topic| topic.is_read_by(service, &status.patterns)).collect();
    topics.extend(unrecorded.as_ref().map(|unrecorded| &unrecorded.topic));
    let mut backlogs = Vec::new();
    for topic in topics {
        let is_read_there =
            |other: &Unrecorded| other.topic == *topic && !other.replicas.is_empty();
        let is_read = !running.is_empty() && topic.is_read_by(service, &status.live_patterns)
            || unrecorded.as_ref().is_some_and(is_read_there);
        backlogs.push(backlog_of(shared, counter, topic, service, is_read));
    }
    status.backlogs = stream::iter(backlogs).buffered(8).try_collect().await?;

    status.replicas = running.into_keys().collect();
    status.replicas.extend(unrecorded.into_iter().flat_map(|unrecorded| unrecorded.replicas));
    let letters = shared.keys.dead_letters(service);
    status.dead_letters = shared.servers.query(&letters, command!("XLEN", &letters)).await?;
    Ok(status)
}

async fn backlog_of(
    shared: &Shared,
    counter: &BacklogCounter,
    topic: &Topic,
    service: &str,
    is_read: bool,
) -> Result<Backlog> {
    let mut backlog = counter.count(shared, topic, service).await?;
    backlog.source = topic.label();
    backlog.is_read = is_read;
    Ok(backlog)
}
