//! Events, requests, replies and dead letters as `postroad-*` headers beside a body, for any broker
//! whose messages have headers.

use std::{borrow::Cow, io::Write, str::FromStr, time::Duration};

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use smol_str::SmolStr;

use super::{DeadLetter, Delivery, Receipt, Reply};
use crate::{Envelope, Error, Headers, MessageId, Subject, settings::after};

const CURRENT_VERSION: &[u8] = b"1";
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'&').add(b'=');

/// The next five in one, with spaces between them. A header costs more than its bytes.
const STAMP: &str = "postroad-message";
const VERSION: &str = "postroad-v";
const SUBJECT: &str = "postroad-subject";
const SOURCE: &str = "postroad-source";
const TIME: &str = "postroad-time";
const ID: &str = "postroad-id";
const TARGET: &str = "postroad-target";
const HANDLER: &str = "postroad-handler";
const TIMEOUT: &str = "postroad-timeout";
const REPLY_TO: &str = "postroad-reply-to";
const KEY: &str = "postroad-key";
const NULL: &str = "postroad-null";
const PACKED_HEADERS: &str = "postroad-headers";
const ERROR: &str = "postroad-error";
const FAILED_HANDLER: &str = "postroad-failed-handler";
const FAILED_AT: &str = "postroad-failed-at";
const ATTEMPTS: &str = "postroad-attempts";

/// A header as a broker's client lends it.
pub type RawHeader<'a> = (&'a str, Option<&'a [u8]>);

/// What a broker's messages can hold. The writers call `put` once for each header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderFormat {
    /// Headers keep their order and hold any bytes or null, and a message has a key and may have a
    /// null body, as on Kafka. The transport carries `key` and `payload` itself.
    Binary,
    /// Headers are lines of text, as on NATS. Every value is printable ASCII and never null. The
    /// key, a null payload and the sender's headers travel in `postroad-*` headers too.
    Text,
}

/// A message as it was read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Decoded {
    /// The message, or with a defect what could be saved of it.
    pub envelope: Envelope,
    /// Why it is no valid message.
    pub defect: Option<Box<str>>,
    /// Whether the defect is only that its format is newer than this release.
    pub newer_format: bool,
    /// Where a request's reply goes. Check that it lies within the namespace.
    pub reply_to: Option<SmolStr>,
    /// How long a request's caller would still wait when it was written.
    pub timeout: Option<Duration>,
}

impl Decoded {
    /// A first delivery of a message that has been on the broker for `age`, by the broker's clock.
    pub fn into_delivery(mut self, receipt: Receipt, age: Duration) -> Delivery {
        self.envelope.deadline = self.timeout.map(|timeout| after(timeout.saturating_sub(age)));
        let defect = if self.newer_format { None } else { self.defect };
        let newer_format = self.newer_format;
        Delivery { defect, newer_format, ..Delivery::new(self.envelope, receipt) }
    }
}

impl HeaderFormat {
    /// Writes the headers of an event. Its body is the payload.
    pub fn write_event(self, event: &Envelope, mut put: impl FnMut(&str, Option<&[u8]>)) {
        self.write_origin(event, &mut put);
        let mut own = |name, value: &[u8]| put(name, Some(&self.escape(value)));
        event.target.iter().for_each(|target| own(TARGET, target.as_bytes()));
        event.handler.iter().for_each(|handler| own(HANDLER, handler.as_bytes()));
        if self == Self::Binary {
            return event.headers.iter().for_each(|(name, value)| put(name, value));
        }
        event.key.iter().for_each(|key| own(KEY, key));
        if event.payload.is_none() {
            own(NULL, b"1");
        }
        if !event.headers.is_empty() {
            put(PACKED_HEADERS, Some(&pack(&event.headers)));
        }
    }

