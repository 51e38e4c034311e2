//! The keys and values that all services of a namespace share, on one compacted topic.

use std::{borrow::Cow, collections::BTreeMap, fmt::Display, ops::Bound};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rdkafka::{Message, message::BorrowedMessage};

use crate::table::View;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The latest value of each key. A key is [words](word) joined by dots.
#[derive(Default)]
pub(crate) struct Store(BTreeMap<String, Bytes>);

impl Store {
    /// What follows `prefix` in each key that begins with it.
    pub fn keys_after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let from_prefix = self.0.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from_prefix.map_while(move |(key, _)| key.strip_prefix(prefix))
    }
}

impl View for Store {
    fn apply(&mut self, record: &BorrowedMessage<'_>, _: &str) {
        let Some(Ok(key)) = record.key().map(str::from_utf8) else { return };
        match record.payload() {
            Some(value) => self.0.insert(key.into(), Bytes::copy_from_slice(value)),
            None => self.0.remove(key),
        };
    }
}

/// Spells any text as one word of a key.
pub(crate) fn word(text: &str) -> impl Display {
    utf8_percent_encode(text, ESCAPED)
}

/// The text that a [`word`] spells.
pub(crate) fn text_of(word: &str) -> Cow<'_, str> {
    percent_decode_str(word).decode_utf8_lossy()
}
