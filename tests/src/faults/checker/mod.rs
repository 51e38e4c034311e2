//! Reads a history, and says which guarantees it breaks.

mod exclusion;
mod report;
mod standstill;

use std::collections::{BTreeMap, HashMap, HashSet};

pub use report::{Report, Violation};

use super::{
    Fault,
    actor::Role,
    history::{ActorId, End, Entry, Fact, Kind, Millis, Tag},
};
use exclusion::Exclusion;
use standstill::{Finished, Standstills};

/// A place in the history.
type Line = u64;

/// Takes a history's entries in order, through [`Extend`].
#[derive(Debug, Default)]
pub struct Checker {
    line: Line,
    /// For each replica, its service's place in [`Role::SERVICES`].
    services: HashMap<ActorId, usize>,
    lanes: BTreeMap<Tag, Vec<Event>>,
    served: HashSet<Tag>,
    exclusion: Exclusion,
    standstills: Standstills,
    lifted: Vec<(Fault, Millis)>,
    /// What is known without looking back.
    report: Report,
}

#[derive(Clone, Debug, Default)]
struct Event {
    confirmed_at: Option<Millis>,
    is_committed: bool,
    effects: u32,
    first_effect: Option<Line>,
    tracks: [Track; Role::SERVICES.len()],
}

/// What one service did with an event.
#[derive(Clone, Debug, Default)]
struct Track {
    first_start: Option<Line>,
    /// Its first success or final failure.
    finish: Option<(Line, Millis)>,
    successes: u32,
    has_given_up: bool,
    is_dead_letter: bool,
}

impl Event {
    /// An emit that failed may be stored at any time, or never.
    fn is_owed(&self) -> bool {
        self.confirmed_at.is_some() || self.is_committed
    }

    /// Whether the broker may have held it when it last deleted streams.
    fn may_be_evicted(&self, last_eviction: Option<Millis>) -> bool {
        last_eviction.is_some_and(|end| self.confirmed_at.is_none_or(|at| at <= end))
    }
}

impl Track {
    fn is_lost(&self) -> bool {
        self.successes == 0 && !self.is_dead_letter
    }

    /// It became a dead letter though its handler did not ask for that: replicas died around it.
    fn is_convicted(&self) -> bool {
        self.is_dead_letter && !self.has_given_up
    }
}

impl Extend<Entry> for Checker {
    fn extend<I: IntoIterator<Item = Entry>>(&mut self, entries: I) {
        entries.into_iter().for_each(|entry| self.read(entry));
    }
}

impl Checker {
    /// Checks a whole history.
    pub fn check(history: impl IntoIterator<Item = Entry>) -> Report {
        let mut checker = Self::default();
        checker.extend(history);
        checker.report()
    }

    /// How many emits were confirmed so far.
    pub fn confirmed(&self) -> u64 {
        self.report.confirmed
    }

    fn event(&mut self, tag: Tag) -> &mut Event {
        let lane = self.lanes.entry(tag.lane()).or_default();
        lane.resize(lane.len().max(tag.place() + 1), Event::default());
        &mut lane[tag.place()]
    }

    fn read(&mut self, entry: Entry) {
        self.line += 1;
        self.report.duration = entry.at;
        let (line, service) = (self.line, self.services.get(&entry.actor).copied());
        self.exclusion.read(entry, service);
        self.standstills.read(entry);
        let place_of = |role| Role::SERVICES.iter().position(|&service| service == role);
        match (entry.fact, service) {
            (Fact::Spawned(id, role), _) => self.services.extend(place_of(role).map(|s| (id, s))),
            (Fact::Lifted(fault), _) => self.lifted.push((fault, entry.at)),
            (Fact::LossReported, _) => self.report.losses_reported += 1,
            (Fact::Crashed(id), _) => self.report.violations.push(Violation::Crash(id)),
            (Fact::Pending(role, count @ 1..), _) => {
                self.report.violations.push(Violation::Pending(role, count));
            }
            (Fact::Confirmed(tag), _) => {
                self.report.confirmed += 1;
                self.event(tag).confirmed_at = Some(entry.at);
            }
            (Fact::Started(tag, _), Some(service)) => {
                self.event(tag).tracks[service].first_start.get_or_insert(line);
            }
            (Fact::Ended(tag, end @ (End::Handled | End::GaveUp)), Some(service)) => {
                let track = &mut self.event(tag).tracks[service];
                track.finish.get_or_insert((line, entry.at));
                track.successes += u32::from(end == End::Handled);
                track.has_given_up |= end == End::GaveUp;
            }
            (Fact::DeadLetter(role, tag), _) => {
                let service = place_of(role).expect("only services have dead letters");
                self.event(tag).tracks[service].is_dead_letter = true;
            }
            (Fact::Committed(tag), _) => self.event(tag).is_committed = true,
            (Fact::Effect(tag), _) => {
                let event = self.event(tag);
                event.effects += 1;
                event.first_effect.get_or_insert(line);
            }
            (Fact::Served(tag), _) => {
                self.report.calls_rerun += u64::from(!self.served.insert(tag))
            }
            (Fact::Answered(call, reply), _) => {
                self.report.calls_answered += 1;
                if call != reply || !self.served.contains(&call) {
                    self.report.violations.push(Violation::WrongReply { call, reply });
                }
            }
            (Fact::Unanswered(_), _) => self.report.calls_unanswered += 1,
            _ => {}
        }
    }