    /// Writes the headers of a request whose reply goes to `reply_to`. Its body is the payload.
    pub fn write_request(
        self,
        request: &Envelope,
        reply_to: &str,
        mut put: impl FnMut(&str, Option<&[u8]>),
    ) {
        put(REPLY_TO, Some(&self.escape(reply_to.as_bytes())));
        if let Some(left) = request.time_left() {
            let millis = u64::try_from(left.as_millis()).unwrap_or(u64::MAX);
            put(TIMEOUT, Some(decimal(millis, &mut [0; 20])));
        }
        self.write_event(request, put);
    }

    /// Writes the headers of the reply to the request `id`, and returns its body.
    pub fn write_reply(
        self,
        id: &MessageId,
        reply: Reply,
        mut put: impl FnMut(&str, Option<&[u8]>),
    ) -> Bytes {
        self.write_identity(id, &mut put);
        reply.unwrap_or_else(|error| {
            put(ERROR, Some(b"1"));
            error.to_json().into()
        })
    }

    /// Writes the headers of a dead letter. Its body is the event's payload.
    pub fn write_dead_letter(self, letter: &DeadLetter, mut put: impl FnMut(&str, Option<&[u8]>)) {
        let mut own = |name, value: &[u8]| put(name, Some(&self.escape(value)));
        own(ERROR, letter.error.as_bytes());
        own(ATTEMPTS, decimal(letter.attempts.into(), &mut [0; 20]));
        own(FAILED_AT, decimal(letter.failed_at, &mut [0; 20]));
        letter.handler.iter().for_each(|handler| own(FAILED_HANDLER, handler.as_bytes()));
        self.write_event(&letter.envelope, put);
    }

    fn write_origin(self, event: &Envelope, put: &mut impl FnMut(&str, Option<&[u8]>)) {
        let (subject, source) = (event.subject.as_bytes(), event.source.as_bytes());
        let mut digits = [0; 20];
        let time = decimal(event.timestamp, &mut digits);
        if self == Self::Binary && !source.contains(&b' ') {
            let stamp = |id: &[u8]| [CURRENT_VERSION, subject, source, time, id].join(&b' ');
            return put(STAMP, Some(&spell(&event.id, stamp)));
        }
        self.write_identity(&event.id, put);
        for (name, value) in [(SUBJECT, subject), (SOURCE, source), (TIME, time)] {
            put(name, Some(&self.escape(value)));
        }
    }

    fn write_identity(self, id: &MessageId, put: &mut impl FnMut(&str, Option<&[u8]>)) {
        put(VERSION, Some(CURRENT_VERSION));
        spell(id, |id| put(ID, Some(&self.escape(id))));
    }

