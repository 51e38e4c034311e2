//! Dead letters and status in the native format.

use std::{hash::BuildHasher, sync::Arc};

use async_trait::async_trait;
use foldhash::{HashMap, quality::RandomState};
use postroad_core::{Envelope, Result, SmolStr, transport::ServiceStatus};
use rdkafka::{Message, message::BorrowedMessage};

use crate::{
    broker::{Broker, Listing},
    format_operations::FormatOperations,
    names::Place,
    record::{Content, Record},
    registry::Routes,
    scan::{Scan, peek},
    status::describe,
};

pub(crate) struct NativeOperations;

#[async_trait]
impl FormatOperations for NativeOperations {
    /// Adds the services that have never listened, and for which events wait.
    fn complete_status(
        &self,
        broker: &Broker,
        only: Option<&str>,
        topics: &Listing,
        statuses: &mut Vec<ServiceStatus>,
    ) -> Result<()> {
        let format = &broker.format;
        let only = only.map(|service| format.topic(&Place::Inbox(service.into())));
        for (topic, &partitions) in topics {
            let Some(routes) = format.names().routes_beside(topic) else { continue };
            let is_asked = only.as_ref().is_none_or(|only| only == topic);
            if is_asked
                && !topics.contains_key(&routes)
                && let Some(service) = target_of_inbox(broker, topic, partitions)?
            {
                statuses.push(describe(broker, self, &service, &Routes::default(), topics)?);
            }
        }
        Ok(())
    }

    fn is_unknown_target(&self, broker: &Broker, service: &SmolStr) -> Result<bool> {
        let format = &broker.format;
        Ok(broker.partitions(&format.topic(&Place::Routes(service.clone())))?.is_none()
            && broker.partitions(&format.topic(&Place::Inbox(service.clone())))?.is_some())
    }

    /// A letter is live if it is the last record of its key, and not a tombstone.
    fn live_letters(&self, broker: &Broker, service: &str) -> Result<Vec<i64>> {
        let topic = &broker.format.topic(&Place::DeadLetters(service.into()));
        if broker.partitions(topic)?.is_none() {
            return Ok(Vec::new());
        }
        // Two hashes stand for a key, in a fraction of its memory.
        let hashers = [RandomState::default(), RandomState::default()];
        let mut latest = HashMap::default();
        let mut scan = Scan::of_letters(broker, topic)?;
        let end = scan.end(broker)?;
        while let Some(message) = scan.next_before(end)? {
            let key = hashers.each_ref().map(|hasher| hasher.hash_one(message.key()));
            match message.payload() {
                Some(_) => latest.insert(key, message.offset()),
                None => latest.remove(&key),
            };
        }
        let mut offsets: Vec<_> = latest.into_values().collect();
        offsets.sort_unstable();
        Ok(offsets)
    }

    fn letter_position(&self, letter: &BorrowedMessage<'_>) -> String {
        String::from_utf8_lossy(letter.key().unwrap_or_default()).into()
    }

    fn letter_removal(&self, position: &str) -> Record {
        Record::entry(position.to_owned(), None)
    }

    async fn replay(&self, _: &Arc<Broker>, _: &Envelope) -> Result<bool> {
        Ok(false)
    }
}

/// The service that an inbox belongs to, if it holds an event. The topic's name may not spell the
/// service's name in full, but each event names its target.
fn target_of_inbox(broker: &Broker, topic: &SmolStr, partitions: i32) -> Result<Option<SmolStr>> {
    let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
    let logs = broker.bounds(&ids)?;
    let first = ids.iter().zip(logs).find(|(_, log)| !log.is_empty());
    let first = Vec::from_iter(first.map(|(id, log)| (id, log.start)));
    let targets = peek(broker, &first, |record| {
        broker.format.read(&Content::Events, record).envelope.target
    })?;
    Ok(targets.into_iter().flatten().flatten().next())
}
