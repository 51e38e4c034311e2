//! Asena's format: a topic for all events, one for each request subject, one for all replies and one
//! for all dead letters. The topics that only Postroad reads stay in the native format.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use postroad_compat::asena;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, Identity, Reply},
};
use rdkafka::{Message, message::BorrowedMessage};

use crate::{
    Dialect,
    external::Externals,
    format::Format,
    names::{Names, Place, is_topic_name},
    native::NativeFormat,
    record::{Call, Content, Incoming, Record, ReplyAddress, headers, position},
};

/// The fleet has one topic for the events of every first segment.
const ALL_EVENTS: Place = Place::Events(SmolStr::new_static("(fleet)"));

const ID: &str = "mid";
const ORIGIN_TOPIC: &str = "origin_stream";
const ORIGIN_SERVICE: &str = "origin_group";
const ORIGIN_OFFSET: &str = "origin_offset";
/// Asena counts the delivery that it refused to run, so this is one more than the attempts.
const DELIVERIES: &str = "delivery_count";
const FAILED_AT: &str = "dlq_ts";
const ERROR: &str = "error";
const HANDLER: &str = "postroad-handler";
/// Marks the letter of an external record, and holds its subject and id.
const EXTERNAL: &str = "postroad-external";
const KEY: &str = "postroad-key";
/// The headers that a letter has beside those of its event.
const NOTES: [&str; 9] = [
    ORIGIN_TOPIC,
    ORIGIN_SERVICE,
    ORIGIN_OFFSET,
    DELIVERIES,
    FAILED_AT,
    ERROR,
    HANDLER,
    EXTERNAL,
    KEY,
];

pub(crate) struct AsenaFormat {
    /// The fleet's prefix and a dot.
    prefix: String,
    in_order: bool,
    service: SmolStr,
    call_timeout: Duration,
    /// For the topics that only Postroad reads.
    native: NativeFormat,
}

/// The first value of a header, as Asena reads it.
fn bytes<'a>(message: &'a BorrowedMessage<'_>, name: &str) -> Option<&'a [u8]> {
    headers(message).find(|(own, _)| *own == name)?.1
}

fn text<'a>(message: &'a BorrowedMessage<'_>, name: &str) -> Option<&'a str> {
    str::from_utf8(bytes(message, name)?).ok()
}

fn stored_at(message: &BorrowedMessage<'_>) -> u64 {
    let millis = message.timestamp().to_millis().and_then(|millis| millis.try_into().ok());
    millis.unwrap_or_else(Envelope::now)
}

/// The id in a record, if its sender gave it one.
fn own_id(message: &BorrowedMessage<'_>) -> Option<MessageId> {
    text(message, ID).filter(|id| !id.is_empty()).map(MessageId::from)
}

/// Whether a record in the fleet's topic of dead letters belongs to `service`.
pub(super) fn is_letter_of(service: &str, message: &BorrowedMessage<'_>) -> bool {
    text(message, ORIGIN_SERVICE) == Some(service)
}

impl AsenaFormat {
    pub fn new(dialect: &Dialect, identity: &Identity, externals: Externals) -> Self {
        // Postroad's own topics are kept apart from a native app's, and from those of another fleet.
        let names = Names::nested(&[&identity.settings.namespace, "asena", &dialect.prefix]);
        Self {
            prefix: format!("{}.", dialect.prefix),
            in_order: dialect.in_order,
            service: identity.service.clone(),
            call_timeout: identity.settings.call_timeout,
            native: NativeFormat { names, externals },
        }
    }

    fn is_fleet_topic(&self, topic: &str) -> bool {
        let name = topic.strip_prefix(&self.prefix);
        name.is_some_and(|name| matches!(name, "evt" | "dlq" | "reply") || name.starts_with("req."))
    }

    /// The record of an event, or of a request if there is a `reply_to`.
    fn write(&self, message: &Envelope, reply_to: Option<&str>) -> Result<Record> {
        let asena::Encoded { payload, fields } = asena::write(message, reply_to)?;
        let payload = Some(Bytes::copy_from_slice(payload.as_bytes()));
        let mut record = Record { payload, ..Record::default() };
        for (name, value) in fields.into_iter().chain([(ID, message.id.to_string())]) {
            record.put(name, Some(value.as_bytes()));
        }
        Ok(record)
    }

    fn envelope(message: &BorrowedMessage<'_>, id: MessageId) -> Result<Envelope, String> {
        let payload = message.payload().map(Bytes::copy_from_slice);
        asena::read(|name| text(message, name), id, stored_at(message), payload)
    }

