//! What the broker knows of each service.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use postroad_core::{
    Pattern, Result,
    transport::{Backlog, ServiceStatus},
};

use super::{backlog, peers};
use crate::{
    connection::command,
    hub::Hub,
    names::Family,
    registry::{Records, Routes},
};

pub(super) async fn of_services(hub: &Hub, only: Option<&str>) -> Result<Vec<ServiceStatus>> {
    let mut records = Records::read(hub).await?;
    // Events may be waiting for a service that has never started, or whose name was mistyped.
    for family in records.families.keys() {
        if let Family::Inbox(service) = family {
            records.services.entry(service.clone()).or_default();
        }
    }
    let (peers, letters) = (peers::services(hub).await?, peers::shared_letters(hub).await?);
    for (service, _) in &peers {
        records.services.entry(service.clone()).or_default();
    }
    let mut statuses = Vec::new();
    for (service, patterns) in &records.services {
        if only.is_none_or(|only| only == service) {
            let foreign = peers.iter().find(|(own, _)| own == service).map(|(_, family)| family);
            let mut status = of_service(hub, &records, service, patterns, foreign).await?;
            if let Some(letters) = &letters {
                status.dead_letters = letters.get(service.as_str()).copied().unwrap_or(0);
            }
            statuses.push(status);
        }
    }
    Ok(statuses)
}

/// `foreign` is the peers' stream in which the service has a group or its inbox.
async fn of_service(
    hub: &Hub,
    records: &Records,
    service: &str,
    patterns: &[Pattern],
    foreign: Option<&Family>,
) -> Result<ServiceStatus> {
    let running = Routes::read(hub, service, &[]).await?;
    let (mut live_patterns, mut requests) = (BTreeSet::new(), BTreeSet::new());
    let mut status = ServiceStatus::default();
    for (routes, stalls) in running.values().map(|json| Routes::from_json(json)) {
        live_patterns.extend(routes.events);
        requests.extend(routes.requests);
        status.stalls.extend(stalls);
    }
    let live_patterns = Vec::from_iter(live_patterns);
    let mut backlogs = Vec::new();
    let mut peers = Vec::new();
    if let Some(family) = foreign {
        peers = peers::replicas(hub, service, family).await?;
    }
    let own = records.families.keys().filter(|family| family.is_read_by(service, patterns));
    for family in BTreeSet::from_iter(own.chain(foreign)) {
        let is_read = !running.is_empty() && family.is_read_by(service, &live_patterns)
            || !peers.is_empty() && Some(family) == foreign;
        backlogs.push(backlog_of(hub, family, service, is_read));
    }
    let dead_letters = hub.names.dead_letters(service);
    status.service = service.into();
    status.replicas = running.into_keys().chain(peers).collect();
    status.patterns = patterns.to_vec();
    status.live_patterns = live_patterns;
    status.requests = requests.into_iter().collect();
    status.backlogs = stream::iter(backlogs).buffered(8).try_collect().await?;
    status.dead_letters = hub.servers.query(&dead_letters, command!("XLEN", &dead_letters)).await?;
    Ok(status)
}

async fn backlog_of(hub: &Hub, family: &Family, service: &str, is_read: bool) -> Result<Backlog> {
    let mut backlog = backlog::count(hub, family, service).await?;
    (backlog.source, backlog.is_read) = (family.label(), is_read);
    Ok(backlog)
}
