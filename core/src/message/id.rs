//! The identity of a message.

use std::{fmt, sync::Arc};

use uuid::Uuid;

use super::check_size;
use crate::{Error, ErrorKind, Result};

/// A message's id, which stays the same through resends, retries and replay.
///
/// Postroad makes version 7 UUIDs. Other producers' ids are kept as the text that they are.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MessageId(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Uuid(Uuid),
    Text(Arc<str>),
}

impl MessageId {
    /// The longest id that can be sent, in bytes.
    pub const MAX_LEN: usize = 1024;

    pub(crate) fn generate(unix_millis: u64) -> Self {
        let nanos = (unix_millis % 1000) as u32 * 1_000_000;
        Uuid::new_v7(uuid::Timestamp::from_unix(uuid::NoContext, unix_millis / 1000, nanos)).into()
    }

    /// The id as a UUID, if it is one.
    pub fn as_uuid(&self) -> Option<Uuid> {
        match self.0 {
            Repr::Uuid(uuid) => Some(uuid),
            Repr::Text(_) => None,
        }
    }

    /// Receivers would take all events with an empty id for repeats of one.
    pub(crate) fn check(&self) -> Result<()> {
        match &self.0 {
            Repr::Uuid(_) => Ok(()),
            Repr::Text(text) if text.is_empty() => {
                Err(Error::new(ErrorKind::InvalidPayload, "the message id is empty"))
            }
            Repr::Text(text) => check_size("the message id", text.len(), Self::MAX_LEN),
        }
    }
}

impl From<Uuid> for MessageId {
    fn from(uuid: Uuid) -> Self {
        Self(Repr::Uuid(uuid))
    }
}

impl From<&str> for MessageId {
    fn from(text: &str) -> Self {
        // Only the spelling that `Display` gives back counts as a UUID.
        let is_canonical = text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase());
        match Uuid::try_parse(text) {
            Ok(uuid) if is_canonical => uuid.into(),
            _ => Self(Repr::Text(text.into())),
        }
    }
}

impl From<String> for MessageId {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Uuid(uuid) => f.pad(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer())),
            Repr::Text(text) => f.pad(text),
        }
    }
}

// Logs show ids this way. A foreign producer's id may be any text, so it must not add log lines.
impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Uuid(_) => fmt::Display::fmt(self, f),
            Repr::Text(text) => fmt::Display::fmt(&text.escape_debug(), f),
        }
    }
}

impl serde::Serialize for MessageId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
