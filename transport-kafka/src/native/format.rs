//! The native topics and records.

use std::ops::Range;

use bytes::Bytes;
use postroad_core::{
    Envelope, MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, HeaderFormat, Reply, stable_hash},
};
use rdkafka::{Message, message::BorrowedMessage};

use crate::{
    external::{self, Externals},
    format::Format,
    names::{Names, Place},
    record::{Call, Content, Incoming, Record, ReplyAddress, headers, key_and_payload, position},
};

const FORMAT: HeaderFormat = HeaderFormat::Binary;
/// When a request was sent, by the caller's estimate of the broker's clock.
const SENT_AT: &str = "postroad-sent-at";

pub(crate) struct NativeFormat {
    pub names: Names,
    pub externals: Externals,
}

/// The record of an event for one of the namespace's own topics.
pub(crate) fn event_record(event: Envelope) -> Record {
    let mut record = Record::default();
    FORMAT.write_event(&event, |name, value| record.put(name, value));
    Record { key: event.key, payload: event.payload, ..record }
}

impl Format for NativeFormat {
    fn names(&self) -> &Names {
        &self.names
    }

    fn externals(&self) -> &Externals {
        &self.externals
    }

    fn topic(&self, place: &Place) -> SmolStr {
        self.names.native_topic(place)
    }

    fn owns(&self, topic: &str) -> bool {
        self.names.owns(topic)
    }

    fn event_place(&self, first_segment: Option<&str>) -> Option<Place> {
        first_segment.map(|segment| Place::Events(segment.into()))
    }

    fn dead_letter_place(&self, service: &str) -> Place {
        Place::DeadLetters(service.into())
    }

    fn service_group(&self, service: &str) -> String {
        self.names.native_service_group(service)
    }

    fn explain_group_conflict(&self, group: &str) -> String {
        format!("could not join the group {group}: its members use another protocol or assignor")
    }

    fn is_serial(&self, _: &Place, _: i32) -> bool {
        false
    }

    fn has_topic_per_subject(&self) -> bool {
        false
    }

    fn reads_earlier_requests(&self) -> bool {
        true
    }

    fn reply_partitions(&self, own: i32, _: i32) -> Range<i32> {
        own..own + 1
    }

    fn check_request_subject(&self, _: &Subject) -> Result<()> {
        Ok(())
    }

    fn event(&self, event: Envelope) -> Result<(Place, Record)> {
        if let Some(service) = &event.target {
            return Ok((Place::Inbox(service.clone()), event_record(event)));
        }
        Ok(match self.externals.find(&event.subject) {
            Some(topic) => (Place::External(topic.name.as_str().into()), topic.record(event)),
            None => (Place::Events(event.subject.first_segment().into()), event_record(event)),
        })
    }

    fn request(
        &self,
        request: Envelope,
        reply_to: &ReplyAddress,
        now: Option<i64>,
    ) -> Result<Record> {
        let mut record = Record::default();
        let address = format!("{}:{}", reply_to.topic, reply_to.partition);
        FORMAT.write_request(&request, &address, |name, value| record.put(name, value));
        if let Some(now) = now {
            record.put(SENT_AT, Some(now.to_string().as_bytes()));
        }
        let subject = Some(request.subject);
        Ok(Record { key: request.key, payload: request.payload, subject, ..record })
    }

    fn reply(&self, id: &MessageId, reply: Reply) -> Record {
        let mut record = Record::default();
        let body = FORMAT.write_reply(id, reply, |name, value| record.put(name, value));
        Record { payload: Some(body), ..record }
    }

    /// The key holds `origin`. An event that is delivered again thus replaces its earlier letter. A
    /// replay that fails gets a new key, so deleting the letter that was replayed does not delete it.
    fn dead_letter(&self, origin: &str, letter: &DeadLetter) -> Record {
        let handler = letter.handler.as_deref().unwrap_or_default();
        let hash = stable_hash(format!("{} {handler}", letter.envelope.id).as_bytes());
        let body = letter.envelope.body().clone();
        let mut record = Record::entry(format!("{origin}:{hash:016x}"), Some(body));
        HeaderFormat::write_key_and_null(&letter.envelope, |name, value| record.put(name, value));
        FORMAT.write_dead_letter(letter, |name, value| record.put(name, value));
        record
    }

    fn read(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming {
        if let Content::External(subject) = content {
            return Incoming::new(external::read(subject, message), message);
        }
        let (key, payload) = key_and_payload(message);
        let decoded = FORMAT.read(headers(message), key, payload, || position(message));
        let mut incoming = Incoming {
            defect: decoded.defect,
            newer_format: decoded.newer_format,
            ..Incoming::new(decoded.envelope, message)
        };
        if !content.is_requests() || incoming.defect.is_some() {
            return incoming;
        }
        if let Content::Requests(subject) = content
            && incoming.envelope.subject != *subject
        {
            incoming.defect = Some(format!("it was sent to the topic of {subject}").into());
            return incoming;
        }
        match decoded.reply_to.and_then(|address| self.reply_address(&address)) {
            None => incoming.defect = Some("it has no reply address within the namespace".into()),
            Some(reply_to) => {
                let expires_at = decoded.timeout.zip(sent_at(message)).map(|(timeout, sent)| {
                    sent.saturating_add(timeout.as_millis().try_into().unwrap_or(i64::MAX))
                });
                let may_have_run = headers(message).any(|(name, _)| name == Call::MAY_HAVE_RUN);
                incoming.call = Some(Box::new(Call { reply_to, expires_at, may_have_run }));
            }
        }
        incoming
    }

    fn read_reply(&self, message: &BorrowedMessage<'_>) -> Option<(MessageId, Reply)> {
        let body = Bytes::copy_from_slice(message.payload().unwrap_or_default());
        FORMAT.read_reply(headers(message), body)
    }

    fn read_dead_letter(&self, message: &BorrowedMessage<'_>) -> DeadLetter {
        let body = message.payload().map(Bytes::copy_from_slice);
        FORMAT.read_dead_letter(headers(message), None, body, || position(message))
    }
}

impl NativeFormat {
    fn reply_address(&self, address: &str) -> Option<ReplyAddress> {
        let (topic, partition) = address.rsplit_once(':')?;
        let partition = partition.parse::<u16>().ok()?.into();
        self.names.is_replies(topic).then(|| ReplyAddress { topic: topic.into(), partition })
    }
}

/// When a request was sent, by the broker's clock. Its append time alone would miss how long it
/// waited in its producer, as it does during an outage.
fn sent_at(message: &BorrowedMessage<'_>) -> Option<i64> {
    let estimate = headers(message).find(|(name, _)| *name == SENT_AT);
    let estimate = estimate.and_then(|(_, value)| str::from_utf8(value?).ok()?.parse().ok());
    estimate.into_iter().chain(message.timestamp().to_millis()).min()
}
