//! Events with no handler in this replica: setting them aside for another build, or skipping them.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use tokio::time::Instant;

use super::{Dispatcher, Ended, Event, EventId, progress};
use crate::{
    Counter, Pattern, PatternSet,
    engine::runner::Task,
    transport::{Progress, StallKind},
};

/// Events that no handler of this replica matches, but that the service may want in another build.
///
/// Only an answer to a question asked after they were read can say so. One question covers all that
/// came while the one before it was under way, which makes skipping cheap.
#[derive(Default)]
pub(super) struct Strays {
    unasked: Vec<EventId>,
    asked: Vec<EventId>,
    question: Option<Task>,
}

impl Strays {
    pub const TOKEN: usize = usize::MAX;

    pub fn add(&mut self, id: EventId) {
        self.unasked.push(id);
    }

    pub fn abort(&self) {
        self.question.as_ref().inspect(|question| question.abort());
    }

    /// Sends them through admission again, which releases them.
    pub fn cancel(&mut self, admitted: &mut VecDeque<EventId>) {
        self.question = None;
        admitted.extend(self.asked.drain(..).chain(self.unasked.drain(..)));
    }
}

impl Dispatcher {
    pub(super) fn ask_about_strays(&mut self) {
        if self.strays.question.is_some() || self.strays.unasked.is_empty() {
            return;
        }
        std::mem::swap(&mut self.strays.asked, &mut self.strays.unasked);
        let transport = Arc::clone(self.wiring.outlet.transport());
        let stalls = self.wiring.identity().stalls.clone();
        self.strays.question = Some(self.runner.spawn(Strays::TOKEN, None, async move {
            let ask = || transport.sibling_patterns();
            Ended::Siblings(
                stalls.persist(StallKind::HandOver, "read the service's patterns", ask).await,
            )
        }));
    }

    /// Releases the strays of leases that were given up, since the answer may never come.
    pub(super) fn sweep_strays(&mut self, now: Instant) {
        for strays in [&mut self.strays.asked, &mut self.strays.unasked] {
            let is_given_up = |id: &mut EventId| !self.events[*id].receipt.lease().is_held(now);
            self.admitted.extend(strays.extract_if(.., is_given_up));
        }
    }

    pub(super) fn place_strays(&mut self, sibling_patterns: &[Pattern]) {
        self.strays.question = None;
        if self.stopping {
            return self.strays.cancel(&mut self.admitted);
        }
        let patterns = Vec::from_iter(BTreeSet::from_iter(sibling_patterns));
        let mut recorded = PatternSet::new(patterns.iter().copied());
        for id in std::mem::take(&mut self.strays.asked) {
            let envelope = &self.events[id].envelope;
            let matching = recorded.matching(&envelope.subject).iter();
            let wanted_by: Vec<_> = matching.map(|&nth| patterns[nth].clone()).collect();
            if !wanted_by.is_empty() {
                self.hand_over(id, wanted_by);
            } else if envelope.target.is_some() {
                let error = format!("no running replica has a handler for {}", envelope.subject);
                let job = self.add_job(id, None);
                self.write_dead_letter(job, error);
            } else {
                self.count(Counter::EventsSkipped);
                self.settle(id);
            }
        }
    }

    /// Each pattern gets a copy, since nobody knows which of them the next build will have. A build
    /// with several runs each handler for the copy of its own pattern alone.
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
