//! Asena's format: a topic for all events, one for each request subject, one for all replies and one
//! for all dead letters. The topics that only Postroad reads stay in the native format.

use std::time::Duration;

use bytes::Bytes;
use postroad_compat::asena;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, Identity, Reply},
};
use rdkafka::{Message, message::BorrowedMessage};

use crate::{
    names::is_topic_name,
    wire::{Call, Content, Incoming, Record, ReplyAddress, headers, position},
};

const ID: &str = "mid";
const ORIGIN_TOPIC: &str = "origin_stream";
const ORIGIN_SERVICE: &str = "origin_group";
const ORIGIN_OFFSET: &str = "origin_offset";
/// The attempt that was refused, so one more than there were.
const DELIVERIES: &str = "delivery_count";
const FAILED_AT: &str = "dlq_ts";
const ERROR: &str = "error";
const HANDLER: &str = "postroad-handler";
/// On the letter of an external record, whose headers are all the user's.
const EXTERNAL: &str = "postroad-external";
const KEY: &str = "postroad-key";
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

/// The format of an Asena fleet, for a service that joins it.
///
/// ```
/// use postroad_kafka::{Dialect, KafkaTransport};
///
/// let fleet = KafkaTransport::new("kafka://localhost")?.dialect(Dialect::asena().prefix("shop"));
/// # Ok::<(), postroad_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Dialect {
    pub(crate) prefix: String,
    pub(crate) in_order: bool,
}

impl Dialect {
    /// Asena's Kafka transport.
    pub fn asena() -> Self {
        Self { prefix: "asena.ms".into(), in_order: true }
    }

    /// The fleet's `topicPrefix`. Default: `asena.ms`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Whether the events of a fleet with one event partition are handled one at a time, in their
    /// order, as Asena handles them. With more partitions a fleet has no order. Default: true.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order, ..self }
    }
}

pub(crate) struct Asena {
    /// Ends in a dot.
    prefix: String,
    service: SmolStr,
    call_timeout: Duration,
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
pub(crate) fn own_id(message: &BorrowedMessage<'_>) -> Option<MessageId> {
    text(message, ID).filter(|id| !id.is_empty()).map(MessageId::from)
}

impl Asena {
    pub fn new(dialect: &Dialect, identity: &Identity) -> Self {
        Self {
            prefix: format!("{}.", dialect.prefix),
            service: identity.service.clone(),
            call_timeout: identity.settings.call_timeout,
        }
    }

    /// Whether `topic` is one of the fleet's own.
    pub fn owns(&self, topic: &str) -> bool {
        let name = topic.strip_prefix(&self.prefix);
        name.is_some_and(|name| matches!(name, "evt" | "dlq" | "reply") || name.starts_with("req."))
    }

    /// An event, or with `reply_to` a request.
    pub fn write(&self, message: &Envelope, reply_to: Option<&str>) -> Result<Record> {
        let asena::Encoded { payload, fields } = asena::write(message, reply_to)?;
        let payload = Some(Bytes::copy_from_slice(payload.as_bytes()));
        let mut record = Record { payload, ..Record::default() };
        for (name, value) in fields.into_iter().chain([(ID, message.id.to_string())]) {
            record.put(name, Some(value.as_bytes()));
        }
        Ok(record)
    }

    pub fn check_request_subject(&self, subject: &Subject) -> Result<()> {
        if is_topic_name(&format!("{}req.{subject}", self.prefix)) {
            return Ok(());
        }
        let why = format_args!(
            "in Asena {subject} names a topic, so it may hold only A-Z, a-z, 0-9, `.`, `_` and `-`"
        );
        Err(Error::new(ErrorKind::InvalidSubject, why))
    }

    pub fn reply(id: &MessageId, reply: &Reply) -> Record {
        Record { payload: Some(asena::write_reply(id, reply).into()), ..Record::default() }
    }

    pub fn read_reply(body: &Bytes) -> Option<(MessageId, Reply)> {
        asena::read_reply(body).ok()
    }

    fn envelope(message: &BorrowedMessage<'_>, id: MessageId) -> Result<Envelope, String> {
        let payload = message.payload().map(Bytes::copy_from_slice);
        asena::read(|name| text(message, name), id, stored_at(message), payload)
    }

    pub fn read(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming {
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
        Ok(Some(Box::new(Call { reply_to, expires_at: None })))
    }

    /// `origin` is the topic, partition and offset at which the event was read.
    pub fn dead_letter(&self, origin: &str, letter: &DeadLetter, is_external: bool) -> Record {
        let event = &letter.envelope;
        let mut bare = event.clone();
        bare.payload = Some(postroad_compat::NULL);
        bare.target = None;
        let enveloped =
            self.write(&bare, None).ok().filter(|_| !is_external && !event.is_undecodable());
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
        letter.handler.as_ref().inspect(|handler| note(HANDLER, handler));
        if is_plain {
            note(EXTERNAL, &format!("{} {}", event.subject, event.id));
            event.key.as_ref().inspect(|key| record.put(KEY, Some(key)));
            // After the notes, since a reader takes a name's first value.
            event.headers.iter().for_each(|(name, value)| record.put(name, value));
        }
        record
    }

    pub fn is_letter_of(service: &str, message: &BorrowedMessage<'_>) -> bool {
        text(message, ORIGIN_SERVICE) == Some(service)
    }

    pub fn read_dead_letter(&self, message: &BorrowedMessage<'_>) -> DeadLetter {
        let origin = || text(message, ORIGIN_OFFSET).map(MessageId::from);
        let id = own_id(message).or_else(origin).unwrap_or_else(|| position(message));
        let is_ours = text(message, ERROR).is_some() && bytes(message, ID).is_some();
        let theirs = text(message, ORIGIN_TOPIC).filter(|topic| !self.owns(topic));
        let envelope = match text(message, EXTERNAL).and_then(|note| note.split_once(' ')) {
            Some((subject, id)) => external(message, subject, id.into()),
            None => match theirs.filter(|_| !is_ours) {
                Some(topic) => external(message, topic, id.clone()),
                None => Self::envelope(message, id.clone()).ok(),
            },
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
