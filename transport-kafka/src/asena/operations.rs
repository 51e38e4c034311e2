//! The operations' view of an Asena fleet: its services, and the dead letters that they share.
//!
//! Asena's topic of letters has no keys, so none can be deleted. A service's own compacted topic
//! lists those that were replayed or purged.

use std::{sync::Arc, time::Instant};

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashSet;
use postroad_core::{
    Envelope, Error, ErrorKind, Pattern, Result, SmolStr, check_name, transport::ServiceStatus,
};
use rdkafka::{Message, groups::GroupInfo, message::BorrowedMessage};

use super::format::is_letter_of;
use crate::{
    broker::{Broker, GROUPS_TIMEOUT, Listing},
    client::{LOOKUP_TIMEOUT, member_name},
    format_operations::FormatOperations,
    names::{Names, Place},
    native::event_record,
    record::Record,
    registry::Routes,
    scan::Scan,
    status::{HAND_OVER, INBOX, describe},
};

/// How Asena's client, kafkajs, shares partitions.
const ASSIGNOR: &str = "RoundRobinAssigner";

#[derive(Default)]
pub(crate) struct AsenaOperations {
    /// Kept for a moment, so that one check serves a whole batch of replays.
    last_check: tokio::sync::Mutex<Option<MoveCheck>>,
}

/// Whether a service was found to have moved from Asena to Postroad.
struct MoveCheck {
    service: SmolStr,
    has_moved: bool,
    at: Instant,
}

#[async_trait]
impl FormatOperations for AsenaOperations {
    /// Adds Asena's services and replicas, which send no heartbeats.
    fn complete_status(
        &self,
        broker: &Broker,
        only: Option<&str>,
        topics: &Listing,
        statuses: &mut Vec<ServiceStatus>,
    ) -> Result<()> {
        for (service, replicas) in services(broker)? {
            if only.is_some_and(|only| only != service) {
                continue;
            }
            if let Some(status) = statuses.iter_mut().find(|status| status.service == service) {
                add_asena_replicas(status, replicas);
                continue;
            }
            // An Asena service records no patterns, and reads all of the fleet's events.
            let routes = Routes { patterns: [(Pattern::new("*")?, 0)].into(), ..Routes::default() };
            let mut status = describe(broker, self, &service, &routes, topics)?;
            status.patterns.clear();
            add_asena_replicas(&mut status, replicas);
            statuses.push(status);
        }
        Ok(())
    }

    /// A fleet cannot send an event to one service alone.
    fn is_unknown_target(&self, _: &Broker, _: &SmolStr) -> Result<bool> {
        Ok(false)
    }

    fn live_letters(&self, broker: &Broker, service: &str) -> Result<Vec<i64>> {
        let (mut removed, mut live) = (HashSet::default(), Vec::new());
        read_all(broker, &Place::DeadLetters(service.into()), |removal| {
            removed.extend(removal.key().map(Vec::from));
        })?;
        read_all(broker, &Place::SharedDeadLetters, |letter| {
            if is_letter_of(service, letter)
                && !removed.contains(self.letter_position(letter).as_bytes())
            {
                live.push(letter.offset());
            }
        })?;
        Ok(live)
    }

    /// The time tells a letter from one at the same offset of a topic that was made anew.
    fn letter_position(&self, letter: &BorrowedMessage<'_>) -> String {
        format!("{}@{}", letter.offset(), letter.timestamp().to_millis().unwrap_or_default())
    }

    fn letter_removal(&self, position: &str) -> Record {
        Record::entry(position.to_owned(), Some(Bytes::from_static(b"removed")))
    }

    /// Writes the event to the service's inbox, which only Postroad's replicas read.
    async fn replay(&self, broker: &Arc<Broker>, event: &Envelope) -> Result<bool> {
        let Some(service) = &event.target else { return Ok(false) };
        if !self.check_move(broker, service).await? {
            let why = format_args!(
                "{service} runs on Asena, which cannot send an event to one service alone: emit it \
                 again for all, or replay it once the service has moved"
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        broker.write(Place::Inbox(service.clone()), event_record(event.clone())).await?;
        Ok(true)
    }
}

impl AsenaOperations {
    /// Finds out whether `service` has moved to Postroad, and keeps the answer.
    async fn check_move(&self, broker: &Arc<Broker>, service: &SmolStr) -> Result<bool> {
        let mut last_check = self.last_check.lock().await;
        if let Some(last) = &*last_check
            && last.service == *service
            && last.at.elapsed() < LOOKUP_TIMEOUT
        {
            return Ok(last.has_moved);
        }
        let asked = service.clone();
        let has_moved = broker.unblock(move |broker| has_moved(broker, asked)).await?;
        *last_check = Some(MoveCheck { service: service.clone(), has_moved, at: Instant::now() });
        Ok(has_moved)
    }
}

/// An inbox alone does not show that a service has moved, since a start that failed or was rolled
/// back leaves one.
fn has_moved(broker: &Broker, service: SmolStr) -> Result<bool> {
    let format = &broker.format;
    let found = broker.list_groups(Some(&format.service_group(&service)), GROUPS_TIMEOUT)?;
    let is_asenas = |group: &GroupInfo| group.state() == "Stable" && group.protocol() == ASSIGNOR;
    Ok(!found.groups().iter().any(is_asenas)
        && broker.partitions(&format.topic(&Place::Inbox(service)))?.is_some())
}

/// Each service that has a group, with the ids of those of its members that are not Postroad's.
fn services(broker: &Broker) -> Result<Vec<(SmolStr, Vec<String>)>> {
    let prefix = broker.format.service_group("");
    // The namespace may be the fleet's prefix too. Postroad's own groups then look like services.
    let native_names = Names::new(&broker.identity.settings.namespace);
    let is_ours = |group: &str| broker.format.names().owns(group) || native_names.owns(group);
    let (groups, mut services) = (broker.list_groups(None, GROUPS_TIMEOUT)?, Vec::new());
    for group in groups.groups().iter().filter(|group| !is_ours(group.name())) {
        let Some(service) = group.name().strip_prefix(&prefix) else { continue };
        if check_name("service name", service).is_err() || service.contains(".reply.") {
            continue;
        }
        let members = group.members().iter();
        let theirs = members.filter(|member| !member.client_id().starts_with(&member_name("")));
        services.push((service.into(), theirs.map(|member| member.id().into()).collect()));
    }
    Ok(services)
}

/// Asena's replicas read only the fleet's own topics.
fn add_asena_replicas(status: &mut ServiceStatus, replicas: Vec<String>) {
    if replicas.is_empty() {
        return;
    }
    for backlog in &mut status.backlogs {
        backlog.is_read |= backlog.source != INBOX && !backlog.source.starts_with(HAND_OVER);
    }
    status.replicas.extend(replicas);
}

fn read_all(broker: &Broker, place: &Place, mut visit: impl FnMut(&BorrowedMessage)) -> Result<()> {
    let topic = broker.format.topic(place);
    if broker.partitions(&topic)?.is_some() {
        let mut scan = Scan::of_letters(broker, &topic)?;
        let end = scan.end(broker)?;
        while let Some(message) = scan.next_before(end)? {
            visit(&message);
        }
    }
    Ok(())
}
