//! One partition's records that were read and decoded, and wait for the engine.

use std::collections::VecDeque;

use crate::record::Incoming;

/// What an empty buffer may keep room for. A member can have thousands of them.
const KEPT_CAPACITY: usize = 4;

#[derive(Default)]
pub(super) struct Prefetch {
    records: VecDeque<(i64, Incoming)>,
    bytes: usize,
}

impl Prefetch {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn first_offset(&self) -> Option<i64> {
        self.records.front().map(|&(offset, _)| offset)
    }

    pub fn push(&mut self, offset: i64, incoming: Incoming) {
        self.bytes += incoming.envelope.size();
        self.records.push_back((offset, incoming));
    }

    pub fn pop(&mut self) -> Option<Incoming> {
        let (_, incoming) = self.records.pop_front()?;
        self.bytes -= incoming.envelope.size();
        Some(incoming)
    }

    /// Gives up the memory of a buffer that is empty.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            self.records.shrink_to(KEPT_CAPACITY);
        }
    }
}