    fn read_fleet_record(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming {
        let id = || own_id(message).unwrap_or_else(|| position(message));
        let read = Self::envelope(message, id()).and_then(|mut envelope| {
            let call = match content {
                Content::Requests(subject) => self.read_call(subject, message, &mut envelope)?,
                _ => None,
            };
            Ok(Incoming { call, ..Incoming::new(envelope, message) })
        });
        read.unwrap_or_else(|flaw| {
            let bytes = Bytes::copy_from_slice(message.payload().unwrap_or_default());
            let mut envelope = Envelope::undecodable(id(), bytes);
            for (name, value) in headers(message) {
                envelope.headers.append(name, value);
            }
            Incoming { defect: Some(flaw.into()), ..Incoming::new(envelope, message) }
        })
    }

    fn read_call(
        &self,
        subject: &Subject,
        message: &BorrowedMessage<'_>,
        request: &mut Envelope,
    ) -> Result<Option<Box<Call>>, String> {
        if request.subject != *subject {
            return Err(format!("{} was sent to the topic of {subject}", request.subject));
        }
        asena::read_call(|name| text(message, name), self.call_timeout, request);
        let Some(topic) = text(message, "r").filter(|topic| !topic.is_empty()) else {
            return Ok(None);
        };
        let rest = topic.strip_prefix(&self.prefix).and_then(|name| name.strip_prefix("reply"));
        if !rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || !is_topic_name(topic)
        {
            return Err(format!("its reply address is not {0}reply or {0}reply.NAME", self.prefix));
        }
        // Every caller reads every partition, and each topic has this one.
        let reply_to = ReplyAddress { topic: topic.into(), partition: 0 };
        Ok(Some(Box::new(Call { reply_to, expires_at: None, may_have_run: false })))
    }
}

impl Format for AsenaFormat {
    fn names(&self) -> &Names {
        self.native.names()
    }

    fn externals(&self) -> &Externals {
        self.native.externals()
    }

    fn topic(&self, place: &Place) -> SmolStr {
        let prefix = &self.prefix;
        match place {
            Place::Events(_) => format!("{prefix}evt").into(),
            Place::Requests(subject, _) | Place::ExistingRequests(subject, _) => {
                format!("{prefix}req.{subject}").into()
            }
            Place::Replies(_) => format!("{prefix}reply").into(),
            Place::SharedDeadLetters => format!("{prefix}dlq").into(),
            _ => self.native.topic(place),
        }
    }

    fn owns(&self, topic: &str) -> bool {
        self.is_fleet_topic(topic) || self.native.owns(topic)
    }

    fn event_place(&self, _: Option<&str>) -> Option<Place> {
        Some(ALL_EVENTS)
    }

    fn dead_letter_place(&self, _: &str) -> Place {
        Place::SharedDeadLetters
    }

    fn service_group(&self, service: &str) -> String {
        format!("{}{service}", self.prefix)
    }

    fn explain_group_conflict(&self, group: &str) -> String {
        format!(
            "Asena replicas are in the group {group}, and Kafka cannot mix their client with ours: \
             stop them first, or use another service name"
        )
    }

    fn is_serial(&self, place: &Place, partitions: i32) -> bool {
        self.in_order && partitions == 1 && matches!(place, Place::Events(_))
    }

    fn has_topic_per_subject(&self) -> bool {
        true
    }

    /// The service's Asena replicas may already have answered them.
    fn reads_earlier_requests(&self) -> bool {
        false
    }

    /// Asena's responders write to any partition.
    fn reply_partitions(&self, _: i32, count: i32) -> Range<i32> {
        0..count
    }

    fn check_request_subject(&self, subject: &Subject) -> Result<()> {
        if is_topic_name(&format!("{}req.{subject}", self.prefix)) {
            return Ok(());
        }
        let why = format_args!(
            "in Asena {subject} names a topic, so it may hold only A-Z, a-z, 0-9, `.`, `_` and `-`"
        );
        Err(Error::new(ErrorKind::InvalidSubject, why))
    }

    fn event(&self, event: Envelope) -> Result<(Place, Record)> {
        if event.target.is_none() && self.externals().contains(&event.subject) {
            return self.native.event(event);
        }
        Ok((ALL_EVENTS, self.write(&event, None)?))
    }

    fn request(
        &self,
        request: Envelope,
        reply_to: &ReplyAddress,
        _: Option<i64>,
    ) -> Result<Record> {
        self.write(&request, Some(&reply_to.topic))
    }

