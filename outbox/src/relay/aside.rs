//! Rows that a working broker keeps refusing, as for a topic without permission.
//!
//! They stay in the table as they are. Passes step over them, and over the later rows of their
//! keys, until it is time to try them all again from the first.

use std::{hash::BuildHasher, time::Duration};

use foldhash::{HashMap, quality::RandomState};
use postroad_core::Envelope;
use tokio::time::Instant;

use super::news::Span;

/// New rows wait while those set aside are tried, so a try is followed by a pause of four times its
/// length, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// After this many refusals in a batch and no success, a subject's other rows are not offered.
const REFUSALS_OF_A_SUBJECT: usize = 100;

const MARK_BITS: u32 = 24;

/// Short hashes of a row's key and subject. They bound the memory for any number of rows. One that
/// collides only delays a row until the next try, which hashes anew.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub key: Option<usize>,
    pub subject: usize,
}

#[derive(Default)]
pub(super) struct Aside {
    hasher: RandomState,
    span: Option<Span>,
    keys: MarkSet,
    subjects: MarkSet,
    try_began: Option<Instant>,
    next_try: Option<Instant>,
}

impl Aside {
    pub fn is_empty(&self) -> bool {
        self.span.is_none()
    }

    pub fn marks(&self, event: &Envelope) -> Marks {
        let short = |hash: u64| (hash >> (u64::BITS - MARK_BITS)) as usize;
        Marks {
            key: event.key.as_ref().map(|key| short(self.hasher.hash_one(key))),
            subject: short(self.hasher.hash_one((event.subject.as_str(), &event.target))),
        }
    }

    /// Whether a row must wait with those that are set aside.
    pub fn holds_back(&self, Marks { key, subject }: Marks) -> bool {
        self.subjects.contains(subject) || key.is_some_and(|key| self.keys.contains(key))
    }

    pub fn add(&mut self, rows: &[(i64, Marks)]) {
        for &(seq, Marks { key, .. }) in rows {
            self.try_began.get_or_insert_with(Instant::now);
            self.span = Some(Span { first: seq, last: seq }.cover(self.span));
            key.into_iter().for_each(|key| self.keys.insert(key));
        }
    }

    /// Takes a batch's answers: the mark of each row's subject, and whether the broker took the row.
    pub fn note_refused_subjects(&mut self, answers: &[(usize, bool)]) {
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

    /// Sets the time of the next try. Call it only when a pass has reached the lane's newest rows.
    pub fn plan_next_try(&mut self) {
        if let Some(began) = self.try_began.take().filter(|_| !self.is_empty()) {
            let pause = (began.elapsed() * 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.next_try.get_or_insert(Instant::now() + pause);
        }
    }

    pub fn next_try(&self) -> Option<Instant> {
        self.next_try
    }

    /// If it is time for another try, forgets the rows and tells where they are.
    pub fn take_due(&mut self) -> Option<Span> {
        let now = Instant::now();
        self.next_try.filter(|due| *due <= now)?;
        std::mem::replace(self, Self { try_began: Some(now), ..Self::default() }).span
    }
}

/// A bit for each mark: 2 MiB once it holds any.
#[derive(Default)]
struct MarkSet(Vec<u8>);

impl MarkSet {
    fn contains(&self, mark: usize) -> bool {
        self.0.get(mark / 8).is_some_and(|byte| byte & (1 << (mark % 8)) != 0)
    }

    fn insert(&mut self, mark: usize) {
        self.0.resize((1 << MARK_BITS) / 8, 0);
        self.0[mark / 8] |= 1 << (mark % 8);
    }
}
