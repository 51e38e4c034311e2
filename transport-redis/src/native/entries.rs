//! Turning native entries, each a batch of messages, into deliveries.

use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::{
    Bytes, Envelope, MessageId, Result, SmolStr,
    transport::{DeadLetter, Delivery, Lane, Reply},
};

use crate::{
    clock::BrokerClock,
    consumer::{
        Arrival, Callers, DELIVERIES_AT_ONCE, EntryFormat, LeasedStream, Origin, PendingEntry,
    },
    names::Topic,
    wire::{self, Entry, Fields},
    writer::{Destination, Encoding},
};

pub(crate) struct NativeEntries {
    /// An entry that cannot be read goes to this lane, even if it is in a request stream.
    pub events: Lane,
}

#[async_trait]
impl EntryFormat for NativeEntries {
    fn deliver(
        &self,
        stream: &Arc<LeasedStream>,
        arrivals: &mut dyn Iterator<Item = Arrival>,
        clock: &BrokerClock,
    ) -> usize {
        let (mut deliveries, mut total) = (Vec::new(), 0);
        for arrival in arrivals {
            let (messages, reply_to) = match decode(stream, &arrival.entry, clock) {
                Ok(decoded) => decoded,
                Err(flaw) => {
                    total += 1;
                    // The earlier events go first, so that the entry keeps its place among them.
                    stream.lane.push(std::mem::take(&mut deliveries));
                    self.push_unreadable(stream, arrival, flaw);
                    continue;
                }
            };
            total += messages.len();
            let mut pending = PendingEntry::new(&arrival.entry, messages.len(), arrival.record);
            if let Some(address) = reply_to {
                let ids = messages.iter().map(|request| request.id.clone()).collect();
                pending.callers = Some(Box::new(Callers { address, ids }));
            }
            let mut record = pending.record.clone();
            let Some(first_tag) = stream.pending.insert(pending) else { continue };
            deliveries.reserve(messages.len());
            for (position, message) in messages.into_iter().enumerate() {
                if record.is_open(position) {
                    let mut delivery =
                        Delivery::new(message, stream.receipt(first_tag + position as u64));
                    delivery.takeovers = arrival.takeovers;
                    delivery.progress = record.progress.remove(&(position as u8)).map(Box::new);
                    deliveries.push(delivery);
                }
            }
            if deliveries.len() >= DELIVERIES_AT_ONCE {
                stream.lane.push(std::mem::take(&mut deliveries));
            }
        }
        stream.lane.push(deliveries);
        total
    }

    fn reply(&self, replica: SmolStr, _: &MessageId, _: &Reply) -> (Destination, Encoding) {
        (Destination::Replies(replica), Encoding::Batch)
    }

    async fn dead_letter(&self, _: Origin<'_>, letter: &DeadLetter) -> Result<Fields> {
        Ok(wire::encode_dead_letter(letter))
    }
}

impl NativeEntries {
    /// Delivers a stand-in for an entry that is damaged, or that only a later release can read.
    fn push_unreadable(&self, stream: &Arc<LeasedStream>, arrival: Arrival, flaw: String) {
        let Arrival { entry, takeovers, record } = arrival;
        let is_newer = flaw == wire::NEWER_FORMAT;
        // A newer replica's record is about messages that this one cannot tell apart.
        let pending = PendingEntry::new(&entry, 1, if is_newer { None } else { record });
        let is_open = pending.open > 0;
        let Some(tag) = stream.pending.insert(pending) else { return };
        if !is_open {
            return;
        }
        let mut stand_in = wire::undecodable(&entry, entry.message_id(stream.key()));
        let is_shard = !stream.source.stream_keys().contains(&stream.key());
        if is_newer && is_shard {
            // Its events have keys that we cannot read, and any later event may share one.
            stand_in.key = Some(Bytes::new());
        }
        let mut delivery = Delivery::new(stand_in, stream.receipt(tag));
        delivery.takeovers = takeovers;
        delivery.newer_format = is_newer;
        if !is_newer {
            delivery.defect = Some(flaw.into());
        }
        self.events.push(vec![delivery]);
    }
}

/// The entry's messages, and for requests the replica to answer.
fn decode(
    stream: &LeasedStream,
    entry: &Entry,
    clock: &BrokerClock,
) -> Result<(Vec<Envelope>, Option<SmolStr>), String> {
    let Some(topic) = &stream.source.topic else {
        let (requests, reply_to) = wire::decode_requests(entry, clock.now())?;
        return Ok((requests, Some(reply_to)));
    };
    let mut events = wire::decode_events(entry, stream.key())?;
    match topic {
        // An entry that another program wrote does not name its target.
        Topic::Inbox(service) => {
            events.iter_mut().for_each(|event| event.target = Some(service.clone()))
        }
        Topic::Segment(segment) => {
            // A misplaced event would reach only some of its subscribers, and the others would never know.
            if let Some(misplaced) =
                events.iter().find(|event| event.subject.first_segment() != segment)
            {
                return Err(format!(
                    "{} does not belong in the stream of {segment}",
                    misplaced.subject
                ));
            }
        }
        Topic::HandOver(..) | Topic::AllEvents => {}
    }
    Ok((events, None))
}
