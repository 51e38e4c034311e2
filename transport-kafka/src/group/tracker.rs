//! Which of a partition's records are settled, and which may be handed to the engine.

use std::ops::Range;

use postroad_core::{SmolStr, transport::Progress};

use super::commit_state::{CommitState, MAX_AHEAD, fits};

/// How many records one commit announces during a [search for poison](super::commit_state::PoisonSearch).
/// Faster handlers get larger steps.
const STEP: Range<i64> = 16..512;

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
pub(super) struct OffsetTracker {
    state: CommitState,
    /// Records below it have been seen under this lease.
    cursor: i64,
    in_flight: usize,
    released: Vec<i64>,
    /// The state's `next` in the last commit that the broker has stored.
    stored_next: i64,
    /// The search's `announced_until` in the last commit that the broker has stored.
    stored_announced_until: i64,
    settled_since_step: i64,
    has_changed: bool,
}

impl OffsetTracker {
    /// Takes up a partition whose log ends at `end`. With `may_hold_poison`, a takeover starts a search for poison.
    pub fn open(
        mut state: CommitState,
        replica: &SmolStr,
        end: i64,
        may_hold_poison: bool,
    ) -> Self {
        if state.holder.as_ref() == Some(replica) {
            state.forget_living_holder();
        }
        let is_takeover = state.holder.replace(replica.clone()).is_some();
        let announced_until = std::mem::take(&mut state.poison.announced_until);
        if is_takeover {
            state.note_takeover();
            if may_hold_poison {
                narrow_down(&mut state, announced_until);
                state.poison.watched_until = end.min(state.next.saturating_add(MAX_AHEAD));
            }
        }
        state.taken_until = state.taken_until.min(end);
        Self {
            cursor: state.offset(),
            stored_next: state.next,
            state,
            in_flight: 0,
            released: Vec::new(),
            stored_announced_until: 0,
            settled_since_step: 0,
            has_changed: true,
        }
    }

    /// Where reading goes on.
    pub fn cursor(&self) -> i64 {
        self.cursor
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn has_room_for(&self, offset: i64) -> bool {
        let oldest = self.state.unsettled.first().copied().unwrap_or(offset);
        offset < self.state.next || fits(self.state.unsettled.len() + 1, offset + 1 - oldest)
    }

    /// Decides on the next record of the log. One that must wait is offered again.
    pub fn admit(&mut self, offset: i64) -> Admission {
        if offset < self.cursor {
            return Admission::Skip;
        }
        self.forget_gone(offset);
        if offset < self.state.next && !self.state.unsettled.contains(&offset) {
            self.cursor = offset + 1;
            return Admission::Skip;
        }
        if !self.has_room_for(offset) {
            return Admission::Full;
        }
        if offset >= self.stored_next.saturating_add(MAX_AHEAD) {
            // The log may have a long gap here, which the commit must pass.
            self.state.next = self.state.next.max(offset);
            self.has_changed = true;
            return Admission::AwaitCommit;
        }
        if (self.stored_announced_until..self.state.poison.watched_until).contains(&offset) {
            if offset >= self.state.poison.announced_until {
                let pace = std::mem::take(&mut self.settled_since_step) * 2;
                let most = if offset < self.state.poison.small_steps_until {
                    STEP.start
                } else {
                    STEP.end
                };
                self.state.poison.announced_until = offset + pace.clamp(STEP.start, most);
                self.has_changed = true;
            }
            return Admission::AwaitCommit;
        }
        self.state.unsettled.insert(offset);
        self.cursor = offset + 1;
        self.state.next = self.state.next.max(self.cursor);
        self.in_flight += 1;
        self.has_changed = true;
        // The engine runs a record in isolation from its second takeover on.
        let is_candidate = offset < self.state.poison.candidates_until;
        Admission::Deliver {
            takeovers: if is_candidate { 2 } else { (offset < self.state.taken_until).into() },
            progress: self.state.progress.get(&offset).cloned().map(Box::new),
        }
    }

    /// Notes the timestamp of a record that was admitted.
    pub fn note_read(&mut self, offset: i64, timestamp: i64) {
        self.state.last_read = self.state.last_read.max(Some((offset, timestamp)));
    }

    /// Passes the offsets below `position`, which hold nothing for a reader: the markers that end
    /// transactions, and aborted records.
    pub fn skip_to(&mut self, position: i64) {
        if position > self.cursor && self.has_room_for(position - 1) {
            self.forget_gone(position);
            self.cursor = position;
            self.state.next = self.state.next.max(position);
            self.has_changed = true;
        }
    }

    /// Compaction or retention may have removed records that an earlier holder left unsettled.
    fn forget_gone(&mut self, next_in_log: i64) {
        while next_in_log > self.cursor
            && let Some(&gone) = self.state.unsettled.range(self.cursor..next_in_log).next()
        {
            self.forget(gone);
        }
    }

    /// Notes that the lease has run out, which cancels what was started.
    pub fn note_lapse(&mut self) {
        self.state.taken_until = self.state.taken_until.max(self.cursor);
    }

    pub fn done(&mut self, offset: i64) {
        self.in_flight -= 1;
        self.settled_since_step += 1;
        self.forget(offset);
    }

    pub fn release(&mut self, offset: i64) {
        self.in_flight -= 1;
        self.released.push(offset);
    }

    pub fn note(&mut self, offset: i64, progress: Progress) {
        if progress == Progress::default() {
            self.state.progress.remove(&offset);
        } else if self.state.unsettled.contains(&offset) {
            self.state.progress.insert(offset, progress);
        }
        self.has_changed = true;
    }

    /// Counts the records in flight as settled, so that the next holder leaves them to this replica.
    pub fn detach(&mut self) {
        self.released.sort_unstable();
        let stays =
            |offset: &i64| *offset >= self.cursor || self.released.binary_search(offset).is_ok();
        self.state.unsettled.retain(stays);
    }

    /// The next commit says that the partition was let go cleanly.
    pub fn close(&mut self) {
        self.state.holder = None;
        self.state.poison.announced_until = 0;
        self.has_changed = true;
    }

    fn forget(&mut self, offset: i64) {
        self.state.unsettled.remove(&offset);
        self.state.progress.remove(&offset);
        self.has_changed = true;
    }

    /// Returns the state to commit if it has changed since the last call, or in any case with `always`.
    pub fn take_changes(&mut self, always: bool) -> Option<CommitState> {
        (std::mem::take(&mut self.has_changed) || always).then(|| self.state.clone())
    }

    /// Reports what became of the commit of `state`.
    pub fn committed(&mut self, state: &CommitState, is_stored: bool) {
        if is_stored {
            self.stored_announced_until = state.poison.announced_until;
            self.stored_next = state.next;
        } else {
            self.has_changed = true;
        }
    }
}

/// Narrows the search down to the records that a holder had announced before it died.
///
/// A candidate runs in isolation, which takes two commits. Many candidates would hold the service up
/// for minutes, so a large range is first run again in small steps.
fn narrow_down(state: &mut CommitState, announced_until: i64) {
    let started_until = announced_until.min(state.poison.watched_until);
    let unsettled = state.unsettled.range(..started_until).count() as i64;
    let is_few = started_until.saturating_sub(state.next).max(0) <= STEP.start - unsettled;
    let candidates_until =
        if is_few { started_until } else { started_until.min(state.poison.small_steps_until) };
    state.poison.candidates_until = state.poison.candidates_until.max(candidates_until);
    state.poison.small_steps_until = state.poison.small_steps_until.max(started_until);
}
