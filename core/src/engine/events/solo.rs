//! Finding the event that kills its process.
//!
//! An event whose holders keep dying runs with no other, and its start is recorded first. A record
//! that is still there at the next delivery therefore blames that event alone.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Dispatcher, Ended, JobId};
use crate::{
    engine::runner,
    transport::{Progress, SoloRun, persist},
};

/// Two, since the first may have been a coincidence.
const DEATHS_TO_CONVICT: u32 = 2;

impl Dispatcher {
    /// Starts the first suspect once nothing else runs. Returns whether it took one off the queue.
    pub(super) fn start_suspect(&mut self, now: Instant) -> bool {
        let idle = self.read_ahead.running.messages == 0;
        let Some(&id) = self.suspects.front().filter(|_| idle) else { return false };
        let Some((handler, message)) = self.next_attempt(id, now) else {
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
        let solo = Some(SoloRun { handler: name.clone(), starts: deaths + 1 });
        let starting = Progress { solo, ..survived.clone() };
        let (settler, tag) = event.receipt.parts();
        let (settler, turn) = (Arc::clone(settler), self.solo_turn.clone());
        let stack = self.runner.stack.clone();
        let task = self.runner.spawn(id, async move {
            let _turn = turn.0.lock().await;
            persist("record a start", || settler.record(tag, starting.clone())).await;
            if settler.lease().is_lost(Instant::now()) {
                // The sweep cancels this task.
                std::future::pending::<()>().await;
            }
            let ran = runner::run(stack, message).await;
            survived.finished.extend(ran.outcome.is_ok().then_some(name));
            persist("record an end", || settler.record(tag, survived.clone())).await;
            Ended::Ran(ran)
        });
        // A release stores this, so a run that is merely cancelled does not count as a death.
        self.events[self.jobs[id].event].progress.get_or_insert_default();
        self.take_slot(id, handler, task);
        true
    }

    /// Forgets the deaths of a handler that has now come back.
    pub(super) fn acquit(&mut self, id: JobId, handler: usize) {
        if let Some(progress) = &mut self.events[self.jobs[id].event].progress {
            progress.solo.take_if(|solo| solo.handler == self.handlers[handler].route.route.name);
        }
    }
}
