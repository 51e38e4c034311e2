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

/// After this many deaths of its holders an event runs alone.
const TAKEOVERS_TO_SUSPECT: u32 = 2;

impl Dispatcher {
    pub(super) fn take_in(&mut self, batch: Vec<Delivery>) {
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
            let key = envelope.key.as_ref().filter(|_| is_wanted);
            let key =
                key.map(|key| self.key_hasher.hash_one((envelope.subject.first_segment(), key)));
            let was_alone = progress.as_ref().is_some_and(|progress| progress.solo.is_some());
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
                is_suspect: was_alone || takeovers >= TAKEOVERS_TO_SUSPECT,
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

    /// An event that arrives after the sweep of its lease must not wait for its key.
    fn release_if_given_up(&mut self, id: EventId) {
        if self.events[id].receipt.lease().is_given_up() {
            let key = self.events[id].key.take();
            key.and_then(|key| self.keys.get_mut(&key)?.pop_back());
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
            return self.strays.add(id);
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
                let is_suspect = event.is_suspect;
                let job = self.add_job(id, Some(handler));
                self.jobs[job].failures = failures;
                self.enqueue(job, is_suspect);
            }
        }
        if self.events[id].open_jobs == 0 {
            self.settle(id);
        }
    }

    /// A replay is for the handler that failed. If that one is gone, all get it.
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

    /// Settles or releases an event with no open job, and passes its key on.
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
