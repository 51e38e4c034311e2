//! Finding the event that kills its process.
//!
//! An event whose holders keep dying runs with no other, and its start is recorded first. A record
//! that is still there at the next delivery therefore blames that event alone.

use std::sync::Arc;

use tokio::{sync::OwnedRwLockReadGuard, time::Instant};

use super::{Dispatcher, Ended, JobId, Stage};
use crate::{
    ErrorKind,
    engine::{
        SoloTurn,
        attempt::Outcome,
        runner::{self, ReportDelay},
    },
    transport::{HandlerProgress, Progress, Settle, SoloRun, StallKind, Stalls},
};

/// Two, since the first may have been a coincidence.
const DEATHS_TO_CONVICT: u32 = 2;

/// Two unrelated crashes can make a suspect of a whole backlog, which alone would take hours. So
/// after this many have succeeded, a process runs the rest as usual. If one of those does kill it,
/// the next process starts that much nearer to the cause.
const MOST_INNOCENTS: usize = 1024;

/// A dispatcher's leave to run handlers side by side, while no engine of the app runs one alone.
#[derive(Default)]
pub(super) struct Company {
    turn: Option<OwnedRwLockReadGuard<()>>,
    /// The answer in this time slice. Asking once a slice is often enough, and costs an event nothing.
    may_start: Option<bool>,
}

impl Company {
    pub fn begin_slice(&mut self) {
        self.may_start = None;
    }

    /// Whether handlers may start. They may not once a suspect waits for its turn.
    pub fn join(&mut self, solo_turn: &SoloTurn) -> bool {
        *self.may_start.get_or_insert_with(|| {
            let Ok(turn) = Arc::clone(&solo_turn.0).try_read_owned() else { return false };
            self.turn = Some(turn);
            true
        })
    }

    /// Call this when none of the dispatcher's handlers runs.
    pub fn leave(&mut self) {
        self.turn = None;
        self.may_start.take_if(|may_start| *may_start);
    }

    pub fn is_shut_out(&self) -> bool {
        self.may_start == Some(false)
    }
}

/// A transport that counts takeovers but stores no progress can never convict an event.
async fn record(stalls: &Stalls, settler: &dyn Settle, tag: u64, progress: &Progress) {
    let write = || async move {
        match settler.record(tag, progress.clone()).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            written => written,
        }
    };
    stalls.persist(StallKind::Progress, "record the run of a suspect", write).await;
}

impl Dispatcher {
    /// Starts the first suspect once nothing else runs. Returns whether it took one off the queue.
    pub(super) fn start_suspect(&mut self, now: Instant) -> bool {
        if self.innocents >= MOST_INNOCENTS && self.pardon_first_suspect() {
            return true;
        }
        let idle = self.read_ahead.running.messages == 0;
        let Some(&id) = self.suspects.front().filter(|_| idle) else { return false };
        let Some((handler, mut message)) = self.next_attempt(id, now) else {
            self.suspects.pop_front();
            self.end_job(id, false);
            return true;
        };
        let name = message.route().name.clone();
        let event = &self.events[self.jobs[id].event];
        let mut survived = event.progress.as_deref().cloned().unwrap_or_default();
        let deaths =
            survived.solo.take_if(|solo| solo.handler == name).map_or(0, |solo| solo.starts);
        if deaths >= DEATHS_TO_CONVICT {
            self.suspects.pop_front();
            self.jobs[id].failures = self.jobs[id].failures.saturating_add(deaths);
            let error =
                format!("the process died {deaths} times while it handled this event alone");
            self.write_dead_letter(id, error);
            return true;
        }
        let solo = Some(SoloRun { handler: name, starts: deaths + 1 });
        let starting = Progress { solo, ..survived.clone() };
        let (settler, tag) = event.receipt.parts();
        let (settler, turn) = (Arc::clone(settler), self.solo_turn.clone());
        let stack = self.runner.stack.clone();
        let (key, stalls) =
            (self.handlers[handler].key.clone(), self.wiring.identity().stalls.clone());
        self.company.leave();
        let task = self.runner.spawn(id, ReportDelay::attach(&mut message), async move {
            let _turn = turn.0.write().await;
            record(&stalls, &*settler, tag, &starting).await;
            let ran = runner::run(stack, message, settler.lease().clone()).await;
            if matches!(ran.outcome, Outcome::Succeeded(_)) {
                key.write(&mut survived, HandlerProgress::Finished);
            }
            record(&stalls, &*settler, tag, &survived).await;
            Ended::Ran(ran)
        });
        // A release stores this, so a run that is merely cancelled does not count as a death.
        self.events[self.jobs[id].event].progress.get_or_insert_default();
        self.take_slot(id, handler, task);
        true
    }

    /// Queues it like any other job, unless it runs or has been alone at a death.
    fn pardon_first_suspect(&mut self) -> bool {
        let Some(&id) = self.suspects.front() else { return false };
        let event = &mut self.events[self.jobs[id].event];
        let was_alone = event.progress.as_ref().is_some_and(|progress| progress.solo.is_some());
        if was_alone || !matches!(self.jobs[id].stage, Stage::Queued) {
            return false;
        }
        event.is_suspect = false;
        self.suspects.pop_front();
        self.enqueue(id, false);
        true
    }

    /// Forgets the deaths of a handler that has now come back.
    pub(super) fn acquit(&mut self, id: JobId, handler: usize) {
        if let Some(progress) = &mut self.events[self.jobs[id].event].progress {
            progress.solo.take_if(|solo| solo.handler == self.handlers[handler].route.route.name);
        }
    }
}