    fn reply(&self, id: &MessageId, reply: Reply) -> Record {
        Record { payload: Some(asena::write_reply(id, &reply).into()), ..Record::default() }
    }

    fn dead_letter(&self, origin: &str, letter: &DeadLetter) -> Record {
        let event = &letter.envelope;
        let mut bare = event.clone();
        bare.payload = Some(postroad_compat::NULL);
        bare.target = None;
        let has_envelope = !self.externals().contains(&event.subject) && !event.is_undecodable();
        let enveloped = if has_envelope { self.write(&bare, None).ok() } else { None };
        let is_plain = enveloped.is_none();
        let mut record = Record { payload: event.payload.clone(), ..enveloped.unwrap_or_default() };
        let topic = origin.split(':').next().unwrap_or_default();
        let mut note = |name, value: &str| record.put(name, Some(value.as_bytes()));
        note(ORIGIN_TOPIC, topic);
        note(ORIGIN_SERVICE, &self.service);
        note(ORIGIN_OFFSET, origin);
        note(DELIVERIES, &letter.attempts.saturating_add(1).to_string());
        note(FAILED_AT, &letter.failed_at.to_string());
        note(ERROR, &letter.error);
        if let Some(handler) = &letter.handler {
            note(HANDLER, handler);
        }
        if is_plain {
            note(EXTERNAL, &format!("{} {}", event.subject, event.id));
            if let Some(key) = &event.key {
                record.put(KEY, Some(key));
            }
            // The event's own headers go after the notes, since a reader takes a name's first value.
            event.headers.iter().for_each(|(name, value)| record.put(name, value));
        }
        record
    }

    fn read(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming {
        if self.is_fleet_topic(message.topic()) {
            return self.read_fleet_record(content, message);
        }
        let mut incoming = self.native.read(content, message);
        if matches!(content, Content::External(_))
            && let Some(id) = own_id(message)
        {
            incoming.envelope.id = id;
        }
        incoming
    }

    fn read_reply(&self, message: &BorrowedMessage<'_>) -> Option<(MessageId, Reply)> {
        asena::read_reply(&Bytes::copy_from_slice(message.payload().unwrap_or_default())).ok()
    }

    fn read_dead_letter(&self, message: &BorrowedMessage<'_>) -> DeadLetter {
        let origin = || text(message, ORIGIN_OFFSET).map(MessageId::from);
        let id = own_id(message).or_else(origin).unwrap_or_else(|| position(message));
        let is_ours = text(message, ERROR).is_some() && bytes(message, ID).is_some();
        let external_topic =
            text(message, ORIGIN_TOPIC).filter(|topic| !self.is_fleet_topic(topic));
        let external_note = text(message, EXTERNAL).and_then(|note| note.split_once(' '));
        let envelope = match (external_note, external_topic) {
            (Some((subject, id)), _) => external(message, subject, id.into()),
            (None, Some(topic)) if !is_ours => external(message, topic, id.clone()),
            (None, _) => Self::envelope(message, id.clone()).ok(),
        };
        let body = || Bytes::copy_from_slice(message.payload().unwrap_or_default());
        let number = |name| text(message, name).and_then(postroad_compat::millis);
        let event = envelope.unwrap_or_else(|| Envelope::undecodable(id, body()));
        let error = text(message, ERROR).unwrap_or("Asena does not record the error");
        let mut letter = DeadLetter::new(event, error);
        letter.handler = text(message, HANDLER).map(SmolStr::new);
        letter.attempts = number(DELIVERIES).map_or(0, |count| count.saturating_sub(1) as u32);
        letter.failed_at = number(FAILED_AT).unwrap_or_else(|| stored_at(message));
        letter
    }
}

/// The event in the letter of an external record.
fn external(message: &BorrowedMessage<'_>, subject: &str, id: MessageId) -> Option<Envelope> {
    let payload = message.payload().map(Bytes::copy_from_slice);
    let subject = Subject::new(subject).ok()?;
    let mut event =
        Envelope::received(id, subject, SmolStr::default(), stored_at(message), payload);
    event.key = bytes(message, KEY).map(Bytes::copy_from_slice);
    let mut notes = Vec::from(NOTES);
    for (name, value) in headers(message) {
        match notes.iter().position(|note| *note == name) {
            Some(first) => drop(notes.swap_remove(first)),
            None => event.headers.append(name, value),
        }
    }
    Some(event)
}