    /// Reads an event or a request. Only the subject is required: `position` names a message that
    /// has no id, and should give the same name at each delivery.
    pub fn read<'a>(
        self,
        headers: impl Iterator<Item = RawHeader<'a>> + Clone,
        key: Option<Bytes>,
        body: Option<Bytes>,
        position: impl FnOnce() -> MessageId,
    ) -> Decoded {
        let own = Own::collect(self, headers.clone());
        let id = own.id().unwrap_or_else(position);
        let (mut envelope, defect) = match own.envelope(&id) {
            Ok(envelope) => (envelope, None),
            Err(defect) => (Envelope::undecodable(id, Bytes::new()), Some(defect)),
        };
        envelope.key = own.bytes(own.key).map(|key| key.into_owned().into()).or(key);
        let is_null = own.null.is_some() && defect.is_none();
        envelope.payload = if is_null { None } else { body };
        if let (Self::Text, Some(packed)) = (self, own.packed_headers) {
            unpack(packed, &mut envelope.headers);
        }
        if own.others > 0 || defect.is_some() {
            for (name, value) in headers {
                if !name.starts_with(Headers::RESERVED_PREFIX) || name == Headers::PROGRESS {
                    envelope.headers.append(name, value);
                } else if defect.is_some() {
                    // Under their own names they would be taken for the dead letter's.
                    envelope.headers.append(format!("original-{name}"), value);
                }
            }
        }
        let timeout = number(own.timeout).map(Duration::from_millis);
        let newer_format = number::<u32>(own.version).is_some_and(|version| version > 1);
        Decoded { envelope, defect, newer_format, reply_to: own.text(own.reply_to), timeout }
    }

    /// Reads a reply and the id of its request, or gives `None` if it names no request.
    pub fn read_reply<'a>(
        self,
        headers: impl Iterator<Item = RawHeader<'a>>,
        body: Bytes,
    ) -> Option<(MessageId, Reply)> {
        let own = Own::collect(self, headers);
        let reply = match own.check_version() {
            Err(defect) => Err(Error::new(crate::ErrorKind::InvalidPayload, defect)),
            Ok(()) if own.error.is_some() => Err(Error::from_json(&body)),
            Ok(()) => Ok(body),
        };
        Some((own.id()?, reply))
    }

    /// Reads a dead letter, with the arguments of [`read`](Self::read).
    pub fn read_dead_letter<'a>(
        self,
        headers: impl Iterator<Item = RawHeader<'a>> + Clone,
        key: Option<Bytes>,
        body: Option<Bytes>,
        position: impl FnOnce() -> MessageId,
    ) -> DeadLetter {
        let own = Own::collect(self, headers.clone());
        let Decoded { envelope, defect, .. } = self.read(headers, key, body, position);
        let error = own.text(own.error).map(String::from).or(defect.map(String::from));
        DeadLetter {
            envelope,
            handler: own.text(own.failed_handler),
            error: error.unwrap_or_default(),
            attempts: number(own.attempts).unwrap_or(0),
            failed_at: number(own.failed_at).unwrap_or(0),
        }
    }

    /// Moves an event's key and the nullness of its payload into headers, for a
    /// [`Binary`](Self::Binary) message whose own key and null body mean something else.
    pub fn write_key_and_null(event: &Envelope, mut put: impl FnMut(&str, Option<&[u8]>)) {
        event.key.iter().for_each(|key| put(KEY, Some(key)));
        if event.payload.is_none() {
            put(NULL, Some(b"1"));
        }
    }

    fn escape(self, value: &[u8]) -> Cow<'_, [u8]> {
        match self {
            Self::Binary => value.into(),
            Self::Text => match percent_encode(value, ESCAPED).into() {
                Cow::Borrowed(text) => text.as_bytes().into(),
                Cow::Owned(text) => text.into_bytes().into(),
            },
        }
    }
}

type Field<'a> = Option<&'a [u8]>;

/// The first value of each `postroad-*` header.
#[derive(Default)]
struct Own<'a> {
    is_escaped: bool,
    /// How many headers are not ours.
    others: usize,
    version: Field<'a>,
    id: Field<'a>,
    subject: Field<'a>,
    source: Field<'a>,
    time: Field<'a>,
    target: Field<'a>,
    handler: Field<'a>,
    timeout: Field<'a>,
    reply_to: Field<'a>,
    key: Field<'a>,
    null: Field<'a>,
    packed_headers: Field<'a>,
    error: Field<'a>,
    failed_handler: Field<'a>,
    failed_at: Field<'a>,
    attempts: Field<'a>,
}

impl<'a> Own<'a> {
    fn collect(format: HeaderFormat, headers: impl Iterator<Item = RawHeader<'a>>) -> Self {
        let mut own = Self { is_escaped: format == HeaderFormat::Text, ..Self::default() };
        for (name, value) in headers {
            let field = match name {
                STAMP => {
                    value.into_iter().for_each(|stamp| own.read_stamp(stamp));
                    continue;
                }
                VERSION => &mut own.version,
                ID => &mut own.id,
                SUBJECT => &mut own.subject,
                SOURCE => &mut own.source,
                TIME => &mut own.time,
                TARGET => &mut own.target,
                HANDLER => &mut own.handler,
                TIMEOUT => &mut own.timeout,
                REPLY_TO => &mut own.reply_to,
                KEY => &mut own.key,
                NULL => &mut own.null,
                PACKED_HEADERS => &mut own.packed_headers,
                ERROR => &mut own.error,
                FAILED_HANDLER => &mut own.failed_handler,
                FAILED_AT => &mut own.failed_at,
                ATTEMPTS => &mut own.attempts,
                _ => {
                    own.others += 1;
                    continue;
                }
            };
            *field = field.or(value);
        }
        own
    }

