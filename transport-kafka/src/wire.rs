//! The wire format: where a message goes, how it becomes a record and back, and the reply route.
//!
//! With [`Names`] this is all that a [dialect](crate::dialect) replaces.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use postroad_core::{
    Envelope, Error, ErrorKind, Headers, MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, HeaderFormat, Identity, RawHeader, Reply},
};
use rdkafka::{
    Message,
    message::{BorrowedHeaders, BorrowedMessage, Header, Headers as _, OwnedHeaders},
};

use crate::{
    chunks,
    config::{Config, ExternalTopic, invalid},
    dialect::{self, Asena},
    names::{Names, Place, stable_hash},
};

const FORMAT: HeaderFormat = HeaderFormat::Binary;
/// When a request was sent, by the caller's estimate of the broker's clock.
const SENT_AT: &str = "postroad-sent-at";

/// A record to write.
#[derive(Clone, Default)]
pub(crate) struct Record {
    pub key: Option<Bytes>,
    pub payload: Option<Bytes>,
    pub headers: Option<OwnedHeaders>,
    /// `None` leaves the choice to the key, or without one to the writer.
    pub partition: Option<i32>,
}

impl Record {
    /// Sets a key of a compacted topic, or with `None` deletes it.
    pub fn entry(key: impl Into<Bytes>, value: Option<Bytes>) -> Self {
        Self { key: Some(key.into()), payload: value, headers: None, partition: Some(0) }
    }

    pub fn copy_of(message: &BorrowedMessage<'_>) -> Self {
        let (key, payload) = key_and_payload(message);
        let partition = Some(message.partition()).filter(|&partition| partition >= 0);
        Self { key, payload, headers: message.headers().map(BorrowedHeaders::detach), partition }
    }

    pub fn put(&mut self, name: &str, value: Option<&[u8]>) {
        let headers = self.headers.take().unwrap_or_else(|| OwnedHeaders::new_with_capacity(8));
        self.headers = Some(headers.insert(Header { key: name, value }));
    }
}

/// What a topic's records are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Events,
    Requests(Subject),
    External(Subject),
}

/// A record that was read.
pub(crate) struct Incoming {
    pub envelope: Envelope,
    pub defect: Option<Box<str>>,
    /// Whether the defect is only that a later release wrote it.
    pub newer_format: bool,
    pub call: Option<Box<Call>>,
    /// The record's own, in Unix milliseconds.
    pub timestamp: i64,
}

impl Incoming {
    pub fn new(envelope: Envelope, message: &BorrowedMessage<'_>) -> Self {
        let timestamp = message.timestamp().to_millis().unwrap_or_default();
        Self { envelope, defect: None, newer_format: false, call: None, timestamp }
    }
}

/// What a request has beyond an event.
pub(crate) struct Call {
    pub reply_to: ReplyAddress,
    /// When the caller gives up, in Unix milliseconds by the broker's clock.
    pub expires_at: Option<i64>,
}

#[derive(Clone, Debug)]
pub(crate) struct ReplyAddress {
    pub topic: SmolStr,
    pub partition: i32,
}

pub(crate) struct Wire {
    pub names: Names,
    pub asena: Option<Asena>,
    externals: Vec<ExternalTopic>,
}

impl Wire {
    pub fn new(identity: &Identity, config: &Config) -> Result<Self> {
        let (namespace, externals) = (&identity.settings.namespace, &config.externals[..]);
        let names = match &config.dialect {
            Some(dialect) => Names::in_fleet(namespace, &dialect.prefix),
            None => Names::new(namespace),
        };
        let asena = config.dialect.as_ref().map(|dialect| Asena::new(dialect, identity));
        let is_own = |topic| names.owns(topic) || asena.as_ref().is_some_and(|a| a.owns(topic));
        if let Some(ExternalTopic { name, .. }) = externals.iter().find(|e| is_own(&e.name)) {
            return Err(invalid(format!("external topic {name} is one of the namespace's own")));
        }
        Ok(Self { names, asena, externals: externals.into() })
    }

    pub fn external_subjects(&self) -> impl Iterator<Item = Subject> {
        self.externals.iter().filter_map(|topic| Subject::new(&topic.name).ok())
    }

