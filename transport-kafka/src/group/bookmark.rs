//! What a commit says about a partition: its offset, and in its metadata all that lies beyond.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD as BASE64};
use postroad_core::{SmolStr, transport::Progress};
use serde::{Deserialize, Serialize};

/// Kafka's default `offset.metadata.max.bytes`.
pub(super) const MAX_METADATA: usize = 4096;
/// The part of it that is kept for the runs.
const RUN_BITS: f64 = 18_000.0;
/// More than [`fits`] ever lets there be, so that false metadata causes no large allocation.
const MAX_UNSETTLED: i64 = 1 << 15;
/// How far past its last stored commit a holder may read. It is more than it usually gets through.
pub(super) const MAX_AHEAD: i64 = 50_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bookmark {
    /// All below it is settled, apart from `unsettled`. Nothing from it on is.
    pub next: i64,
    pub unsettled: BTreeSet<i64>,
    pub progress: BTreeMap<i64, Progress>,
    /// The replica that is reading. If the next one finds it here, it did not let go cleanly.
    pub holder: Option<SmolStr>,
    /// The offset and the timestamp of the last record that was read.
    pub last_read: Option<(i64, i64)>,
    /// A holder that died or lost its lease may have started the records below this.
    pub taken_until: i64,
    /// A replica died, and the cause may be below this offset.
    pub careful_until: i64,
    /// Of those records, the holder has started none from this offset on.
    pub granted: i64,
    /// Two replicas died with many records below this in hand, so they start a few at a time.
    pub narrow_until: i64,
    /// The deaths have been narrowed down to the unsettled records below this.
    pub suspect_until: i64,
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
    /// `careful_until`, `granted`, `narrow_until` and `suspect_until`.
    #[serde(skip_serializing_if = "Option::is_none")]
    caution: Option<[i64; 4]>,
    /// Each progress once, with the steps from the commit's offset to each record that has it.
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

impl Bookmark {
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
    pub fn excuse_holder(&mut self) {
        self.note_takeover();
        (self.holder, self.granted) = (None, 0);
        for progress in self.progress.values_mut() {
            progress.solo.take_if(|solo| {
                solo.starts = solo.starts.saturating_sub(1);
                solo.starts == 0
            });
        }
    }

    pub fn metadata(&self) -> String {
        let base = self.offset();
        let caution = [self.careful_until, self.granted, self.narrow_until, self.suspect_until];
        let mut metadata = Metadata {
            postroad: 1,
            holder: self.holder.clone(),
            runs: self.runs(),
            last: self.last_read,
            taken: (self.taken_until > base).then_some(self.taken_until),
            caution: Some(caution).filter(|limits| limits.iter().any(|&limit| limit > base)),
            progress: Vec::new(),
        };
        // What does not fit only costs attempts that start again. A solo run must be kept.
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

    /// Metadata that is not ours, as after a reset with Kafka's tools, says nothing.
    pub fn read(offset: i64, metadata: &str) -> Self {
        Self::parse(offset, metadata).unwrap_or_else(|| Self::at(offset))
    }

    fn parse(offset: i64, metadata: &str) -> Option<Self> {
        let Metadata { postroad: 1, holder, runs, last, taken, caution, progress } =
            serde_json::from_str(metadata).ok()?
        else {
            return None;
        };
        let [careful_until, granted, narrow_until, suspect_until] = caution.unwrap_or_default();
        let mut mark = Self {
            holder,
            last_read: last,
            taken_until: taken.unwrap_or_default(),
            careful_until,
            granted,
            narrow_until,
            suspect_until,
            ..Self::at(offset)
        };
        let mut bits = Bits { bytes: BASE64.decode(runs).ok()?, position: 0 };
        while let Some(unsettled) = bits.read_gamma() {
            if unsettled > MAX_UNSETTLED - mark.unsettled.len() as i64 {
                return None;
            }
            let end = mark.next.checked_add(unsettled)?;
            mark.unsettled.extend(mark.next..end);
            mark.next = end.checked_add(bits.read_gamma().unwrap_or(0))?;
        }
        for (progress, steps) in progress {
            let mut at = offset;
            for step in steps {
                at = at.checked_add(step)?;
                if mark.unsettled.contains(&at) {
                    mark.progress.insert(at, progress.clone());
                }
            }
        }
        Some(mark)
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
    /// As many zeros as `number` has digits after its first, and then its digits. Zero adds nothing.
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
