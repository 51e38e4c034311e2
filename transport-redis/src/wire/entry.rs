//! Taking stream entries out of replies, without copying their values.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use postroad_core::MessageId;
use redis::Value;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EntryId {
    pub millis: u64,
    pub sequence: u64,
}

impl EntryId {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (millis, sequence) = str::from_utf8(text).ok()?.split_once('-')?;
        Some(Self { millis: millis.parse().ok()?, sequence: sequence.parse().ok()? })
    }

    pub fn next(self) -> Self {
        Self { sequence: self.sequence.saturating_add(1), ..self }
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.millis, self.sequence)
    }
}

impl From<EntryId> for MessageId {
    fn from(id: EntryId) -> Self {
        smol_str::format_smolstr!("{id}").as_str().into()
    }
}

impl redis::ToRedisArgs for EntryId {
    fn write_redis_args<W: ?Sized + redis::RedisWrite>(&self, out: &mut W) {
        out.write_arg_fmt(self);
    }
}

impl redis::FromRedisValue for EntryId {
    fn from_redis_value(value: Value) -> Result<Self, redis::ParsingError> {
        bytes(value).and_then(|id| Self::parse(&id)).ok_or_else(|| "it is no entry id".into())
    }
}

/// The names and values in an entry.
pub(crate) type Fields = Vec<(Vec<u8>, Bytes)>;

pub(crate) struct Entry {
    pub id: EntryId,
    pub fields: Fields,
}

impl Entry {
    /// Reads `[id, [field, value, …]]`.
    pub fn from_reply(reply: Value) -> Option<Self> {
        let mut parts = items(reply);
        let id = EntryId::parse(&bytes(parts.next()?)?)?;
        let mut values = items(parts.next()?).filter_map(bytes);
        let fields = std::iter::from_fn(|| Some((values.next()?, values.next()?.into()))).collect();
        Some(Self { id, fields })
    }

    pub fn field(&self, name: &str) -> Option<&Bytes> {
        self.fields.iter().find(|(own, _)| own == name.as_bytes()).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.field(name)?).ok()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn size(&self) -> usize {
        self.fields.iter().map(|(name, value)| name.len() + value.len()).sum()
    }

    /// An id that is the same on every delivery, and that no entry of another stream has.
    pub fn message_id(&self, stream: &str) -> MessageId {
        format!("{stream}:{}", self.id).as_str().into()
    }
}

/// The entries in a reply to `XRANGE`.
pub(crate) fn entries(reply: Value) -> Vec<Entry> {
    items(reply).filter_map(Entry::from_reply).collect()
}

/// Each stream's key and entries in a reply to `XREAD` or `XREADGROUP`.
pub(crate) fn streams(reply: Value) -> impl Iterator<Item = (Vec<u8>, Vec<Entry>)> {
    items(reply).filter_map(|stream| {
        let mut parts = items(stream);
        Some((bytes(parts.next()?)?, entries(parts.next()?)))
    })
}

fn items(value: Value) -> std::vec::IntoIter<Value> {
    match value {
        Value::Array(items) => items.into_iter(),
        _ => Vec::new().into_iter(),
    }
}

fn bytes(value: Value) -> Option<Vec<u8>> {
    match value {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}
