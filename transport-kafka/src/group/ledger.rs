//! Which of a partition's records are settled, and which may be handed to the engine.

use std::ops::Range;

use postroad_core::{SmolStr, transport::Progress};

use super::bookmark::{Bookmark, MAX_AHEAD, fits};

/// How many records one commit lets through after a takeover. Faster handlers get more.
const GRANT: Range<i64> = 16..512;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Deliver {
        takeovers: u32,
        progress: Option<Box<Progress>>,
    },
    /// It was settled under an earlier holder.
    Skip,
    /// A commit must first say that it may start, so that the next holder knows after a crash.
    AwaitCommit,
    /// The metadata could not describe more, until some are settled.
    Full,
}

#[derive(Debug)]
pub(super) struct Ledger {
    mark: Bookmark,
    /// Records below it have been seen under this lease.
    cursor: i64,
    in_hand: usize,
    released: Vec<i64>,
    /// The bookmark's `next` as the broker has it.
    stored_next: i64,
    /// How much of the bookmark's grant the broker has.
    granted: i64,
    settled_since_grant: i64,
    has_changed: bool,
}

impl Ledger {
    /// Takes up a partition whose log ends at `end`. With `blame`, looks for a record that kills.
    pub fn open(mut mark: Bookmark, replica: &SmolStr, end: i64, blame: bool) -> Self {
        if mark.holder.as_ref() == Some(replica) {
            mark.excuse_holder();
        }
        let is_takeover = mark.holder.replace(replica.clone()).is_some();
        let granted = std::mem::take(&mut mark.granted);
        if is_takeover {
            mark.note_takeover();
            if blame {
                narrow_down(&mut mark, granted);
                mark.careful_until = end.min(mark.next.saturating_add(MAX_AHEAD));
            }
        }
        mark.taken_until = mark.taken_until.min(end);
        Self {
            cursor: mark.offset(),
            stored_next: mark.next,
            mark,
            in_hand: 0,
            released: Vec::new(),
            granted: 0,
            settled_since_grant: 0,
            has_changed: true,
        }
    }

    /// Where reading goes on.
    pub fn cursor(&self) -> i64 {
        self.cursor
    }

    pub fn in_hand(&self) -> usize {
        self.in_hand
    }

    pub fn has_room_for(&self, offset: i64) -> bool {
        let oldest = self.mark.unsettled.first().copied().unwrap_or(offset);
        offset < self.mark.next || fits(self.mark.unsettled.len() + 1, offset + 1 - oldest)
    }

    /// Decides on the next record of the log. One that must wait is offered again.
    pub fn admit(&mut self, offset: i64) -> Admission {
        if offset < self.cursor {
            return Admission::Skip;
        }
        self.forget_gone(offset);
        if offset < self.mark.next && !self.mark.unsettled.contains(&offset) {
            self.cursor = offset + 1;
            return Admission::Skip;
        }
        if !self.has_room_for(offset) {
            return Admission::Full;
        }
        if offset >= self.stored_next.saturating_add(MAX_AHEAD) {
            // The log may have a long gap here, which the commit must pass.
            self.mark.next = self.mark.next.max(offset);
            self.has_changed = true;
            return Admission::AwaitCommit;
        }
        if (self.granted..self.mark.careful_until).contains(&offset) {
            if offset >= self.mark.granted {
                let pace = std::mem::take(&mut self.settled_since_grant) * 2;
                let most = if offset < self.mark.narrow_until { GRANT.start } else { GRANT.end };
                self.mark.granted = offset + pace.clamp(GRANT.start, most);
                self.has_changed = true;
            }
            return Admission::AwaitCommit;
        }
        self.mark.unsettled.insert(offset);
        self.cursor = offset + 1;
        self.mark.next = self.mark.next.max(self.cursor);
        self.in_hand += 1;
        self.has_changed = true;
        let is_suspect = offset < self.mark.suspect_until;
        Admission::Deliver {
            takeovers: if is_suspect { 2 } else { (offset < self.mark.taken_until).into() },
            progress: self.mark.progress.get(&offset).cloned().map(Box::new),
        }
    }

    /// Notes the timestamp of a record that was admitted.
    pub fn note_read(&mut self, offset: i64, timestamp: i64) {
        self.mark.last_read = self.mark.last_read.max(Some((offset, timestamp)));
    }

    /// Passes the offsets below `position`, which hold nothing for a reader: the markers that end
    /// transactions, and aborted records.
    pub fn skip_to(&mut self, position: i64) {
        if position > self.cursor && self.has_room_for(position - 1) {
            self.forget_gone(position);
            self.cursor = position;
            self.mark.next = self.mark.next.max(position);
            self.has_changed = true;
        }
    }

    /// Compaction or retention may have removed records that an earlier holder left unsettled.
    fn forget_gone(&mut self, next_in_log: i64) {
        while next_in_log > self.cursor
            && let Some(&gone) = self.mark.unsettled.range(self.cursor..next_in_log).next()
        {
            self.forget(gone);
        }
    }

    /// Notes that the lease has run out, which cancels what was started.
    pub fn note_lapse(&mut self) {
        self.mark.taken_until = self.mark.taken_until.max(self.cursor);
    }

    pub fn done(&mut self, offset: i64) {
        self.in_hand -= 1;
        self.settled_since_grant += 1;
        self.forget(offset);
    }

    pub fn release(&mut self, offset: i64) {
        self.in_hand -= 1;
        self.released.push(offset);
    }

    pub fn note(&mut self, offset: i64, progress: Progress) {
        if progress == Progress::default() {
            self.mark.progress.remove(&offset);
        } else if self.mark.unsettled.contains(&offset) {
            self.mark.progress.insert(offset, progress);
        }
        self.has_changed = true;
    }

    /// Counts what is in hand as settled, so that the next holder leaves it to this one.
    pub fn write_off(&mut self) {
        self.released.sort_unstable();
        let stays =
            |offset: &i64| *offset >= self.cursor || self.released.binary_search(offset).is_ok();
        self.mark.unsettled.retain(stays);
    }

    /// The next commit says that the partition was let go cleanly.
    pub fn close(&mut self) {
        (self.mark.holder, self.mark.granted, self.has_changed) = (None, 0, true);
    }

    fn forget(&mut self, offset: i64) {
        self.mark.unsettled.remove(&offset);
        self.mark.progress.remove(&offset);
        self.has_changed = true;
    }

    /// What to commit, if anything has changed since the last call, or `always`.
    pub fn changes(&mut self, always: bool) -> Option<Bookmark> {
        (std::mem::take(&mut self.has_changed) || always).then(|| self.mark.clone())
    }

    /// Reports what became of the commit of `mark`.
    pub fn committed(&mut self, mark: &Bookmark, is_stored: bool) {
        if is_stored {
            self.granted = mark.granted;
            self.stored_next = mark.next;
        } else {
            self.has_changed = true;
        }
    }
}

/// Blames a death on the records below `granted` that were already under watch.
///
/// Suspects run alone, at two commits each. Many would hold the service up for minutes, so they
/// first go through in small steps.
fn narrow_down(mark: &mut Bookmark, granted: i64) {
    let started_until = granted.min(mark.careful_until);
    let unsettled = mark.unsettled.range(..started_until).count() as i64;
    let is_few = started_until.saturating_sub(mark.next).max(0) <= GRANT.start - unsettled;
    let suspect_until = if is_few { started_until } else { started_until.min(mark.narrow_until) };
    mark.suspect_until = mark.suspect_until.max(suspect_until);
    mark.narrow_until = mark.narrow_until.max(started_until);
}
