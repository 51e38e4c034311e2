//! What a commit says about a partition: its offset, and in its metadata all that lies beyond.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD as BASE64};
use postroad_core::{SmolStr, transport::Progress};
use serde::{Deserialize, Serialize};

/// Kafka's default `offset.metadata.max.bytes`.
pub(super) const MAX_METADATA: usize = 4096;
/// How many bits of the metadata may describe which records are unsettled.
const RUN_BITS: f64 = 18_000.0;
/// [`fits`] never allows this many unsettled records. The limit keeps false metadata from causing a
/// large allocation.
const MAX_UNSETTLED: i64 = 1 << 15;
/// How far past its last stored commit a holder may read. It is more than it usually gets through.
pub(super) const MAX_AHEAD: i64 = 50_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CommitState {
    /// The first offset that has not been read. Every record below it is settled, unless it is in
    /// `unsettled`.
    pub next: i64,
    pub unsettled: BTreeSet<i64>,
    pub progress: BTreeMap<i64, Progress>,
    /// The replica that reads the partition. A replica that finds another one here knows that the
    /// other did not let go cleanly.
    pub holder: Option<SmolStr>,
    /// The offset and the timestamp of the last record that was read.
    pub last_read: Option<(i64, i64)>,
    /// A holder that died or lost its lease may have started the records below this.
    pub taken_until: i64,
    pub poison: PoisonSearch,
}

/// The search for a poison record, which is one that kills the process that handles it.
///
/// Kafka does not count deliveries. After a holder has died, the next one therefore commits which
/// records it is about to start. If it dies too, the third knows that the poison is among those.
/// Each field is an offset, and covers the records below it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[i64; 4]", into = "[i64; 4]")]
pub(crate) struct PoisonSearch {
    /// These records may hold the poison, so each must be announced before it starts.
    pub watched_until: i64,
    /// The present holder has announced these, and has started no later one that is watched.
    pub announced_until: i64,
    /// A holder died after announcing many of these, so they are now announced a few at a time.
    pub small_steps_until: i64,
    /// A holder died after announcing only a few. Those that are unsettled now run in isolation.
    pub candidates_until: i64,
}

impl From<[i64; 4]> for PoisonSearch {
    fn from(offsets: [i64; 4]) -> Self {
        let [watched_until, announced_until, small_steps_until, candidates_until] = offsets;
        Self { watched_until, announced_until, small_steps_until, candidates_until }
    }
}

impl From<PoisonSearch> for [i64; 4] {
    fn from(search: PoisonSearch) -> Self {
        [
            search.watched_until,
            search.announced_until,
            search.small_steps_until,
            search.candidates_until,
        ]
    }
}

