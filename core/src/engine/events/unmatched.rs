//! Events with no handler in this replica: setting them aside for another build, or skipping them.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use tokio::time::Instant;

use super::{Dispatcher, Event, EventId, TaskResult, progress};
use crate::{
    Counter, Pattern, PatternSet,
    engine::runner::Task,
    transport::{Progress, StallKind},
};

/// Events that no handler of this replica matches, but that the service may want in another build.
///
/// The service's recorded patterns decide that. They must be looked up after the event was read, or
/// a pattern that was recorded just before would be missed. One lookup serves all the events that
/// came during the previous one, which makes skipping cheap.
#[derive(Default)]
pub(super) struct Unmatched {
    for_next_lookup: Vec<EventId>,
    in_lookup: Vec<EventId>,
    lookup: Option<Task>,
}

impl Unmatched {
    /// The token of the lookup's task. No job has this id.
    pub const TOKEN: usize = usize::MAX;

    pub fn add(&mut self, id: EventId) {
        self.for_next_lookup.push(id);
    }

    pub fn abort(&self) {
        if let Some(lookup) = &self.lookup {
            lookup.abort();
        }
    }

    /// Admits the events again during a stop. They cannot start then, so they are released.
    pub fn cancel(&mut self, admitted: &mut VecDeque<EventId>) {
        self.lookup = None;
        admitted.extend(self.in_lookup.drain(..).chain(self.for_next_lookup.drain(..)));
    }
}

impl Dispatcher {
    pub(super) fn look_up_patterns(&mut self) {
        if self.unmatched.lookup.is_some() || self.unmatched.for_next_lookup.is_empty() {
            return;
        }
        std::mem::swap(&mut self.unmatched.in_lookup, &mut self.unmatched.for_next_lookup);
        let transport = Arc::clone(self.wiring.outlet.transport());
        let stalls = self.wiring.identity().stalls.clone();
        self.unmatched.lookup =
            Some(self.runner.spawn_supervised(Unmatched::TOKEN, None, async move {
                let ask = || transport.sibling_patterns();
                TaskResult::RecordedPatterns(
                    stalls.persist(StallKind::HandOver, "read the service's patterns", ask).await,
                )
            }));
    }

    /// Releases the events of leases that were given up, since the lookup may never end.
    pub(super) fn sweep_unmatched(&mut self, now: Instant) {
        for events in [&mut self.unmatched.in_lookup, &mut self.unmatched.for_next_lookup] {
            let is_given_up = |id: &mut EventId| !self.events[*id].receipt.lease().is_held(now);
            self.admitted.extend(events.extract_if(.., is_given_up));
        }
    }

    /// Hands over each event that a recorded pattern matches. Any other is skipped, or becomes a
    /// dead letter if it was addressed to this service.
    pub(super) fn route_unmatched(&mut self, sibling_patterns: &[Pattern]) {
        self.unmatched.lookup = None;
        if self.stopping {
            return self.unmatched.cancel(&mut self.admitted);
        }
        let patterns = Vec::from_iter(BTreeSet::from_iter(sibling_patterns));
        let mut recorded = PatternSet::new(patterns.iter().copied());
        for id in std::mem::take(&mut self.unmatched.in_lookup) {
            let envelope = &self.events[id].envelope;
            let matching = recorded.matching(&envelope.subject).iter();
            let wanted_by: Vec<_> = matching.map(|&nth| patterns[nth].clone()).collect();
            if !wanted_by.is_empty() {
                self.hand_over(id, wanted_by);
            } else if envelope.target.is_some() {
                let (service, subject) = (&self.wiring.identity().service, &envelope.subject);
                let error = format!("no pattern that {service} has recorded matches {subject}");
                let job = self.add_job(id, None);
                self.write_dead_letter(job, error);
            } else {
                self.count(Counter::EventsSkipped);
                self.settle(id);
            }
        }
    }

    /// Each pattern gets a copy, since nobody knows which of them the next build will have. A build
    /// with several of them runs each handler only for the copy of its own pattern.
    fn hand_over(&mut self, id: EventId, patterns: Vec<Pattern>) {
        let Event { envelope, progress, may_have_run, .. } = &self.events[id];
        let mut progress = progress.as_deref().cloned().unwrap_or_default();
        progress.interrupted |= *may_have_run;
        let copy_for = |pattern: &Pattern| {
            let (mut event, mut progress) = ((**envelope).clone(), progress.clone());
            let others = patterns.iter().filter(|other| *other != pattern);
            progress.other_copies = others.map(|other| other.as_str().into()).collect();
            if progress != Progress::default() {
                progress::attach(&mut event, &progress);
            }
            (pattern.clone(), event)
        };
        let copies: Vec<_> = patterns.iter().map(copy_for).collect();
        let stalls = self.wiring.identity().stalls.clone();
        let transport = Arc::clone(self.wiring.outlet.transport());
        let job = self.add_job(id, None);
        self.write(job, async move {
            for (pattern, event) in copies {
                let write = || transport.hand_over(&pattern, event.clone());
                stalls.persist(StallKind::HandOver, "hand an event over", write).await;
            }
            Counter::EventsHandedOver
        });
    }
}
