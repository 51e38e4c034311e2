//! Finding a poison event: one that kills the process that handles it.
//!
//! An event whose replicas keep dying is a poison candidate. It runs in isolation, while no other
//! event's handler does, and its start is first stored in its progress (the `solo` field). If that
//! record is still there at the next delivery, this event alone can have caused the death.

use std::sync::Arc;

use tokio::{sync::OwnedRwLockReadGuard, time::Instant};

use super::{Dispatcher, JobId, JobState, TaskResult};
use crate::{
    ErrorKind,
    engine::{
        IsolationLock,
        attempt::Outcome,
        runner::{self, ReportDelay},
    },
    transport::{HandlerProgress, Progress, Settle, SoloRun, StallKind, Stalls},
};

/// An event becomes a dead letter after this many deaths in isolation. One may be a coincidence.
const DEATHS_TO_DEAD_LETTER: u32 = 2;

/// Two unrelated crashes can make candidates of a whole backlog, which would take hours in isolation.
/// So after this many candidates have succeeded, a process runs the rest as usual. If one of those
/// does kill it, the next process starts that much nearer to the cause.
const MAX_CLEARED_CANDIDATES: usize = 1024;

/// A dispatcher's permit to run handlers side by side. It is the read half of the [`IsolationLock`].
#[derive(Default)]
pub(super) struct ConcurrencyPermit {
    guard: Option<OwnedRwLockReadGuard<()>>,
    /// The lock's answer in this time slice. Asking once a slice keeps its cost off each event.
    is_granted: Option<bool>,
}

impl ConcurrencyPermit {
    pub fn begin_slice(&mut self) {
        self.is_granted = None;
    }

    /// Returns whether handlers may start. They may not while any engine of the app runs a poison
    /// candidate, or waits to.
    pub fn try_acquire(&mut self, lock: &IsolationLock) -> bool {
        *self.is_granted.get_or_insert_with(|| {
            let Ok(guard) = Arc::clone(&lock.0).try_read_owned() else { return false };
            self.guard = Some(guard);
            true
        })
    }

    /// Call this when none of the dispatcher's handlers runs.
    pub fn release(&mut self) {
        self.guard = None;
        // A refusal is kept, since it tells the dispatcher to wait for the lock.
        if self.is_granted == Some(true) {
            self.is_granted = None;
        }
    }

    pub fn is_refused(&self) -> bool {
        self.is_granted == Some(false)
    }
}

/// Stores `progress` now. On a transport that stores none, candidates still run in isolation, but
/// none is ever found to be poison.
async fn flush_progress(stalls: &Stalls, settler: &dyn Settle, tag: u64, progress: &Progress) {
    let write = || async move {
        match settler.record(tag, progress.clone()).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            written => written,
        }
    };
    stalls.persist(StallKind::Progress, "record the run of a poison candidate", write).await;
}

impl Dispatcher {
    /// Starts the first poison candidate once nothing else runs. Returns whether it took one off the queue.
    pub(super) fn start_isolated(&mut self, now: Instant) -> bool {
        if self.cleared_candidates >= MAX_CLEARED_CANDIDATES && self.skip_isolation() {
            return true;
        }
        if self.read_ahead.running.messages > 0 {
            return false;
        }
        let Some(&id) = self.isolation_queue.front() else { return false };
        let Some((handler, mut message)) = self.next_attempt(id, now) else {
            self.isolation_queue.pop_front();
            self.end_job(id, false);
            return true;
        };
        let name = message.route().name.clone();
        let event = &self.events[self.jobs[id].event];
        let mut after_run = event.progress.as_deref().cloned().unwrap_or_default();
        let deaths =
            after_run.solo.take_if(|solo| solo.handler == name).map_or(0, |solo| solo.starts);
        if deaths >= DEATHS_TO_DEAD_LETTER {
            self.isolation_queue.pop_front();
            self.jobs[id].failures = self.jobs[id].failures.saturating_add(deaths);
            let error =
                format!("the process died {deaths} times while it handled this event alone");
            self.write_dead_letter(id, error);
            return true;
        }
        let solo = Some(SoloRun { handler: name, starts: deaths + 1 });
        let before_run = Progress { solo, ..after_run.clone() };
        let (settler, tag) = event.receipt.parts();
        let (settler, lock) = (Arc::clone(settler), self.isolation_lock.clone());
        let stack = self.runner.stack.clone();
        let (key, stalls) =
            (self.handlers[handler].key.clone(), self.wiring.identity().stalls.clone());
        self.permit.release();
        let task =
            self.runner.spawn_supervised(id, ReportDelay::attach(&mut message), async move {
                let _isolated = lock.0.write().await;
                flush_progress(&stalls, &*settler, tag, &before_run).await;
                let ran = runner::run(stack, message, settler.lease().clone()).await;
                if matches!(ran.outcome, Outcome::Succeeded(_)) {
                    key.write(&mut after_run, HandlerProgress::Finished);
                }
                flush_progress(&stalls, &*settler, tag, &after_run).await;
                TaskResult::Ran(ran)
            });
        // If the run is cancelled, the release stores this progress over the record of the start.
        // So a cancelled run does not count as a death.
        self.events[self.jobs[id].event].progress.get_or_insert_default();
        self.take_slot(id, handler, task);
        true
    }

    /// Queues the first candidate like any other job, unless it is running or a process has died
    /// while it ran in isolation. Returns whether it did.
    fn skip_isolation(&mut self) -> bool {
        let Some(&id) = self.isolation_queue.front() else { return false };
        let event = &mut self.events[self.jobs[id].event];
        let was_isolated = event.progress.as_ref().is_some_and(|progress| progress.solo.is_some());
        if was_isolated || !matches!(self.jobs[id].state, JobState::Queued) {
            return false;
        }
        event.is_poison_candidate = false;
        self.isolation_queue.pop_front();
        self.enqueue(id);
        true
    }

    /// Forgets the deaths in isolation of a handler whose run has now ended without one.
    pub(super) fn clear_isolation_record(&mut self, id: JobId, handler: usize) {
        if let Some(progress) = &mut self.events[self.jobs[id].event].progress {
            progress.solo.take_if(|solo| solo.handler == self.handlers[handler].route.route.name);
        }
    }
}
