//! The life of a job: queued, running, backing off, and ending as done or as a dead letter.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Dispatcher, EventId, Handler, Job, JobId, JobState, TaskResult};
use crate::{
    Counter, Envelope, HandlerError, Inbound,
    engine::{
        attempt::Outcome,
        batch::BatchContext,
        runner::{RunResult, Started, Task},
    },
    panics::SafeDrop,
    settings::after,
    transport::{DeadLetter, HandlerProgress, StallKind},
};

const MAX_ERROR_LEN: usize = 4096;

impl JobState {
    fn is_busy(&self) -> bool {
        matches!(self, Self::Queued | Self::Running(_))
    }
}

impl Dispatcher {
    /// Adds a job to an event. The caller must then give it its first state.
    pub(super) fn add_job(&mut self, id: EventId, handler: Option<usize>) -> JobId {
        self.events[id].open_jobs += 1;
        self.jobs.insert(Job { event: id, handler, failures: 0, state: JobState::BackingOff })
    }

    /// Changes the state of a job. An event counts as waiting while none of its jobs is busy.
    pub(super) fn set_state(&mut self, id: JobId, state: JobState) {
        let job = &mut self.jobs[id];
        let event = &mut self.events[job.event];
        event.busy_jobs += u32::from(state.is_busy());
        event.busy_jobs -= u32::from(job.state.is_busy());
        job.state = state;
        let (event, is_waiting) = (job.event, event.busy_jobs == 0);
        self.set_waiting(event, is_waiting);
    }

    /// Queues a job for a slot in its handler's pool.
    pub(super) fn enqueue(&mut self, job: JobId) {
        let Some(handler) = self.jobs[job].handler else { return self.end_job(job, false) };
        self.set_state(job, JobState::Queued);
        self.pools[self.handlers[handler].pool].queue.push_back(job);
    }

    /// Queues a job to run while no other event's handler does.
    pub(super) fn enqueue_isolated(&mut self, job: JobId) {
        self.set_state(job, JobState::Queued);
        self.isolation_queue.push_back(job);
    }

    /// Starts queued jobs while there are slots. Returns whether it took any off a queue.
    pub(super) fn start_jobs(&mut self, now: &mut Instant, slice_end: Instant) -> bool {
        if !self.isolation_queue.is_empty() {
            return self.start_isolated(*now);
        }
        let is_idle = self.pools.iter().all(|pool| pool.queue.is_empty());
        if is_idle || !self.permit.try_acquire(&self.isolation_lock) {
            return false;
        }
        let mut took_any = false;
        for pool in 0..self.pools.len() {
            // Each pool starts at least one, so that a busy one cannot use up every slice.
            while self.pools[pool].free > 0
                && let Some(job) = self.pools[pool].queue.pop_front()
            {
                took_any = true;
                self.start(job, now);
                if *now >= slice_end {
                    break;
                }
            }
        }
        took_any
    }

    fn start(&mut self, id: JobId, now: &mut Instant) {
        let Some((handler, message)) = self.next_attempt(id, *now) else {
            return self.end_job(id, false);
        };
        let lease = self.events[self.jobs[id].event].receipt.lease();
        let Handler { route, inline_budget, .. } = &mut self.handlers[handler];
        match self.runner.start(id, route, message, lease, inline_budget, now) {
            Started::Ended(ran) => self.on_run_ended(id, ran),
            Started::Running(task) => self.take_slot(id, handler, task),
        }
    }

    /// The job's handler and the message for it, unless the job may not start.
    pub(super) fn next_attempt(&self, id: JobId, now: Instant) -> Option<(usize, Inbound)> {
        let job = &self.jobs[id];
        if !self.may_start(job.event, now) {
            return None;
        }
        let handler = job.handler?;
        let event = &self.events[job.event];
        let route = Arc::clone(&self.handlers[handler].route);
        let context = BatchContext::new(&route, event.receipt.lease(), event.is_poison_candidate);
        let mut message = Inbound::new(
            Arc::clone(&event.envelope),
            route,
            job.failures.saturating_add(1),
            event.may_have_run,
        );
        if let Some(context) = context {
            message.insert_extension(context);
        }
        Some((handler, message))
    }

    pub(super) fn take_slot(&mut self, id: JobId, handler: usize, task: Task) {
        self.pools[self.handlers[handler].pool].free -= 1;
        self.read_ahead.running.add(self.events[self.jobs[id].event].size);
        self.tasks += 1;
        self.jobs[id].state = JobState::Running(task);
    }

    pub(super) fn on_task_ended(&mut self, id: JobId) {
        self.tasks -= 1;
        let job = &self.jobs[id];
        if let (JobState::Running(_), Some(handler)) = (&job.state, job.handler) {
            self.pools[self.handlers[handler].pool].free += 1;
            self.read_ahead.running.remove(self.events[job.event].size);
            self.isolation_queue.pop_front_if(|first| *first == id);
        }
    }

