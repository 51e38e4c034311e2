//! Kafka records on their way in and out, in any [format](crate::format).

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use postroad_core::{Envelope, MessageId, SmolStr, Subject, transport::RawHeader};
use rdkafka::{
    Message,
    message::{BorrowedHeaders, BorrowedMessage, Header, Headers as _, OwnedHeaders},
};

use crate::chunks;

/// A record to write.
#[derive(Clone, Default)]
pub(crate) struct Record {
    pub key: Option<Bytes>,
    pub payload: Option<Bytes>,
    pub headers: Option<OwnedHeaders>,
    /// `None` leaves the choice to the key, or without one to the writer.
    pub partition: Option<i32>,
    /// The subject of a request. Each subject takes the partitions in a turn of its own. With one
    /// turn, a caller that alternates two subjects would send all of one to the same replica.
    pub subject: Option<Subject>,
}

impl Record {
    /// Sets a key of a compacted topic, or with `None` deletes it.
    pub fn entry(key: impl Into<Bytes>, value: Option<Bytes>) -> Self {
        Self { key: Some(key.into()), payload: value, partition: Some(0), ..Self::default() }
    }

    pub fn copy_of(message: &BorrowedMessage<'_>) -> Self {
        let (key, payload) = key_and_payload(message);
        let partition = Some(message.partition()).filter(|&partition| partition >= 0);
        let headers = message.headers().map(BorrowedHeaders::detach);
        Self { key, payload, headers, partition, subject: None }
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
    /// Requests of any subject.
    ServiceRequests,
    Requests(Subject),
    External(Subject),
}

impl Content {
    pub fn is_requests(&self) -> bool {
        matches!(self, Self::ServiceRequests | Self::Requests(_))
    }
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
    /// Whether it was handed over from a partition whose earlier holder may have started it.
    pub may_have_run: bool,
}

impl Call {
    /// The header that says [`may_have_run`](Self::may_have_run).
    pub const MAY_HAVE_RUN: &str = "postroad-redelivery";
}

#[derive(Clone, Debug)]
pub(crate) struct ReplyAddress {
    pub topic: SmolStr,
    pub partition: i32,
}

pub(crate) fn key_and_payload(message: &BorrowedMessage<'_>) -> (Option<Bytes>, Option<Bytes>) {
    (message.key().map(chunks::copy), message.payload().map(chunks::copy))
}

/// Where a record is stored. It stands in for the id of a record that has none.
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
