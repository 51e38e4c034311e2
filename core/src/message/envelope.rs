//! A message as transports move it.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use smol_str::SmolStr;
use tokio::time::Instant;

use crate::{Error, ErrorKind, Headers, MessageId, Result, Subject};

/// An event or a request, with all that travels beside its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Made by the sender. A request's id is also its correlation id.
    pub id: MessageId,
    /// The name that the message was sent under.
    pub subject: Subject,
    /// The service that sent it; empty if a foreign producer did.
    pub source: SmolStr,
    /// When it was sent, in Unix milliseconds by the sender's clock.
    pub timestamp: u64,
    /// Events with one key and one first segment are handled in order.
    pub key: Option<Bytes>,
    /// The one service that the message is for, if it was sent with `to`.
    pub target: Option<SmolStr>,
    /// The one handler that the event is for, if it is a replayed dead letter.
    pub handler: Option<SmolStr>,
    /// The sender's headers.
    pub headers: Headers,
    /// The encoded value. `None` is a tombstone, which differs from an empty payload.
    pub payload: Option<Bytes>,
    /// When a request's caller gives up, by this process's clock.
    ///
    /// It travels as the time that is left, and the receiving transport subtracts the request's age
    /// by the broker's clock, so that hosts' clocks need not agree.
    pub deadline: Option<Instant>,
}

impl Envelope {
    /// The longest key, in bytes.
    pub const MAX_KEY_LEN: usize = 1024;

    /// A message with a fresh id, sent now.
    pub fn new(subject: Subject, source: SmolStr, payload: Bytes) -> Self {
        let timestamp = Self::now();
        Self::received(MessageId::generate(timestamp), subject, source, timestamp, Some(payload))
    }

    /// A message that already has its id and time.
    pub fn received(
        id: MessageId,
        subject: Subject,
        source: SmolStr,
        timestamp: u64,
        payload: Option<Bytes>,
    ) -> Self {
        Self {
            id,
            subject,
            source,
            timestamp,
            key: None,
            target: None,
            handler: None,
            headers: Headers::new(),
            payload,
            deadline: None,
        }
    }

    /// Stands in for bytes that are no message, so that they can become a dead letter.
    pub fn undecodable(id: MessageId, bytes: Bytes) -> Self {
        Self::received(id, Subject::undecodable(), SmolStr::default(), Self::now(), Some(bytes))
    }

    /// Whether it was made by [`undecodable`](Self::undecodable).
    pub fn is_undecodable(&self) -> bool {
        self.subject == Subject::undecodable()
    }

    /// The present, in Unix milliseconds.
    pub fn now() -> u64 {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        since_epoch.as_secs() * 1000 + u64::from(since_epoch.subsec_millis())
    }

    /// The payload, taking a tombstone as empty.
    pub fn body(&self) -> &Bytes {
        static EMPTY: Bytes = Bytes::new();
        self.payload.as_ref().unwrap_or(&EMPTY)
    }

    /// How long a request's caller will still wait.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// The bytes that count against the size limit: payload, key and headers.
    pub fn size(&self) -> usize {
        self.body().len() + self.key.as_ref().map_or(0, Bytes::len) + self.headers.size()
    }

    /// Refuses a message that is over a limit or has an empty id or a misnamed header.
    pub fn check(&self, max_size: usize) -> Result<()> {
        check_size("the key", self.key.as_ref().map_or(0, Bytes::len), Self::MAX_KEY_LEN)?;
        self.id.check()?;
        self.headers.check()?;
        check_size("the message, headers included,", self.size(), max_size)
    }

    /// Copies the bytes out of the batch that they were read in, which they would keep in memory.
    pub(crate) fn detach(&mut self) {
        for bytes in self.payload.iter_mut().chain(&mut self.key) {
            *bytes = Bytes::copy_from_slice(bytes);
        }
    }
}

pub(crate) fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    let message = format_args!("{what} has {size} bytes; the limit is {limit}");
    Err(Error::new(ErrorKind::TooLarge, message))
}
