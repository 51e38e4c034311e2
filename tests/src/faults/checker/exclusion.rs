//! Whether a key ever ran twice at once in live replicas of one service.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use super::{Report, Violation};
use crate::faults::history::{ActorId, Entry, Fact, Millis, Tag};

/// How long a process that stood still gets to cancel what it was running.
const WAKING: Millis = 250;

#[derive(Debug, Default)]
pub(super) struct Exclusion {
    /// Who runs each lane of each service.
    running: HashMap<(usize, Tag), Vec<ActorId>>,
    killed: HashSet<ActorId>,
    frozen_since: HashMap<ActorId, Millis>,
    absences: Vec<(ActorId, RangeInclusive<Millis>)>,
    overlaps: Vec<(Millis, Tag, [ActorId; 2])>,
}

impl Exclusion {
    pub fn read(&mut self, Entry { at, actor, fact }: Entry, service: Option<usize>) {
        match (fact, service) {
            (Fact::Killed(id), _) => drop(self.killed.insert(id)),
            (Fact::Frozen(id), _) => drop(self.frozen_since.insert(id, at)),
            (Fact::Thawed(id), _) => {
                let since = self.frozen_since.remove(&id);
                self.absences.extend(since.map(|since| (id, since..=at + WAKING)));
            }
            // Leases went with the streams, so nothing could keep two replicas apart.
            (Fact::Lifted(fault), _) if fault.deletes_streams() => self.overlaps.clear(),
            (Fact::Stalled(millis), _) => {
                self.absences.push((actor, at.saturating_sub(millis)..=at + WAKING));
            }
            (Fact::Started(tag, _), Some(service)) if tag.key().is_some() => {
                let running = self.running.entry((service, tag.lane())).or_default();
                running.retain(|other| !self.killed.contains(other));
                self.overlaps.extend(running.iter().map(|&other| (at, tag, [other, actor])));
                running.push(actor);
            }
            (Fact::Ended(tag, _), Some(service)) => {
                if let Some(running) = self.running.get_mut(&(service, tag.lane()))
                    && let Some(own) = running.iter().position(|&other| other == actor)
                {
                    running.swap_remove(own);
                }
            }
            _ => {}
        }
    }

    /// A stall is known only once it is over, so overlaps are judged at the end.
    pub fn conclude(mut self, report: &mut Report) {
        self.absences.extend(self.frozen_since.iter().map(|(&id, &at)| (id, at..=Millis::MAX)));
        for (at, tag, replicas) in self.overlaps {
            let is_excuse = |(id, time): &(ActorId, RangeInclusive<Millis>)| {
                replicas.contains(id) && time.contains(&at)
            };
            if replicas[0] != replicas[1] && self.absences.iter().any(is_excuse) {
                report.frozen_overlaps += 1;
            } else {
                report.violations.push(Violation::Overlap(tag, replicas));
            }
        }
    }
}
