//! The checker's verdict and figures.

use std::{collections::BTreeMap, fmt};

use crate::faults::{
    Fault,
    actor::Role,
    history::{ActorId, Millis, Tag},
};

const MOST_SHOWN: usize = 20;

/// A broken guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// The service neither handled a confirmed event nor has it as a dead letter.
    Lost(Role, Tag),
    /// An event first started, or took effect, before an earlier one of its key had finished.
    Reordered {
        /// Where.
        service: Role,
        /// The event that was confirmed first.
        earlier: Tag,
        /// The one that did not wait for it.
        later: Tag,
    },
    /// This event started while its key was running, and both replicas were live.
    Overlap(Tag, [ActorId; 2]),
    /// A confirmed event stood still for 30 s or more in which health reported no problem.
    SilentStall {
        /// Where.
        service: Role,
        /// The event.
        tag: Tag,
        /// When it began to stand still.
        since: Millis,
        /// How much of the standstill no problem explains.
        silence: Millis,
    },
    /// Redis evicted confirmed events, and no process counted a loss.
    SilentEviction,
    /// A call got an answer that no handler gave to it.
    WrongReply {
        /// The call.
        call: Tag,
        /// The call that the answer names.
        reply: Tag,
    },
    /// An event was delivered though its transaction did not commit.
    Uncommitted(Tag),
    /// A committed event had so many effects through the inbox, and not one.
    Effects(Tag, u32),
    /// So many events were left in the broker or the outbox.
    Pending(Role, u64),
    /// A process panicked, or ended by itself.
    Crash(ActorId),
}

/// What a history shows.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Empty if every guarantee held.
    pub violations: Vec<Violation>,
    /// The time of the last entry.
    pub duration: Millis,
    /// Emits that were confirmed, those to the outbox included.
    pub confirmed: u64,
    /// Events whose transaction committed.
    pub rows: u64,
    /// Successful runs beyond the first, for each event and service.
    pub duplicates: u64,
    /// Of confirmed events, in all services.
    pub dead_letters: u64,
    /// Those of them that were blamed for their replicas' deaths.
    pub convictions: u64,
    /// Keys that moved on while a process that stood still had a run open.
    pub frozen_overlaps: u64,
    /// The longest that a confirmed event waited, with no older or overdue one finished meanwhile.
    pub longest_standstill: Millis,
    /// The most time within one standstill in which health reported no problem.
    pub longest_silence: Millis,
    /// Events and dead letters that Redis deleted under an `allkeys-*` policy, for each service.
    pub evicted: u64,
    /// How often a process counted a loss of data.
    pub losses_reported: u64,
    /// Calls that got a handler's reply or error.
    pub calls_answered: u64,
    /// Calls that got neither.
    pub calls_unanswered: u64,
    /// Runs of a call beyond its first.
    pub calls_rerun: u64,
    /// For each fault, shortest first: from its end until all that was confirmed by then is done.
    pub recoveries: BTreeMap<Fault, Vec<Millis>>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = [
            ("seconds", self.duration / 1000),
            ("faults", self.recoveries.values().map(|times| times.len() as u64).sum()),
            ("confirmed events", self.confirmed),
            ("  through the outbox", self.rows),
            ("duplicate runs", self.duplicates),
            ("dead letters", self.dead_letters),
            ("  blamed for deaths", self.convictions),
            ("runs open in a freeze", self.frozen_overlaps),
            ("longest standstill, ms", self.longest_standstill),
            ("  with no problem shown", self.longest_silence),
            ("evicted by Redis", self.evicted),
            ("losses reported", self.losses_reported),
            ("calls answered", self.calls_answered),
            ("calls unanswered", self.calls_unanswered),
            ("calls run again", self.calls_rerun),
        ];
        figures.iter().try_for_each(|(name, value)| writeln!(f, "{name:<24}{value:>9}"))?;
        writeln!(f, "\n{:<24}{:>9}{:>12}{:>12}", "recovery from", "times", "median ms", "most ms")?;
        for (fault, times) in &self.recoveries {
            let (name, count) = (format!("{fault:?}"), times.len());
            writeln!(f, "{name:<24}{count:>9}{:>12}{:>12}", times[count / 2], times[count - 1])?;
        }
        writeln!(f, "\n{:<24}{:>9}", "violations", self.violations.len())?;
        self.violations.iter().take(MOST_SHOWN).try_for_each(|one| writeln!(f, "  {one:?}"))
    }
}