    pub(super) fn on_run_ended(&mut self, id: JobId, ran: RunResult) {
        let Some(handler) = self.jobs[id].handler else { return };
        self.handlers[handler].route.record(&ran);
        if let Some(time) = ran.first_poll_time {
            self.handlers[handler].inline_budget.record(time);
        }
        self.clear_isolation_record(id, handler);
        match ran.outcome {
            Outcome::Succeeded(reply) => {
                // The bytes of a reply can be owned by a value of the user's.
                drop(SafeDrop(Some(reply)));
                self.count(Counter::EventsHandled);
                self.cleared_candidates +=
                    usize::from(self.events[self.jobs[id].event].is_poison_candidate);
                self.end_job(id, true);
            }
            Outcome::Failed(error) => self.on_failure(id, handler, &error),
            Outcome::NotStarted => self.end_job(id, false),
        }
    }

    fn on_failure(&mut self, job_id: JobId, handler: usize, error: &HandlerError) {
        self.count(Counter::EventFailures);
        let route = Arc::clone(&self.handlers[handler].route);
        let job = &mut self.jobs[job_id];
        job.failures = job.failures.saturating_add(1);
        let (event, attempt) = (job.event, job.failures);
        if error.is_permanent() || !route.attempts.allow_more_than(attempt) {
            return self.write_dead_letter(job_id, error.to_string());
        }
        let progress = self.events[event].progress.get_or_insert_default();
        self.handlers[handler].key.write(progress, HandlerProgress::Failed(attempt));
        self.save_progress(event);
        self.count(Counter::Retries);
        let wait = route.backoff.wait(attempt);
        let Envelope { id, subject, .. } = &*self.events[event].envelope;
        let handler = route.route.name.as_str();
        tracing::warn!(
            ?id, %subject, handler, attempt, error = error.to_string(),
            "an event handler failed, and runs again in {wait:.1?}",
        );
        if self.may_start(event, Instant::now()) {
            self.retries.insert((after(wait), job_id));
            self.set_state(job_id, JobState::BackingOff);
        } else {
            self.end_job(job_id, false);
        }
    }

    fn save_progress(&self, id: EventId) {
        let event = &self.events[id];
        if let Some(progress) = &event.progress {
            let (settler, tag) = event.receipt.parts();
            settler.note(tag, (**progress).clone());
        }
    }

    /// Tells the event's next holder that a job was cancelled after its handler may have run.
    pub(super) fn record_interruption(&mut self, id: JobId) {
        let job = &self.jobs[id];
        if job.handler.is_some() {
            self.events[job.event].progress.get_or_insert_default().interrupted = true;
        }
    }

    pub(super) fn write_dead_letter(&mut self, job_id: JobId, mut error: String) {
        error.truncate(error.floor_char_boundary(MAX_ERROR_LEN));
        let job = &self.jobs[job_id];
        let event = &self.events[job.event];
        let letter = DeadLetter {
            envelope: (*event.envelope).clone(),
            handler: job.handler.map(|handler| self.handlers[handler].route.route.name.clone()),
            error,
            attempts: job.failures,
            failed_at: Envelope::now(),
        };
        let Envelope { id, subject, .. } = &letter.envelope;
        tracing::error!(
            ?id, %subject, handler = letter.handler.as_deref(), attempts = letter.attempts,
            error = letter.error, "an event becomes a dead letter",
        );
        let (settler, tag) = event.receipt.parts();
        let (settler, stalls) = (Arc::clone(settler), self.wiring.identity().stalls.clone());
        self.write(job_id, async move {
            let write = || settler.dead_letter(tag, &letter);
            stalls.persist(StallKind::DeadLetter, "write a dead letter", write).await;
            Counter::DeadLetters
        });
    }

    /// Ends the job with a write to the broker. `write` gives the counter to raise when it is done.
    pub(super) fn write(
        &mut self,
        id: JobId,
        write: impl Future<Output = Counter> + Send + 'static,
    ) {
        let task =
            self.runner.spawn_supervised(id, None, async { TaskResult::Written(write.await) });
        // The sweep that cancels every task may have come already.
        let lease = self.events[self.jobs[id].event].receipt.lease();
        if self.wiring.cut_off.is_cancelled() || lease.is_lost(Instant::now()) {
            task.abort();
        }
        self.tasks += 1;
        self.set_state(id, JobState::Writing(task));
    }

    /// Ends a job that has no task, as finished or as given up.
    pub(super) fn end_job(&mut self, id: JobId, finished: bool) {
        let job = self.jobs.remove(id);
        let event = &mut self.events[job.event];
        event.open_jobs -= 1;
        event.busy_jobs -= u32::from(job.state.is_busy());
        event.is_unfinished |= !finished;
        let (open_jobs, busy_jobs) = (event.open_jobs, event.busy_jobs);
        let may_return = open_jobs > 0 || event.is_unfinished;
        if finished
            && may_return
            && let Some(handler) = job.handler
        {
            let progress = event.progress.get_or_insert_default();
            self.handlers[handler].key.write(progress, HandlerProgress::Finished);
            // A write is worth its cost only if the event will stay for a retry. A release stores
            // the progress in any case.
            if progress.attempts > 0 {
                self.save_progress(job.event);
            }
        }
        match (open_jobs, busy_jobs) {
            (0, _) => self.settle(job.event),
            (_, 0) => self.set_waiting(job.event, true),
            _ => {}
        }
    }
}
