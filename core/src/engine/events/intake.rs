//! An event's way in and out: its key's turn, finding its handlers, and settling it.

use std::{
    collections::{VecDeque, hash_map::Entry},
    hash::BuildHasher,
    sync::Arc,
};

use tokio::time::Instant;

use super::{Dispatcher, Event, EventId, progress};
use crate::{
    Counter,
    transport::{Delivery, HandlerProgress},
};

/// An event is a poison candidate once this many replicas have died while they held it.
const TAKEOVERS_TO_ISOLATE: u32 = 2;

impl Dispatcher {
    pub(super) fn accept(&mut self, batch: Vec<Delivery>) {
        self.wiring.outlet.identity().counters.add(Counter::EventsReceived, batch.len() as u64);
        for Delivery { mut envelope, receipt, progress, takeovers, defect, newer_format } in batch {
            if takeovers > 0 {
                self.count(Counter::Takeovers);
            }
            let handed_over = progress::detach(&mut envelope);
            let progress = progress.or(handed_over);
            let size = envelope.size();
            let is_unreadable = match &envelope.key {
                Some(key) if newer_format => {
                    self.blocked_keys.block(receipt.lease(), key);
                    true
                }
                Some(key) => self.blocked_keys.contains(receipt.lease(), key),
                None => newer_format,
            };
            let is_wanted = !is_unreadable
                && defect.is_none()
                && !self.patterns.matching(&envelope.subject).is_empty();
            let key = match &envelope.key {
                Some(key) if is_wanted => {
                    Some(self.key_hasher.hash_one((envelope.subject.first_segment(), key)))
                }
                _ => None,
            };
            let was_isolated = progress.as_ref().is_some_and(|progress| progress.solo.is_some());
            self.read_ahead.active.add(size);
            let may_have_run = takeovers > 0
                || envelope.handler.is_some()
                || progress.as_deref().is_some_and(progress::shows_a_run);
            let id = self.events.insert(Event {
                may_have_run,
                envelope,
                receipt,
                progress,
                size,
                key,
                is_poison_candidate: was_isolated || takeovers >= TAKEOVERS_TO_ISOLATE,
                open_jobs: 0,
                busy_jobs: 0,
                is_waiting: false,
                is_unfinished: false,
            });
            if is_unreadable {
                self.hold_for_newer_replica(id);
                continue;
            }
            if let Some(defect) = defect {
                let job = self.add_job(id, None);
                self.write_dead_letter(job, format!("the message does not decode: {defect}"));
                continue;
            }
            match key.map(|key| self.keys.entry(key)) {
                Some(Entry::Occupied(mut behind)) => {
                    behind.get_mut().push_back(id);
                    self.set_waiting(id, true);
                    self.release_if_given_up(id);
                }
                Some(Entry::Vacant(free)) => {
                    free.insert(VecDeque::new());
                    self.admitted.push_back(id);
                }
                None => self.admitted.push_back(id),
            }
        }
    }

    /// Takes the event off its key's queue again if its lease was given up. The sweep of that lease
    /// may be over, so nothing else would release it.
    fn release_if_given_up(&mut self, id: EventId) {
        if self.events[id].receipt.lease().is_given_up() {
            if let Some(key) = self.events[id].key.take()
                && let Some(behind) = self.keys.get_mut(&key)
            {
                behind.pop_back();
            }
            self.admitted.push_back(id);
        }
    }

    /// Gives an event whose turn has come a job for each handler that has yet to finish with it.
    pub(super) fn create_jobs(&mut self, id: EventId, now: Instant) {
        if !self.may_start(id, now) {
            self.events[id].is_unfinished = true;
            return self.settle(id);
        }
        let matches = self.patterns.matching(&self.events[id].envelope.subject).len();
        if matches == 0 {
            return self.unmatched.add(id);
        }
        self.upgrade_progress(id);
        let replayed_for = self.replayed_for(id);
        for nth in 0..matches {
            let event = &self.events[id];
            let handler = self.patterns.matching(&event.envelope.subject)[nth];
            let record = self.handlers[handler].record_in(event.progress.as_deref());
            if let HandlerProgress::Failed(failures) = record
                && replayed_for.is_none_or(|named| self.may_be_same_handler(named, handler))
            {
                let is_poison_candidate = event.is_poison_candidate;
                let job = self.add_job(id, Some(handler));
                self.jobs[job].failures = failures;
                if is_poison_candidate {
                    self.enqueue_isolated(job);
                } else {
                    self.enqueue(job);
                }
            }
        }
        if self.events[id].open_jobs == 0 {
            self.settle(id);
        }
    }

    /// The handler that a replayed dead letter is for. It is `None` for any other event, and if that
    /// handler is gone. Then all handlers get the event.
    fn replayed_for(&mut self, id: EventId) -> Option<usize> {
        let envelope = &self.events[id].envelope;
        let name = envelope.handler.as_ref()?;
        let mut matching = self.patterns.matching(&envelope.subject).iter().copied();
        matching.find(|&handler| self.handlers[handler].route.route.name == *name)
    }

    /// Handlers that are numbered may have swapped their numbers since a dead letter named one.
    fn may_be_same_handler(&self, one: usize, other: usize) -> bool {
        let (a, b) = (&self.handlers[one].route.route, &self.handlers[other].route.route);
        one == other || (a.shares_name && b.shares_name && a.pattern == b.pattern)
    }

    /// Moves an event between the read-ahead and the much larger allowance for waiting.
    pub(super) fn set_waiting(&mut self, id: EventId, is_waiting: bool) {
        let event = &mut self.events[id];
        if std::mem::replace(&mut event.is_waiting, is_waiting) == is_waiting {
            return;
        }
        if is_waiting {
            Arc::make_mut(&mut event.envelope).detach();
            self.read_ahead.leave(event.size);
            self.waiting.add(event.receipt.lease(), event.size);
        } else {
            self.waiting.remove(event.receipt.lease(), event.size);
            self.read_ahead.active.add(event.size);
        }
    }

    /// Settles or releases an event with no open job, and admits the next event of its key.
    pub(super) fn settle(&mut self, id: EventId) {
        self.set_waiting(id, false);
        let event = self.events.remove(id);
        self.read_ahead.leave(event.size);
        if event.is_unfinished {
            event.receipt.release(event.progress.map(|progress| *progress));
        } else {
            event.receipt.done();
        }
        if let Some(Entry::Occupied(mut behind)) = event.key.map(|key| self.keys.entry(key)) {
            match behind.get_mut().pop_front() {
                Some(next) => self.admitted.push_back(next),
                None => drop(behind.remove()),
            }
        }
    }
}
