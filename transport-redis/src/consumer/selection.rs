//! Choosing which streams to read next, and how much of each.
//!
//! `COUNT` applies to each stream of a read, so many streams with backlogs are read a few at a time.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use postroad_core::transport::Room;

use super::stream::LeasedStream;

/// An entry's size is known only once it is read, so this is what bounds a read's memory.
const MOST_ENTRIES: usize = 32;
/// An entry with fewer messages than this is small. A backlog of small entries is read in larger
/// numbers, since reads of 32 would spend their time on round trips.
const SMALL: usize = 8;
/// How many reads of small entries follow each other. Two are in flight at a time, so that Redis
/// and the decoder work at once.
const MOST_READS: usize = 16;
/// How many streams that had no backlog are looked at beside those that have.
const MOST_QUIET: usize = 32;
/// With thousands of streams each read takes more of them, so that all come up within so many reads.
const MOST_TURNS: usize = 32;

pub(super) struct Selection {
    pub streams: Vec<Arc<LeasedStream>>,
    /// The most entries to read of each stream.
    pub count: usize,
    /// How often the read is made.
    pub reads: usize,
    /// Whether it has every stream that may be read, so that the read may block.
    pub is_complete: bool,
}

pub(super) struct Selector {
    entry_messages: usize,
    entry_bytes: usize,
    /// Where the next turn begins among the streams with a backlog.
    next_busy: usize,
    /// Where it begins among the rest.
    next_quiet: usize,
}

impl Default for Selector {
    /// Until entries have been seen they are taken to be as large as they get.
    fn default() -> Self {
        Self { entry_messages: 32, entry_bytes: 1 << 20, next_busy: 0, next_quiet: 0 }
    }
}

impl Selector {
    pub fn observe(&mut self, entries: usize, messages: usize, largest: usize) {
        if entries > 0 {
            self.entry_messages = messages.div_ceil(entries).max(1);
            self.entry_bytes = largest.max(self.entry_bytes / 2).max(1);
        }
    }

    /// The size that the next entries are expected to have.
    pub fn entry_bytes(&self) -> usize {
        self.entry_bytes
    }

    /// How many entries fit in `room`.
    pub fn entries_for(&self, room: Room) -> usize {
        (room.messages / self.entry_messages).min(room.bytes / self.entry_bytes).max(1)
    }

    /// `room` is the least that any of the streams' lanes has.
    pub fn select(&mut self, eligible: &[&Arc<LeasedStream>], room: Room) -> Selection {
        let budget = self.entries_for(room);
        let (busy, quiet): (Vec<_>, Vec<_>) =
            eligible.iter().copied().partition(|stream| stream.has_backlog.load(SeqCst));
        let most_busy = budget.min(MOST_ENTRIES.max(busy.len() / MOST_TURNS));
        let mut streams = in_turn(&busy, most_busy, &mut self.next_busy);
        let sharing = if busy.is_empty() { quiet.len() } else { streams.len() };
        let most_quiet =
            if busy.is_empty() { usize::MAX } else { MOST_QUIET.max(quiet.len() / MOST_TURNS) };
        streams.extend(in_turn(&quiet, most_quiet, &mut self.next_quiet));
        let has_small_backlog = !busy.is_empty() && self.entry_messages < SMALL;
        let most = if has_small_backlog {
            let limits = busy.iter().map(|stream| stream.source.format.most_small_entries());
            limits.min().unwrap_or(MOST_ENTRIES)
        } else {
            MOST_ENTRIES
        };
        // A stream counts as having a backlog when a read returns `count` entries of it. So the count
        // is at least 2, or every single event would look like a backlog.
        let count = (budget.min(most * 2) / sharing.max(1)).clamp(budget.min(2), most);
        let reads = if has_small_backlog { budget / (count * sharing.max(1)) } else { 1 };
        let reads = reads.clamp(1, MOST_READS);
        Selection { is_complete: streams.len() == eligible.len(), streams, count, reads }
    }
}

fn in_turn(
    streams: &[&Arc<LeasedStream>],
    most: usize,
    cursor: &mut usize,
) -> Vec<Arc<LeasedStream>> {
    let (start, taken) = (*cursor % streams.len().max(1), most.min(streams.len()));
    *cursor = start + taken;
    streams.iter().cycle().skip(start).take(taken).map(|&stream| Arc::clone(stream)).collect()
}