    fn read_stamp(&mut self, stamp: &'a [u8]) {
        let Self { version, subject, source, time, id, .. } = self;
        let parts = stamp.splitn(5, |&byte| byte == b' ');
        for (field, part) in [version, subject, source, time, id].into_iter().zip(parts) {
            field.get_or_insert(part);
        }
    }

    fn bytes(&self, field: Field<'a>) -> Option<Cow<'a, [u8]>> {
        field.map(|value| if self.is_escaped { percent_decode(value).into() } else { value.into() })
    }

    fn with_text<T>(&self, field: Field<'a>, read: impl FnOnce(&str) -> T) -> Option<T> {
        // The strict check is several times as fast as the lossy one.
        self.bytes(field).map(|bytes| match str::from_utf8(&bytes) {
            Ok(text) => read(text),
            Err(_) => read(&String::from_utf8_lossy(&bytes)),
        })
    }

    fn text(&self, field: Field<'a>) -> Option<SmolStr> {
        self.with_text(field, |text| text.into())
    }

    fn id(&self) -> Option<MessageId> {
        self.with_text(self.id.filter(|id| !id.is_empty()), |id| id.into())
    }

    fn check_version(&self) -> Result<(), Box<str>> {
        match self.version {
            None | Some(CURRENT_VERSION) => Ok(()),
            Some(_) => {
                Err("its postroad-message or postroad-v header names a format other than 1".into())
            }
        }
    }

    /// All but the key, the payload and the sender's headers.
    fn envelope(&self, id: &MessageId) -> Result<Envelope, Box<str>> {
        self.check_version()?;
        let subject = self.subject.ok_or("it has no postroad-subject header")?;
        let subject = self.bytes(Some(subject)).unwrap_or_default();
        let subject = str::from_utf8(&subject).map_err(|_| "its subject is not UTF-8")?;
        let subject = Subject::new(subject).map_err(|error| error.message().to_owned())?;
        let source = self.text(self.source).unwrap_or_default();
        let time = number(self.time).unwrap_or_else(Envelope::now);
        let mut envelope = Envelope::received(id.clone(), subject, source, time, None);
        envelope.target = self.text(self.target);
        envelope.handler = self.text(self.handler);
        Ok(envelope)
    }
}

fn spell<T>(id: &MessageId, take: impl FnOnce(&[u8]) -> T) -> T {
    match id.as_uuid() {
        Some(uuid) => take(uuid.hyphenated().encode_lower(&mut [0; 36]).as_bytes()),
        None => take(id.to_string().as_bytes()),
    }
}

fn number<T: FromStr>(field: Field<'_>) -> Option<T> {
    str::from_utf8(field?).ok()?.parse().ok()
}

fn decimal(number: u64, buffer: &mut [u8; 20]) -> &[u8] {
    let mut rest = &mut buffer[..];
    // Twenty digits hold any `u64`.
    let _ = write!(rest, "{number}");
    let length = 20 - rest.len();
    &buffer[..length]
}

/// `name=value&name`, where a name alone has a null value.
fn pack(headers: &Headers) -> Vec<u8> {
    let escape = |bytes| percent_encode(bytes, ESCAPED);
    let pairs = headers.iter().map(|(name, value)| match value {
        Some(value) => format!("{}={}", escape(name.as_bytes()), escape(value)),
        None => escape(name.as_bytes()).to_string(),
    });
    pairs.collect::<Vec<_>>().join("&").into_bytes()
}

fn unpack(packed: &[u8], headers: &mut Headers) {
    for pair in packed.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()) {
        let mut parts = pair.splitn(2, |&byte| byte == b'=').map(percent_decode);
        let name = parts.next().map(|name| name.decode_utf8_lossy()).unwrap_or_default();
        headers.append(name, parts.next().map(Cow::from).as_deref());
    }
}