    pub fn external(&self, subject: &str) -> Option<&ExternalTopic> {
        self.externals.iter().find(|topic| topic.name == subject)
    }

    pub fn event(&self, event: Envelope) -> Result<(Place, Record)> {
        if let Some(asena) = &self.asena
            && (event.target.is_some() || self.external(&event.subject).is_none())
            && let Some(place) = self.names.events(None)
        {
            return Ok((place, asena.write(&event, None)?));
        }
        if let Some(service) = &event.target {
            return Ok((Place::Inbox(service.clone()), self.enveloped(event)));
        }
        let Some(topic) = self.external(&event.subject) else {
            return Ok((
                Place::Events(event.subject.first_segment().into()),
                self.enveloped(event),
            ));
        };
        let key_in_header =
            || event.headers.get_bytes(topic.key_header.as_ref()?).map(Bytes::copy_from_slice);
        let key = event.key.clone().or_else(key_in_header);
        let mut record = Record { key, payload: event.payload, ..Record::default() };
        event.headers.iter().for_each(|(name, value)| record.put(name, value));
        Ok((Place::External(topic.name.as_str().into()), record))
    }

    /// An event for one of the namespace's own topics.
    pub fn enveloped(&self, event: Envelope) -> Record {
        let mut record = Record::default();
        FORMAT.write_event(&event, |name, value| record.put(name, value));
        Record { key: event.key, payload: event.payload, ..record }
    }

