//! The keys and values that all services of a namespace share, on one compacted topic.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use rdkafka::{Message, message::BorrowedMessage};

use crate::table::View;

/// The latest value of each key. A key is [words](postroad_core::broker::Address::word) joined by dots.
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