    /// The verdict on all that was read.
    pub fn report(self) -> Report {
        let mut report = self.report;
        let last_eviction = self.lifted.iter().rfind(|(fault, _)| fault.deletes_streams());
        let last_eviction = last_eviction.map(|&(_, end)| end);
        for (&lane, events) in &self.lanes {
            let tagged =
                || events.iter().enumerate().map(|(place, event)| (lane.after(place), event));
            let (evictable, owed): (Vec<_>, Vec<_>) = tagged()
                .filter(|(_, event)| event.is_owed())
                .partition(|(_, event)| event.may_be_evicted(last_eviction));
            for (nth, service) in Role::SERVICES.into_iter().enumerate() {
                let tracks = || owed.iter().map(|&(tag, event)| (tag, &event.tracks[nth]));
                check_delivery(service, tracks(), &mut report);
                if lane.key().is_some() {
                    check_order(service, tracks(), &mut report);
                }
                let evicted = evictable.iter().filter(|(_, event)| event.tracks[nth].is_lost());
                report.evicted += evicted.count() as u64;
            }
            if lane.kind() == Kind::Row {
                check_effects(tagged(), last_eviction, &mut report);
            }
        }
        for (nth, service) in Role::SERVICES.into_iter().enumerate() {
            self.standstills.check(service, finished_by(nth, &self.lanes), &mut report);
        }
        if report.evicted > 0 && report.losses_reported == 0 {
            report.violations.push(Violation::SilentEviction);
        }
        self.exclusion.conclude(&mut report);
        report.recoveries = recoveries(self.lanes.values().flatten(), &self.lifted);
        report
    }
}

/// An event that was never finished is lost or a dead letter, and is judged as that.
fn finished_by(service: usize, lanes: &BTreeMap<Tag, Vec<Event>>) -> Vec<Finished> {
    let mut finished = Vec::new();
    for (lane, events) in lanes {
        for (place, event) in events.iter().enumerate() {
            if let Some(confirmed_at) = event.confirmed_at
                && let Some((_, finished_at)) = event.tracks[service].finish
            {
                finished.push(Finished { tag: lane.after(place), confirmed_at, finished_at });
            }
        }
    }
    finished
}

fn check_delivery<'a>(
    service: Role,
    tracks: impl Iterator<Item = (Tag, &'a Track)>,
    report: &mut Report,
) {
    for (tag, track) in tracks {
        report.duplicates += u64::from(track.successes.saturating_sub(1));
        report.dead_letters += u64::from(track.is_dead_letter);
        report.convictions += u64::from(track.is_convicted());
        if track.is_lost() {
            report.violations.push(Violation::Lost(service, tag));
        }
    }
}

/// An event's first start comes after the one before it has succeeded or failed for good.
fn check_order<'a>(
    service: Role,
    tracks: impl Iterator<Item = (Tag, &'a Track)>,
    report: &mut Report,
) {
    let mut previous: Option<(Tag, Line)> = None;
    for (tag, track) in tracks.filter(|(_, track)| !track.is_convicted()) {
        if let Some(((earlier, finished), started)) = previous.zip(track.first_start)
            && started < finished
        {
            report.violations.push(Violation::Reordered { service, earlier, later: tag });
        }
        previous = track.finish.map(|(line, _)| (tag, line)).or(previous);
    }
}

/// Each committed row has one effect, in the order of its key, and no other row is ever seen.
fn check_effects<'a>(
    rows: impl Iterator<Item = (Tag, &'a Event)>,
    last_eviction: Option<Millis>,
    report: &mut Report,
) {
    let mut previous: Option<(Tag, Line)> = None;
    for (tag, row) in rows {
        if !row.is_committed {
            if row.tracks.iter().any(|track| track.first_start.is_some() || track.is_dead_letter) {
                report.violations.push(Violation::Uncommitted(tag));
            }
            continue;
        }
        report.rows += 1;
        let [billing, _] = &row.tracks;
        let is_excused = billing.is_dead_letter || row.may_be_evicted(last_eviction);
        if row.effects > 1 || row.effects == 0 && !is_excused {
            report.violations.push(Violation::Effects(tag, row.effects));
        }
        let Some(line) = row.first_effect.filter(|_| !is_excused) else { continue };
        if let Some((earlier, _)) = previous.replace((tag, line)).filter(|&(_, at)| at > line) {
            let service = Role::Billing;
            report.violations.push(Violation::Reordered { service, earlier, later: tag });
        }
    }
}

/// From each fault's end until every service has finished all that was confirmed by then.
fn recoveries<'a>(
    events: impl Iterator<Item = &'a Event>,
    lifted: &[(Fault, Millis)],
) -> BTreeMap<Fault, Vec<Millis>> {
    let mut last_finish = vec![0; lifted.len() + 1];
    for event in events {
        let Some(confirmed) = event.confirmed_at else { continue };
        let finishes = event.tracks.iter().filter_map(|track| Some(track.finish?.1));
        let next_fault = lifted.partition_point(|&(_, at)| at < confirmed);
        last_finish[next_fault] = finishes.fold(last_finish[next_fault], Millis::max);
    }
    let (mut by_fault, mut latest) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (&(fault, at), finish) in lifted.iter().zip(last_finish) {
        latest = finish.max(latest);
        by_fault.entry(fault).or_default().push(latest.saturating_sub(at));
    }
    by_fault.values_mut().for_each(|times| times.sort_unstable());
    by_fault
}
