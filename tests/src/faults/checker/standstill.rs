//! Whether confirmed work ever stood still while health reported no problem.

use std::{collections::HashMap, ops::Range};

use super::{Report, Violation};
use crate::faults::{
    actor::Role,
    history::{ActorId, Entry, Fact, Kind, Millis, Tag},
};

/// How long work may stand still with no problem reported.
const LONGEST_SILENCE: Millis = 30_000;

/// Something that an operator can see, and that may hold work up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Problem {
    /// The process is starting, is not ready, or names a stall.
    Unhealthy(ActorId),
    /// The process answers no probe.
    Frozen(ActorId),
    /// No replica of billing has the pattern of reversals, which `status` shows.
    RolledBack,
}

/// An event that a service has finished.
pub(super) struct Finished {
    pub tag: Tag,
    pub confirmed_at: Millis,
    pub finished_at: Millis,
}

#[derive(Debug, Default)]
pub(super) struct Standstills {
    roles: HashMap<ActorId, Role>,
    /// Every problem and its time, in the order of their starts.
    problems: Vec<(Problem, Range<Millis>)>,
    /// The places in `problems` of those that have not ended.
    open: HashMap<Problem, usize>,
}

impl Standstills {
    pub fn read(&mut self, Entry { at, actor, fact }: Entry) {
        match fact {
            Fact::Spawned(id, role) => {
                self.roles.insert(id, role);
                self.begin(Problem::Unhealthy(id), at);
            }
            Fact::Healthy(false) => self.begin(Problem::Unhealthy(actor), at),
            Fact::Healthy(true) | Fact::Stopping => self.end(Problem::Unhealthy(actor), at),
            Fact::Gone(id) => self.end(Problem::Unhealthy(id), at),
            Fact::Frozen(id) => self.begin(Problem::Frozen(id), at),
            Fact::Thawed(id) => self.end(Problem::Frozen(id), at),
            Fact::PatternRuns(false) => self.begin(Problem::RolledBack, at),
            Fact::PatternRuns(true) => self.end(Problem::RolledBack, at),
            _ => {}
        }
    }

    fn begin(&mut self, problem: Problem, at: Millis) {
        if !self.open.contains_key(&problem) {
            self.open.insert(problem, self.problems.len());
            self.problems.push((problem, at..Millis::MAX));
        }
    }

    fn end(&mut self, problem: Problem, at: Millis) {
        if let Some(place) = self.open.remove(&problem) {
            self.problems[place].1.end = at;
        }
    }

    /// Whether the problem could hold up the service's events of this kind.
    fn explains(&self, problem: Problem, service: Role, kind: Kind) -> bool {
        match problem {
            Problem::RolledBack => service == Role::Billing && kind == Kind::Reversal,
            Problem::Unhealthy(id) | Problem::Frozen(id) => match self.roles.get(&id) {
                Some(Role::Teller | Role::Relay) => kind == Kind::Row,
                role => role == Some(&service),
            },
        }
    }

    /// How much of `time` no problem explains. A problem that comes and goes excuses only its own time.
    fn silence_within(&self, time: Range<Millis>, service: Role, kind: Kind) -> Millis {
        let (mut silence, mut explained_until) = (0, time.start);
        for (problem, its_time) in &self.problems {
            if its_time.start < time.end && self.explains(*problem, service, kind) {
                silence += its_time.start.saturating_sub(explained_until);
                explained_until = explained_until.max(its_time.end);
            }
        }
        silence + time.end.saturating_sub(explained_until)
    }

    /// Judges all that a service has finished.
    ///
    /// An event stands still while the service finishes neither it, nor an older one, nor one that is
    /// overdue. So a wait in a stuck shard is a standstill, and one in a backlog that moves is not,
    /// in whatever order the backlog's shards are read.
    pub fn check(&self, service: Role, mut events: Vec<Finished>, report: &mut Report) {
        events.sort_by_key(|event| event.finished_at);
        // The events that ended last, each confirmed no later than all that have ended after it.
        let mut moves: Vec<&Finished> = Vec::new();
        let mut last_overdue = 0;
        for event in &events {
            while moves.last().is_some_and(|last| last.confirmed_at > event.confirmed_at) {
                moves.pop();
            }
            let last_move = moves.last().map_or(0, |older| older.finished_at).max(last_overdue);
            self.judge(
                service,
                event.tag,
                event.confirmed_at.max(last_move)..event.finished_at,
                report,
            );
            moves.push(event);
            if event.finished_at >= event.confirmed_at + LONGEST_SILENCE {
                last_overdue = event.finished_at;
            }
        }
    }

    fn judge(&self, service: Role, tag: Tag, time: Range<Millis>, report: &mut Report) {
        let (since, length) = (time.start, time.end.saturating_sub(time.start));
        report.longest_standstill = report.longest_standstill.max(length);
        // The many short ones can change nothing.
        if length <= report.longest_silence && length < LONGEST_SILENCE {
            return;
        }
        let silence = self.silence_within(time, service, tag.kind());
        report.longest_silence = report.longest_silence.max(silence);
        if silence >= LONGEST_SILENCE {
            report.violations.push(Violation::SilentStall { service, tag, since, silence });
        }
    }
}
