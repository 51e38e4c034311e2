//! The extractor that describes a message.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{FromMessage, HandlerError, Headers, Inbound, MessageId, Subject, engine::RouteKind};

/// What is known about the message being handled.
#[derive(Clone, Debug)]
pub struct Context(Inbound);

#[diagnostic::do_not_recommend]
impl<S: Sync> FromMessage<S> for Context {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        Ok(Self(message.clone()))
    }
}

impl Context {
    /// The full subject that the message was sent under.
    pub fn subject(&self) -> &Subject {
        &self.0.envelope().subject
    }

    /// The message's id, the same on every delivery: the thing to deduplicate by.
    pub fn id(&self) -> &MessageId {
        &self.0.envelope().id
    }

    /// The service that sent it; empty if a foreign producer did.
    pub fn source(&self) -> &str {
        &self.0.envelope().source
    }

    /// When it was sent, by the sender's clock.
    pub fn timestamp(&self) -> SystemTime {
        let since_epoch = Duration::from_millis(self.0.envelope().timestamp);
        SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// 1 at first, and one more after each failure. Takeovers do not count.
    pub fn attempt(&self) -> u32 {
        self.0.attempt()
    }

    /// Whether this handler may have run for this message before, in part or to its end.
    ///
    /// It is true after a failed attempt, a replica's death, a run that a stop cut off, and in the
    /// replay of a dead letter. It cannot know that a sender has emitted one event twice, so
    /// deduplicate by [`id`](Self::id) wherever a repeat would do harm.
    pub fn is_redelivery(&self) -> bool {
        self.0.is_redelivery()
    }

    /// The event's key, if it has one that is text.
    pub fn key(&self) -> Option<&str> {
        str::from_utf8(self.key_bytes()?).ok()
    }

    /// The event's key, whatever its bytes.
    pub fn key_bytes(&self) -> Option<&Bytes> {
        self.0.envelope().key.as_ref()
    }

    /// The sender's headers.
    pub fn headers(&self) -> &Headers {
        &self.0.envelope().headers
    }

    /// Whether the payload is null, and not merely empty.
    pub fn is_tombstone(&self) -> bool {
        self.0.envelope().payload.is_none()
    }

    /// The name of the running handler.
    pub fn handler(&self) -> &str {
        &self.0.route().name
    }

    /// For a request, the id that its reply is matched by.
    pub fn correlation_id(&self) -> Option<&MessageId> {
        (self.0.route().kind == RouteKind::Request).then(|| self.id())
    }

    /// For a request, when its caller gives up.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.envelope().deadline
    }
}
