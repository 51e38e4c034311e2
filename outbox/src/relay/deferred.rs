//! Deferring the rows that a working broker keeps refusing, as for a topic without permission.
//!
//! They stay in the table as they are. Passes skip them, and the later rows of their keys, until it
//! is time to try them all again from the first.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, quality::RandomState};
use postroad_core::Envelope;
use tokio::time::Instant;

use super::selection::SeqRange;

/// New rows wait while the deferred ones are tried. So each try is followed by a pause of four times
/// its length, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// After this many refusals in a batch and no success, a subject's other rows are not offered.
const REFUSALS_OF_A_SUBJECT: usize = 100;

const HASH_BITS: u32 = 24;

/// Short hashes of a row's key and subject. They bound the memory for any number of rows. One that
/// collides only delays a row until the next try, which hashes anew.
#[derive(Clone, Copy)]
pub(super) struct RowHashes {
    pub key: Option<usize>,
    pub subject: usize,
}

#[derive(Default)]
pub(super) struct Deferred {
    hasher: RandomState,
    range: Option<SeqRange>,
    keys: BitSet,
    subjects: BitSet,
    try_began: Option<Instant>,
    next_try: Option<Instant>,
}

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.range.is_none()
    }

    pub fn hashes(&self, event: &Envelope) -> RowHashes {
        let short = |hash: u64| (hash >> (u64::BITS - HASH_BITS)) as usize;
        RowHashes {
            key: event.key.as_ref().map(|key| short(self.hasher.hash_one(key))),
            subject: short(self.hasher.hash_one((event.subject.as_str(), &event.target))),
        }
    }

    /// Whether a row must wait with the deferred ones.
    pub fn holds_back(&self, RowHashes { key, subject }: RowHashes) -> bool {
        self.subjects.contains(subject) || key.is_some_and(|key| self.keys.contains(key))
    }

    pub fn add(&mut self, rows: &[(i64, RowHashes)]) {
        for &(seq, RowHashes { key, .. }) in rows {
            self.try_began.get_or_insert_with(Instant::now);
            self.range = Some(SeqRange { first: seq, last: seq }.cover(self.range));
            if let Some(key) = key {
                self.keys.insert(key);
            }
        }
    }

    /// Defers the subjects that the broker refused throughout a batch. `answers` has the hash of each
    /// row's subject, and whether the broker took the row.
    pub fn defer_refused_subjects(&mut self, answers: &[(usize, bool)]) {
        let mut counts = HashMap::<_, [usize; 2]>::default();
        for &(subject, was_taken) in answers {
            counts.entry(subject).or_default()[usize::from(was_taken)] += 1;
        }
        for (subject, [refused, taken]) in counts {
            if refused >= REFUSALS_OF_A_SUBJECT && taken == 0 {
                self.subjects.insert(subject);
            }
        }
    }

    /// Sets the time of the next try. Call it only when a pass has reached the queue's newest rows.
    pub fn plan_next_try(&mut self) {
        let Some(began) = self.try_began.take() else { return };
        if !self.is_empty() {
            let pause = (began.elapsed() * 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.next_try.get_or_insert(Instant::now() + pause);
        }
    }

    pub fn next_try(&self) -> Option<Instant> {
        self.next_try
    }

    /// If it is time for another try, forgets the rows and tells where they are.
    pub fn take_due(&mut self) -> Option<SeqRange> {
        let now = Instant::now();
        if self.next_try.is_none_or(|due| now < due) {
            return None;
        }
        std::mem::replace(self, Self { try_began: Some(now), ..Self::default() }).range
    }
}

/// A set of short hashes, with a bit for each. It takes 2 MiB once it holds any.
#[derive(Default)]
struct BitSet(Vec<u8>);

impl BitSet {
    fn contains(&self, hash: usize) -> bool {
        self.0.get(hash / 8).is_some_and(|byte| byte & (1 << (hash % 8)) != 0)
    }

    fn insert(&mut self, hash: usize) {
        self.0.resize((1 << HASH_BITS) / 8, 0);
        self.0[hash / 8] |= 1 << (hash % 8);
    }
}
