//! The status and the removal of services whose replicas may be TypeScript ones.

use std::{collections::BTreeMap, sync::Arc};

use postroad_core::{Error, ErrorKind, Pattern, Result, SmolStr, transport::ServiceStatus};

use super::settings::ClaimIdle;
use crate::{
    connection::command,
    endpoint::Endpoint,
    names::Topic,
    operations::{
        BacklogCounter,
        remove::{self, Removal},
        status::{self, Unrecorded},
    },
    registry::Records,
    script::Call,
    server_check,
    shared::Shared,
};

/// The groups on a topic's stream, which are named after their services.
pub(crate) async fn group_names(shared: &Shared, topic: &Topic) -> Result<Vec<String>> {
    let keys = shared.keys.topic(topic);
    let call = Call::new("group_names").key("stream", keys.stream());
    Ok(shared.servers.query(keys.stream(), call.build()).await?)
}

/// A fleet's services, of either language.
pub(crate) struct Members {
    endpoint: Arc<Endpoint>,
    claim_idle: ClaimIdle,
    backlogs: BacklogCounter,
}

impl Members {
    pub fn new(endpoint: Arc<Endpoint>, claim_idle: ClaimIdle) -> Self {
        Self { endpoint, claim_idle, backlogs: BacklogCounter::default() }
    }

    /// `found` has the services that the fleet's streams show, each with the topic that it reads.
    pub async fn status(
        &self,
        only: Option<&str>,
        mut found: BTreeMap<SmolStr, Topic>,
    ) -> Result<Vec<ServiceStatus>> {
        let shared = &self.endpoint.connected()?.shared;
        let records = Records::read(shared).await?;
        let mut services = status::services(&records);
        services.extend(found.keys().cloned());
        services.retain(|service| only.is_none_or(|only| only == service));
        let mut statuses = Vec::new();
        for service in services {
            let mut unrecorded = None;
            if let Some(topic) = found.remove(&service) {
                let replicas = self.typescript_replicas(shared, &service, &topic).await?;
                unrecorded = Some(Unrecorded { topic, replicas });
            }
            statuses.push(
                status::of_service(shared, &self.backlogs, &records, &service, unrecorded).await?,
            );
        }
        Ok(statuses)
    }

    /// `topic` is the fleet's stream that the service reads. It is never deleted, and the service's
    /// group stays on it while a TypeScript replica may be reading.
    pub async fn remove(
        &self,
        service: &str,
        pattern: Option<&Pattern>,
        topic: &Topic,
    ) -> Result<()> {
        let upkeep = &self.endpoint.connected()?.upkeep;
        let shared = &upkeep.shared;
        let is_whole_service = pattern.is_none();
        let may_be_hidden = may_hide_idle_replica(shared, service, topic).await?;
        if is_whole_service && may_be_hidden {
            let (stream, group) = (quoted(shared.keys.topic(topic).stream()), quoted(service));
            let why = format_args!(
                "a TypeScript replica of {service} may be running, since Redis before 7.2 does not show an \
                 idle one: if you are sure that none is, first run XGROUP DESTROY {stream} {group}"
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        let mut removal = Removal::plan(upkeep, service, pattern).await?;
        // A TypeScript service has no patterns on record, so the plan may lack its topic.
        let was_planned = removal.exclude(topic);
        if (was_planned || is_whole_service)
            && !may_be_hidden
            && self.typescript_replicas(shared, service, topic).await?.is_empty()
        {
            remove::remove_groups(shared, topic, service).await?;
        }
        removal.carry_out().await
    }

    /// The TypeScript consumers that have lately read `topic` for `service`.
    async fn typescript_replicas(
        &self,
        shared: &Shared,
        service: &str,
        topic: &Topic,
    ) -> Result<Vec<String>> {
        let keys = shared.keys.topic(topic);
        let call = Call::new("typescript_consumers")
            .key("stream", keys.stream())
            .text("group", service)
            .number("claim_idle", self.claim_idle.millis());
        Ok(shared.servers.query(keys.stream(), call.build()).await?)
    }
}

/// Whether the service has a group in `topic` that an idle TypeScript replica could read unseen.
/// Before 7.2, Redis counts a consumer as seen only when it gets entries.
async fn may_hide_idle_replica(shared: &Shared, service: &str, topic: &Topic) -> Result<bool> {
    let keys = shared.keys.topic(topic);
    let info = shared.servers.query(keys.stream(), command!("INFO", "server")).await;
    let is_old = info.map_or(true, |info| server_check::is_older_than(&info, 7, 2));
    Ok(is_old && group_names(shared, topic).await?.iter().any(|group| group == service))
}

/// One word for a shell, and for the prompt of `redis-cli`.
fn quoted(word: &str) -> String {
    let mut quoted = String::from('"');
    for character in word.chars() {
        if matches!(character, '"' | '\\' | '$' | '`') {
            quoted.push('\\');
        }
        quoted.push(character);
    }
    quoted + "\""
}
