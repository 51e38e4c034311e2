//! Choosing which streams to read next, and how much of each.
//!
//! `COUNT` applies to each stream of a read, so many streams with backlogs are read a few at a time.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use postroad_core::transport::Room;

use super::holding::Holding;

/// An entry's size is known only once it is read, so this is what bounds a read's memory.
const MOST_ENTRIES: usize = 32;
/// Entries of few messages, as a trickle of emits or a peer writes them, are read in larger
/// numbers. Reads of 32 would spend their time on round trips.
const MOST_THIN_ENTRIES: usize = 64;
/// A peer's entries take longer to parse, and gain from larger reads still.
const MOST_FOREIGN_ENTRIES: usize = 128;
/// An entry with fewer messages than this is thin.
const THIN: usize = 8;
/// How many such reads follow each other, two at a time, so that Redis and the decoder overlap.
const THIN_READS: usize = 16;
/// How many streams that had no backlog are looked at beside those that have.
const MOST_QUIET: usize = 32;
/// With thousands of streams each read takes more of them, so that all come up within so many reads.
const MOST_TURNS: usize = 32;

pub(super) struct Selection {
    pub streams: Vec<Arc<Holding>>,
    pub count: usize,
    /// How often the read is made.
    pub reads: usize,
    /// Whether it has every stream that may be read, so that the read may block.
    pub is_complete: bool,
}

pub(super) struct Selector {
    entry_messages: usize,
    entry_bytes: usize,
    /// Where the next turn begins, among streams with a backlog and among the rest.
    cursors: [usize; 2],
}

impl Default for Selector {
    /// Until entries have been seen they are taken to be as large as they get.
    fn default() -> Self {
        Self { entry_messages: 32, entry_bytes: 1 << 20, cursors: [0; 2] }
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
    pub fn select(&mut self, eligible: &[&Arc<Holding>], room: Room) -> Selection {
        let budget = self.entries_for(room);
        let (busy, quiet): (Vec<_>, Vec<_>) =
            eligible.iter().copied().partition(|holding| holding.has_backlog.load(SeqCst));
        let most_busy = budget.min(MOST_ENTRIES.max(busy.len() / MOST_TURNS));
        let mut streams = in_turn(&busy, most_busy, &mut self.cursors[0]);
        let sharing = if busy.is_empty() { quiet.len() } else { streams.len() };
        let most_quiet =
            if busy.is_empty() { usize::MAX } else { MOST_QUIET.max(quiet.len() / MOST_TURNS) };
        streams.extend(in_turn(&quiet, most_quiet, &mut self.cursors[1]));
        let has_thin_backlog = !busy.is_empty() && self.entry_messages < THIN;
        let most = match has_thin_backlog {
            true if busy.iter().all(|holding| holding.source.keys.is_foreign()) => {
                MOST_FOREIGN_ENTRIES
            }
            true => MOST_THIN_ENTRIES,
            false => MOST_ENTRIES,
        };
        // With 2, a stream that gives one entry is known to have no more.
        let count = (budget.min(most * 2) / sharing.max(1)).clamp(budget.min(2), most);
        let reads = if has_thin_backlog { budget / (count * sharing.max(1)) } else { 1 };
        let reads = reads.clamp(1, THIN_READS);
        Selection { is_complete: streams.len() == eligible.len(), streams, count, reads }
    }
}

fn in_turn(streams: &[&Arc<Holding>], most: usize, cursor: &mut usize) -> Vec<Arc<Holding>> {
    let (start, taken) = (*cursor % streams.len().max(1), most.min(streams.len()));
    *cursor = start + taken;
    streams.iter().cycle().skip(start).take(taken).map(|&holding| Arc::clone(holding)).collect()
}
