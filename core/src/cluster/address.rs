//! The names under which a broker keeps messages.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use smol_str::SmolStr;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// One ordered list of messages on a broker, within the app's namespace.
///
/// Its name is words joined by dots, such as `events.order.all`. A word holds only ASCII letters,
/// digits, `-`, `_` and `%`. A name has at most 1,000 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    kind: AddressKind,
    name: SmolStr,
}

/// What an [`Address`] holds, for a broker that does well to keep these apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum AddressKind {
    /// Events, which may have to stay for a long time.
    Events,
    /// Copies of events that one replica has set aside for others. They may have to stay as long.
    HandOvers,
    /// Requests, which are soon removed.
    Requests,
    /// Replies, which are soon removed.
    Replies,
    /// Dead letters, which stay until someone deletes them.
    DeadLetters,
}

impl Address {
    pub(super) fn new(kind: AddressKind, name: fmt::Arguments<'_>) -> Self {
        Self { kind, name: smol_str::format_smolstr!("{name}") }
    }

    /// Where the events with this first segment and no key are.
    pub fn of_events(first_segment: &str) -> Self {
        super::Stream { topic: super::Topic::Segment(first_segment.into()), shard: None }.address()
    }

    /// Where the dead letters of `service` are.
    pub fn of_dead_letters(service: &str) -> Self {
        Self::new(AddressKind::DeadLetters, format_args!("dead.{}", Self::word(service)))
    }

    /// Its name.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// What it holds.
    pub fn kind(&self) -> AddressKind {
        self.kind
    }

    /// Spells any text as one word of a name. No two texts give the same word.
    pub fn word(text: &str) -> impl fmt::Display {
        utf8_percent_encode(text, ESCAPED)
    }

    /// The text that a [`word`](Self::word) spells.
    pub fn text_of(word: &str) -> SmolStr {
        percent_decode_str(word).decode_utf8_lossy().into()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
