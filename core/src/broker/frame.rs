//! A message as an adapter stores it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use smol_str::SmolStr;

use crate::{
    Envelope, Headers, MessageId,
    transport::{DeadLetter, Decoded, Delivery, HeaderFormat, Receipt, Reply},
};

const FORMAT: HeaderFormat = HeaderFormat::Text;
/// When a request was sent, by its caller's estimate of the broker's clock.
const SENT_AT: &str = "postroad-sent-at";
/// How wrong that estimate may be.
const CLOCK_ERROR_MILLIS: u64 = 1000;

/// An event, request, reply or dead letter, as headers and a body.
///
/// Names and values are printable ASCII with no spaces, and no name repeats. Their order does not matter.
/// A frame is encoded only when asked, so a broker within the process can keep it as it is.
#[derive(Clone, Debug)]
pub struct Frame(Content);

#[derive(Clone, Debug)]
enum Content {
    Event(Arc<Envelope>),
    Request { request: Arc<Envelope>, caller: Arc<SmolStr>, sent_at: u64 },
    Reply(Arc<(MessageId, Reply)>),
    DeadLetter(Arc<DeadLetter>),
    Encoded(Arc<(Headers, Bytes)>),
}

impl Frame {
    /// The frame that was stored with these headers and this body.
    pub fn new(
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        body: Bytes,
    ) -> Self {
        let mut packed = Headers::new();
        for (name, value) in headers {
            packed.append(name, Some(value.as_ref().as_bytes()));
        }
        Self(Content::Encoded(Arc::new((packed, body))))
    }

    /// Calls `put` with each header's name and value, and returns the body.
    pub fn encode(&self, mut put: impl FnMut(&str, &str)) -> Bytes {
        let mut put = |name: &str, value: Option<&[u8]>| {
            put(name, &String::from_utf8_lossy(value.unwrap_or_default()));
        };
        match &self.0 {
            Content::Event(event) => {
                FORMAT.write_event(event, put);
                event.body().clone()
            }
            Content::Request { request, caller, sent_at } => {
                put(SENT_AT, Some(sent_at.to_string().as_bytes()));
                FORMAT.write_request(request, caller, put);
                request.body().clone()
            }
            Content::Reply(answer) => FORMAT.write_reply(&answer.0, answer.1.clone(), put),
            Content::DeadLetter(letter) => {
                FORMAT.write_dead_letter(letter, put);
                letter.envelope.body().clone()
            }
            Content::Encoded(encoded) => {
                encoded.0.iter().for_each(|(name, value)| put(name, value));
                encoded.1.clone()
            }
        }
    }

    /// The key of an event that is being published. Frames with one key must be stored in order.
    pub fn key(&self) -> Option<&[u8]> {
        match &self.0 {
            Content::Event(event) => event.key.as_deref(),
            _ => None,
        }
    }

    /// About how many bytes it has, without encoding it.
    pub fn size(&self) -> usize {
        match &self.0 {
            Content::Event(message) | Content::Request { request: message, .. } => message.size(),
            Content::Reply(answer) => answer.1.as_ref().map_or(0, Bytes::len),
            Content::DeadLetter(letter) => letter.envelope.size() + letter.error.len(),
            Content::Encoded(encoded) => encoded.0.size() + encoded.1.len(),
        }
    }

    /// The event or request that it holds. `name` gives an id to one that has none.
    pub fn to_envelope(&self, name: impl FnOnce() -> MessageId) -> Arc<Envelope> {
        match &self.0 {
            Content::Event(message) | Content::Request { request: message, .. } => {
                Arc::clone(message)
            }
            _ => Arc::new(self.decode(name).envelope),
        }
    }

    /// The dead letter that it holds. `name` gives an id to one that has none.
    pub fn to_dead_letter(&self, name: impl FnOnce() -> MessageId) -> DeadLetter {
        if let Content::DeadLetter(letter) = &self.0 {
            return DeadLetter::clone(letter);
        }
        let (headers, body) = &*self.encoded();
        FORMAT.read_dead_letter(headers.iter(), None, Some(body.clone()), name)
    }

    pub(super) fn event(event: Envelope) -> Self {
        Self(Content::Event(Arc::new(event)))
    }

    pub(super) fn request(request: Envelope, caller: &Arc<SmolStr>, sent_at: u64) -> Self {
        Self(Content::Request { request: Arc::new(request), caller: Arc::clone(caller), sent_at })
    }

    pub(super) fn reply(request: MessageId, reply: Reply) -> Self {
        Self(Content::Reply(Arc::new((request, reply))))
    }

    pub(super) fn dead_letter(letter: DeadLetter) -> Self {
        Self(Content::DeadLetter(Arc::new(letter)))
    }

    pub(super) fn into_event(self, receipt: Receipt, name: impl FnOnce() -> MessageId) -> Delivery {
        match self.0 {
            Content::Event(event) => Delivery::new(event, receipt),
            _ => Decoded { timeout: None, ..self.decode(name) }
                .into_delivery(receipt, Duration::ZERO),
        }
    }

    /// The delivery of a request, and the replica that waits for its reply. `stored_at` and `now` are
    /// by the broker's clock.
    pub(super) fn into_request(
        self,
        receipt: Receipt,
        name: impl FnOnce() -> MessageId,
        stored_at: u64,
        now: u64,
    ) -> (Delivery, Option<SmolStr>) {
        if let Content::Request { request, caller, .. } = self.0 {
            return (Delivery::new(request, receipt), Some(SmolStr::clone(&caller)));
        }
        // A stalled broker stores a request late, and that time counts against its caller too.
        let sent_at = self.encoded().0.get(SENT_AT).and_then(|time| time.parse::<u64>().ok());
        let sent_by = sent_at.unwrap_or(u64::MAX).saturating_add(CLOCK_ERROR_MILLIS);
        let age = Duration::from_millis(now.saturating_sub(stored_at.min(sent_by)));
        let mut decoded = self.decode(name);
        let is_replica = |id: &SmolStr| id.len() == 16 && id.bytes().all(|b| b.is_ascii_hexdigit());
        let caller = decoded.reply_to.take().filter(is_replica);
        (decoded.into_delivery(receipt, age), caller)
    }

    /// The reply and the id of its request, or `None` if it names no request.
    pub(super) fn to_reply(&self) -> Option<(MessageId, Reply)> {
        if let Content::Reply(answer) = &self.0 {
            return Some((answer.0.clone(), answer.1.clone()));
        }
        let (headers, body) = &*self.encoded();
        FORMAT.read_reply(headers.iter(), body.clone())
    }

    fn decode(&self, name: impl FnOnce() -> MessageId) -> Decoded {
        let (headers, body) = &*self.encoded();
        FORMAT.read(headers.iter(), None, Some(body.clone()), name)
    }

    fn encoded(&self) -> Arc<(Headers, Bytes)> {
        if let Content::Encoded(encoded) = &self.0 {
            return Arc::clone(encoded);
        }
        let mut headers = Headers::new();
        let body = self.encode(|name, value| headers.append(name, Some(value.as_bytes())));
        Arc::new((headers, body))
    }
}
