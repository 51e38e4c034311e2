//! The operations' view of an Asena fleet: its services, and the dead letters that they share.
//!
//! Asena's topic of letters has no keys, so none can be deleted. A service's own compacted topic
//! lists those that were replayed or purged.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use foldhash::HashSet;
use postroad_core::{Envelope, Error, ErrorKind, Result, SmolStr, check_name};
use rdkafka::{
    Message,
    consumer::Consumer as _,
    groups::{GroupInfo, GroupList},
    message::BorrowedMessage,
};

use crate::{
    broker::Broker,
    client::{LOOKUP_TIMEOUT, failed_to, look_up, member_name},
    dialect::Asena,
    names::{Names, Place},
    scan::Scan,
    wire::Record,
};

/// How Asena's client, kafkajs, shares partitions.
const ASSIGNOR: &str = "RoundRobinAssigner";

fn groups(broker: &Broker, only: Option<&str>) -> Result<GroupList> {
    look_up(|_| {
        let groups = broker.lookup().fetch_group_list(only, LOOKUP_TIMEOUT * 3);
        groups.map_err(|why| failed_to("list Kafka's groups", why))
    })
}

/// Each service that has a group, with the ids of those of its members that are not Postroad's.
pub(crate) fn services(broker: &Broker) -> Result<Vec<(SmolStr, Vec<String>)>> {
    if broker.wire.asena.is_none() {
        return Ok(Vec::new());
    }
    let groups = groups(broker, None)?;
    let prefix = broker.wire.names.service_group("");
    // The namespace may be the fleet's prefix too.
    let ours = [&broker.wire.names, &Names::new(&broker.identity.settings.namespace)];
    let groups = groups.groups().iter().filter(|group| !ours.iter().any(|n| n.owns(group.name())));
    let services = groups.filter_map(|group| {
        let service = group.name().strip_prefix(&prefix)?;
        check_name("service name", service).ok().filter(|()| !service.contains(".reply."))?;
        // rdkafka cannot list the members of a group that has none.
        let members = if matches!(group.state(), "Empty" | "Dead") { &[] } else { group.members() };
        let theirs =
            members.iter().filter(|member| !member.client_id().starts_with(&member_name("")));
        Some((service.into(), theirs.map(|member| member.id().into()).collect()))
    });
    Ok(services.collect())
}

/// The time tells a letter from one at the same offset of a topic that was made anew.
pub(crate) fn position(letter: &BorrowedMessage<'_>) -> String {
    format!("{}@{}", letter.offset(), letter.timestamp().to_millis().unwrap_or_default())
}

pub(crate) fn removal(position: &str) -> Record {
    Record::entry(position.to_owned(), Some(Bytes::from_static(b"removed")))
}

/// The offsets of the service's letters that were not removed, in order.
pub(crate) fn live_letters(broker: &Broker, service: &str) -> Result<Vec<i64>> {
    let (mut removed, mut live) = (HashSet::default(), Vec::new());
    read_all(broker, &Place::DeadLetters(service.into()), |removal| {
        removed.extend(removal.key().map(Vec::from));
    })?;
    read_all(broker, &Place::FleetLetters, |letter| {
        if Asena::is_letter_of(service, letter) && !removed.contains(position(letter).as_bytes()) {
            live.push(letter.offset());
        }
    })?;
    Ok(live)
}

fn read_all(broker: &Broker, place: &Place, mut visit: impl FnMut(&BorrowedMessage)) -> Result<()> {
    let topic = broker.wire.names.topic(place);
    if broker.partitions(&topic)?.is_some() {
        let mut scan = Scan::of_letters(broker, &topic)?;
        let end = scan.end(broker)?;
        while let Some(message) = scan.next_before(end)? {
            visit(&message);
        }
    }
    Ok(())
}

/// Sends dead letters' events to the inboxes that only Postroad's replicas read.
#[derive(Default)]
pub(crate) struct Replayer {
    /// The service that was last looked at, whether it has moved, and when: one look serves a batch.
    last_look: tokio::sync::Mutex<Option<(SmolStr, bool, Instant)>>,
}

impl Replayer {
    pub async fn replay(
        &self,
        broker: &Arc<Broker>,
        service: &SmolStr,
        event: &Envelope,
    ) -> Result<()> {
        if self.has_moved(broker, service).await? {
            let inbox = Place::Inbox(service.clone());
            return broker.write(inbox, broker.wire.enveloped(event.clone())).await.map(drop);
        }
        let why = format_args!(
            "{service} runs on Asena, which cannot send an event to one service alone: emit it \
             again for all, or replay it once the service has moved"
        );
        Err(Error::new(ErrorKind::Unsupported, why))
    }

    async fn has_moved(&self, broker: &Arc<Broker>, service: &SmolStr) -> Result<bool> {
        let mut last = self.last_look.lock().await;
        match &*last {
            Some((own, moved, at)) if own == service && at.elapsed() < LOOKUP_TIMEOUT => Ok(*moved),
            _ => {
                let asked = service.clone();
                let moved = broker.unblock(move |broker| has_moved(broker, asked)).await?;
                Ok(last.insert((service.clone(), moved, Instant::now())).1)
            }
        }
    }
}

/// An inbox alone does not say so, since a start that failed or was rolled back leaves one.
fn has_moved(broker: &Broker, service: SmolStr) -> Result<bool> {
    let names = &broker.wire.names;
    let found = groups(broker, Some(&names.service_group(&service)))?;
    let is_asenas = |group: &GroupInfo| group.state() == "Stable" && group.protocol() == ASSIGNOR;
    Ok(!found.groups().iter().any(is_asenas)
        && broker.partitions(&names.topic(&Place::Inbox(service)))?.is_some())
}