    pub fn request_place(&self, request: &Envelope) -> Result<Place> {
        if self.external(&request.subject).is_some() {
            let why =
                format_args!("{} is an external topic, which takes no calls", request.subject);
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        self.check_request_subject(&request.subject)?;
        Ok(Place::Requests(request.subject.clone(), request.target.clone()))
    }

    pub fn check_request_subject(&self, subject: &Subject) -> Result<()> {
        self.asena.as_ref().map_or(Ok(()), |asena| asena.check_request_subject(subject))
    }

    pub fn request(
        &self,
        request: Envelope,
        reply_to: &ReplyAddress,
        now: Option<i64>,
    ) -> Result<Record> {
        if let Some(asena) = &self.asena {
            return asena.write(&request, Some(&reply_to.topic));
        }
        let mut record = Record::default();
        let address = format!("{}:{}", reply_to.topic, reply_to.partition);
        FORMAT.write_request(&request, &address, |name, value| record.put(name, value));
        now.inspect(|now| record.put(SENT_AT, Some(now.to_string().as_bytes())));
        Ok(Record { key: request.key, payload: request.payload, ..record })
    }

    pub fn reply(&self, id: &MessageId, to: &ReplyAddress, reply: Reply) -> (Place, Record) {
        if self.asena.is_some() {
            let record = Record { partition: Some(to.partition), ..Asena::reply(id, &reply) };
            return (Place::Named(to.topic.clone()), record);
        }
        let mut record = Record { partition: Some(to.partition), ..Record::default() };
        let body = FORMAT.write_reply(id, reply, |name, value| record.put(name, value));
        (Place::Named(to.topic.clone()), Record { payload: Some(body), ..record })
    }

    /// The key holds `origin`, where the event was read. A redelivery thus replaces its earlier
    /// letter, while a replay that fails again is safe from the deletion of the one replayed.
    pub fn dead_letter(&self, origin: &str, letter: &DeadLetter) -> Record {
        if let Some(asena) = &self.asena {
            let is_external = self.external(&letter.envelope.subject).is_some();
            return asena.dead_letter(origin, letter, is_external);
        }
        let handler = letter.handler.as_deref().unwrap_or_default();
        let hash = stable_hash(&format!("{} {handler}", letter.envelope.id));
        let body = letter.envelope.body().clone();
        let mut record = Record::entry(format!("{origin}:{hash:016x}"), Some(body));
        HeaderFormat::write_key_and_null(&letter.envelope, |name, value| record.put(name, value));
        FORMAT.write_dead_letter(letter, |name, value| record.put(name, value));
        record
    }

    pub fn read(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming {
        if let Content::External(subject) = content {
            let mut envelope = read_external(subject, message);
            if let Some(id) = self.asena.as_ref().and_then(|_| dialect::own_id(message)) {
                envelope.id = id;
            }
            return Incoming::new(envelope, message);
        }
        if let Some(asena) = self.asena.as_ref().filter(|asena| asena.owns(message.topic())) {
            return asena.read(content, message);
        }
        let (key, payload) = key_and_payload(message);
        let decoded = FORMAT.read(headers(message), key, payload, || position(message));
        let mut incoming = Incoming {
            defect: decoded.defect,
            newer_format: decoded.newer_format,
            ..Incoming::new(decoded.envelope, message)
        };
        let (Content::Requests(subject), None) = (content, &incoming.defect) else {
            return incoming;
        };
        match decoded.reply_to.and_then(|address| self.reply_address(&address)) {
            None => incoming.defect = Some("it has no reply address within the namespace".into()),
            Some(_) if incoming.envelope.subject != *subject => {
                incoming.defect = Some(format!("it was sent to the topic of {subject}").into());
            }
            Some(reply_to) => {
                let expires_at = decoded.timeout.zip(sent_at(message)).map(|(timeout, sent)| {
                    sent.saturating_add(timeout.as_millis().try_into().unwrap_or(i64::MAX))
                });
                incoming.call = Some(Box::new(Call { reply_to, expires_at }));
            }
        }
        incoming
    }

    fn reply_address(&self, address: &str) -> Option<ReplyAddress> {
        let (topic, partition) = address.rsplit_once(':')?;
        let partition = partition.parse::<u16>().ok()?.into();
        self.names.is_replies(topic).then(|| ReplyAddress { topic: topic.into(), partition })
    }

    pub fn read_reply(&self, message: &BorrowedMessage<'_>) -> Option<(MessageId, Reply)> {
        let body = Bytes::copy_from_slice(message.payload().unwrap_or_default());
        match self.asena {
            Some(_) => Asena::read_reply(&body),
            None => FORMAT.read_reply(headers(message), body),
        }
    }

    pub fn read_dead_letter(&self, message: &BorrowedMessage<'_>) -> DeadLetter {
        if let Some(asena) = &self.asena {
            return asena.read_dead_letter(message);
        }
        let body = message.payload().map(Bytes::copy_from_slice);
        FORMAT.read_dead_letter(headers(message), None, body, || position(message))
    }
}

fn read_external(subject: &Subject, message: &BorrowedMessage<'_>) -> Envelope {
    let time = message.timestamp().to_millis().and_then(|millis| millis.try_into().ok());
    let time = time.unwrap_or_else(Envelope::now);
    let (key, payload) = key_and_payload(message);
    let mut event =
        Envelope::received(position(message), subject.clone(), SmolStr::default(), time, payload);
    event.key = key;
    for (name, value) in headers(message) {
        if name.starts_with(Headers::RESERVED_PREFIX) {
            // Under its own name it could not be passed on or replayed.
            event.headers.append(format!("original-{name}"), value);
        } else {
            event.headers.append(name, value);
        }
    }
    event
}

/// The append time misses how long the request waited in its producer, as during an outage.
fn sent_at(message: &BorrowedMessage<'_>) -> Option<i64> {
    let estimate = headers(message).find(|(name, _)| *name == SENT_AT);
    let estimate = estimate.and_then(|(_, value)| str::from_utf8(value?).ok()?.parse().ok());
    estimate.into_iter().chain(message.timestamp().to_millis()).min()
}

fn key_and_payload(message: &BorrowedMessage<'_>) -> (Option<Bytes>, Option<Bytes>) {
    (message.key().map(chunks::copy), message.payload().map(chunks::copy))
}

pub(crate) fn position(message: &BorrowedMessage<'_>) -> MessageId {
    format!("{}:{}:{}", message.topic(), message.partition(), message.offset()).as_str().into()
}

pub(crate) fn headers<'a>(
    message: &'a BorrowedMessage<'_>,
) -> impl Iterator<Item = RawHeader<'a>> + Clone {
    let all = message.headers();
    (0..all.map_or(0, BorrowedHeaders::count)).filter_map(move |nth| {
        // rdkafka panics on a name that is not UTF-8, and has no other way to read a header.
        match catch_unwind(AssertUnwindSafe(|| all?.try_get(nth))) {
            Ok(header) => header.map(|header| (header.key, header.value)),
            Err(_) => Some(("\u{fffd}", None)),
        }
    })
}