impl PoisonSearch {
    fn is_over_at(&self, offset: i64) -> bool {
        <[i64; 4]>::from(self.clone()).iter().all(|&until| until <= offset)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Metadata {
    postroad: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    holder: Option<SmolStr>,
    #[serde(skip_serializing_if = "String::is_empty")]
    runs: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    last: Option<(i64, i64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    taken: Option<i64>,
    #[serde(rename = "caution", skip_serializing_if = "Option::is_none")]
    poison: Option<PoisonSearch>,
    /// Each distinct progress, and the records that have it. A record is given as its distance from
    /// the one before it in the list, and the first as its distance from the commit's offset.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    progress: Vec<(Progress, Vec<i64>)>,
}

/// Whether `count` unsettled records among `span` offsets fit the metadata, in whatever order they
/// are settled.
pub(super) fn fits(count: usize, span: i64) -> bool {
    // A run of length n takes at most 2 log2(n) + 1 bits, which is at most 1.5 n.
    let (count, span) = (count as f64, span as f64);
    1.5 * span <= RUN_BITS || count * (2.0 * (span / count).log2() + 3.0) <= RUN_BITS
}

impl CommitState {
    pub fn at(offset: i64) -> Self {
        Self { next: offset, ..Self::default() }
    }

    /// The offset to commit: that of the oldest record that is not settled.
    pub fn offset(&self) -> i64 {
        self.unsettled.first().copied().unwrap_or(self.next)
    }

    /// Takes note that the holder may have started more than its last commit says.
    pub fn note_takeover(&mut self) {
        self.taken_until = self.taken_until.max(self.next.saturating_add(MAX_AHEAD));
    }

    /// Takes note that the holder has lost its lease but lives, so that no record is blamed for it.
    pub fn forget_living_holder(&mut self) {
        self.note_takeover();
        self.holder = None;
        self.poison.announced_until = 0;
        for progress in self.progress.values_mut() {
            if let Some(solo) = &mut progress.solo {
                solo.starts = solo.starts.saturating_sub(1);
                if solo.starts == 0 {
                    progress.solo = None;
                }
            }
        }
    }

    pub fn metadata(&self) -> String {
        let base = self.offset();
        let mut metadata = Metadata {
            postroad: 1,
            holder: self.holder.clone(),
            runs: self.runs(),
            last: self.last_read,
            taken: (self.taken_until > base).then_some(self.taken_until),
            poison: if self.poison.is_over_at(base) { None } else { Some(self.poison.clone()) },
            progress: Vec::new(),
        };
        // If some progress does not fit, those records only get their attempts again. A run in
        // isolation goes first, because without it a poison record would never be found.
        let mut entries: Vec<_> = self.progress.iter().collect();
        entries.sort_by_key(|(_, progress)| progress.solo.is_none());
        entries.truncate(MAX_METADATA / 2);
        loop {
            metadata.progress = group_progress(base, &entries);
            let text = serde_json::to_string(&metadata).unwrap_or_default();
            if text.len() <= MAX_METADATA || entries.is_empty() {
                return text;
            }
            entries.truncate(entries.len() * 3 / 4);
        }
    }

    /// The lengths of the unsettled and settled runs, in turn, in Elias gamma code.
    fn runs(&self) -> String {
        let mut bits = Bits::default();
        let mut offsets = self.unsettled.iter().copied().peekable();
        while let Some(start) = offsets.next() {
            let mut end = start + 1;
            while offsets.next_if_eq(&end).is_some() {
                end += 1;
            }
            bits.push_gamma(end - start);
            bits.push_gamma(offsets.peek().unwrap_or(&self.next) - end);
        }
        BASE64.encode(bits.bytes)
    }

    /// Reads a commit. Metadata that is not ours, as after a reset with Kafka's tools, is ignored.
    pub fn read(offset: i64, metadata: &str) -> Self {
        Self::parse(offset, metadata).unwrap_or_else(|| Self::at(offset))
    }

    fn parse(offset: i64, metadata: &str) -> Option<Self> {
        let Metadata { postroad: 1, holder, runs, last, taken, poison, progress } =
            serde_json::from_str(metadata).ok()?
        else {
            return None;
        };
        let mut state = Self {
            holder,
            last_read: last,
            taken_until: taken.unwrap_or_default(),
            poison: poison.unwrap_or_default(),
            ..Self::at(offset)
        };
        let mut bits = Bits { bytes: BASE64.decode(runs).ok()?, position: 0 };
        while let Some(unsettled) = bits.read_gamma() {
            if unsettled > MAX_UNSETTLED - state.unsettled.len() as i64 {
                return None;
            }
            let end = state.next.checked_add(unsettled)?;
            state.unsettled.extend(state.next..end);
            state.next = end.checked_add(bits.read_gamma().unwrap_or(0))?;
        }
        for (progress, steps) in progress {
            let mut at = offset;
            for step in steps {
                at = at.checked_add(step)?;
                if state.unsettled.contains(&at) {
                    state.progress.insert(at, progress.clone());
                }
            }
        }
        Some(state)
    }
}

fn group_progress(base: i64, entries: &[(&i64, &Progress)]) -> Vec<(Progress, Vec<i64>)> {
    let mut groups = Vec::<(&Progress, Vec<i64>, i64)>::new();
    for &(&offset, progress) in entries {
        match groups.iter_mut().find(|(own, ..)| *own == progress) {
            Some((_, steps, last)) => steps.push(offset - std::mem::replace(last, offset)),
            None => groups.push((progress, vec![offset - base], offset)),
        }
    }
    groups.into_iter().map(|(progress, steps, _)| (progress.clone(), steps)).collect()
}

/// A string of bits, the highest of each byte first.
#[derive(Default)]
struct Bits {
    bytes: Vec<u8>,
    position: usize,
}

impl Bits {
    /// Appends a zero for each binary digit of `number` after its first, and then its digits. The
    /// number zero appends nothing.
    fn push_gamma(&mut self, number: i64) {
        let Some(highest) = number.checked_ilog2() else { return };
        self.position += highest as usize;
        for digit in (0..=highest).rev() {
            self.bytes.resize(self.position / 8 + 1, 0);
            self.bytes[self.position / 8] |=
                ((number >> digit & 1) as u8) << (7 - self.position % 8);
            self.position += 1;
        }
    }

    fn read_bit(&mut self) -> Option<i64> {
        let bit = self.bytes.get(self.position / 8)? >> (7 - self.position % 8) & 1;
        self.position += 1;
        Some(bit.into())
    }

    fn read_gamma(&mut self) -> Option<i64> {
        let mut zeros = 0;
        while self.read_bit()? == 0 {
            zeros += 1;
        }
        (0..zeros).try_fold(1_i64, |number, _| Some(number.checked_mul(2)? | self.read_bit()?))
    }
}
