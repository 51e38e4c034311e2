//! The dispatcher of a transport's events.
//!
//! An [`Event`] that has its key's turn gets a [`Job`] for each matching handler. A job is queued,
//! runs, waits out a backoff or writes a dead letter, and the event is settled when its last job ends.

mod intake;
mod jobs;
mod poison;
mod progress;
mod unmatched;
mod unreadable;
mod waiting;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::{HashMap, quality::RandomState};
use slab::Slab;
use tokio::time::{Instant, sleep_until};

use super::{
    IsolationLock, Wiring,
    read_ahead::ReadAhead,
    route::BoundRoute,
    runner::{InlineBudget, LEASE_CHECK, Report, RunResult, Runner, TIME_SLICE, Task},
};
use crate::{
    Counter, Envelope, Pattern, PatternSet,
    transport::{Lane, Progress, Receipt, Room, StallGuard},
};
use poison::ConcurrencyPermit;
use progress::ProgressKey;
use unmatched::Unmatched;
use unreadable::BlockedKeys;
use waiting::Waiting;

type EventId = usize;
type JobId = usize;

struct Event {
    envelope: Arc<Envelope>,
    receipt: Receipt,
    progress: Option<Box<Progress>>,
    size: usize,
    /// The hash of its first segment and key, while it has or waits for that key's turn.
    key: Option<u64>,
    /// Replicas keep dying while they hold it, so it runs in isolation.
    is_poison_candidate: bool,
    /// A handler may have run for it before this delivery.
    may_have_run: bool,
    /// How many of its jobs have not ended.
    open_jobs: u32,
    /// How many of those are queued or running.
    busy_jobs: u32,
    /// Whether it counts as waiting, and not against the read-ahead.
    is_waiting: bool,
    /// A job was given up, so the event goes back to the broker.
    is_unfinished: bool,
}

struct Job {
    event: EventId,
    /// This is `None` for an event that no handler of this replica can take.
    handler: Option<usize>,
    failures: u32,
    state: JobState,
}

enum JobState {
    Queued,
    Running(Task),
    BackingOff,
    /// A dead letter or a hand-over is being written.
    Writing(Task),
    /// The event waits for a replica that can read it.
    Unreadable {
        _stall: StallGuard,
    },
}

struct Handler {
    route: Arc<BoundRoute>,
    key: ProgressKey,
    pool: usize,
    inline_budget: InlineBudget,
}

/// Handler slots, and the jobs that wait for one.
struct Pool {
    free: usize,
    queue: VecDeque<JobId>,
}

/// What a task of this dispatcher comes back with.
enum TaskResult {
    Ran(RunResult),
    Written(Counter),
    RecordedPatterns(Vec<Pattern>),
}

impl From<RunResult> for TaskResult {
    fn from(ran: RunResult) -> Self {
        Self::Ran(ran)
    }
}

struct Dispatcher {
    wiring: Wiring,
    lane: Lane,
    runner: Runner<TaskResult>,
    handlers: Vec<Handler>,
    patterns: PatternSet,
    pools: Vec<Pool>,
    events: Slab<Event>,
    jobs: Slab<Job>,
    /// For each key that has an event in flight, the events queued behind it. Two keys with the same
    /// hash share a queue, which costs only concurrency.
    keys: HashMap<u64, VecDeque<EventId>>,
    key_hasher: RandomState,
    /// Events whose turn has come, which get their jobs next.
    admitted: VecDeque<EventId>,
    retries: BTreeSet<(Instant, JobId)>,
    /// Jobs of poison candidates, which run one at a time. The first may be running.
    isolation_queue: VecDeque<JobId>,
    /// How many runs of poison candidates have succeeded.
    cleared_candidates: usize,
    isolation_lock: IsolationLock,
    permit: ConcurrencyPermit,
    unmatched: Unmatched,
    blocked_keys: BlockedKeys,
    read_ahead: ReadAhead,
    waiting: Waiting,
    /// How many jobs have a task.
    tasks: usize,
    stopping: bool,
    reported_in_hand: usize,
}

pub(super) async fn dispatch(
    wiring: Wiring,
    routes: Vec<Arc<BoundRoute>>,
    isolation_lock: IsolationLock,
) {
    let (runner, mut reports) =
        Runner::new(wiring.stack.clone(), wiring.identity().supervisor.clone());
    let Wiring { feed, cut_off, .. } = wiring.clone();
    let mut dispatcher = Dispatcher::new(wiring, runner, routes, isolation_lock.clone());
    let mut leases = feed.watch_leases();
    let mut next_lease_check = Instant::now();
    let mut alarm = std::pin::pin!(sleep_until(next_lease_check));
    let mut cut = false;
    loop {
        while let Ok(report) = reports.try_recv() {
            dispatcher.on_report(report);
        }
        let now = Instant::now();
        let (stopping, cutting) = (feed.is_stopped(), cut_off.is_cancelled());
        if leases.has_changed().unwrap_or(false)
            || (stopping, cutting) != (dispatcher.stopping, cut)
        {
            leases.mark_unchanged();
            (dispatcher.stopping, cut) = (stopping, cutting);
            dispatcher.sweep(now, cut);
        }
        if now >= next_lease_check {
            dispatcher.revoke_expired_leases(now);
            next_lease_check = now + LEASE_CHECK;
        }
        if dispatcher.work(now) {
            tokio::task::yield_now().await;
            continue;
        }
        if stopping && dispatcher.events.is_empty() {
            return;
        }
        let next_retry = dispatcher.retries.first().map(|&(due, _)| due);
        let lease_check = (dispatcher.tasks > 0).then_some(next_lease_check);
        let wake_at = [next_retry, lease_check, dispatcher.read_ahead.stale_at()];
        let wake_at = wake_at.into_iter().flatten().min();
        if let Some(wake_at) = wake_at
            && wake_at != alarm.deadline()
        {
            alarm.as_mut().reset(wake_at);
        }
        tokio::select! {
            biased;
            () = feed.events().arrival() => {}
            Some(report) = reports.recv() => dispatcher.on_report(report),
            () = &mut alarm, if wake_at.is_some() => {}
            Ok(()) = leases.changed() => leases.mark_changed(),
            _ = isolation_lock.0.read(), if dispatcher.permit.is_refused() => {}
            () = feed.stopped(), if !stopping => {}
            () = cut_off.cancelled(), if stopping && !cut => {}
        }
    }
}

impl Dispatcher {
    fn new(
        wiring: Wiring,
        runner: Runner<TaskResult>,
        routes: Vec<Arc<BoundRoute>>,
        isolation_lock: IsolationLock,
    ) -> Self {
        let patterns = PatternSet::new(routes.iter().map(|bound| &bound.route.pattern));
        let mut pools = Vec::new();
        let mut shared_pool = None;
        let mut handlers = Vec::new();
        let keys = ProgressKey::for_routes(&routes);
        for (route, key) in routes.into_iter().zip(keys) {
            let pool = match route.route.settings.concurrency {
                Some(_) => pools.len(),
                None => *shared_pool.get_or_insert(pools.len()),
            };
            if pool == pools.len() {
                pools.push(Pool { free: route.concurrency, queue: VecDeque::new() });
            }
            handlers.push(Handler { route, key, pool, inline_budget: InlineBudget::new() });
        }
        let slots: usize = pools.iter().map(|pool| pool.free).sum();
        Self {
            lane: wiring.feed.events().clone(),
            read_ahead: ReadAhead::new(slots.max(1)),
            waiting: Waiting::new(wiring.identity()),
            wiring,
            runner,
            handlers,
            patterns,
            pools,
            events: Slab::new(),
            jobs: Slab::new(),
            keys: HashMap::default(),
            key_hasher: RandomState::default(),
            admitted: VecDeque::new(),
            retries: BTreeSet::new(),
            isolation_queue: VecDeque::new(),
            cleared_candidates: 0,
            isolation_lock,
            permit: ConcurrencyPermit::default(),
            unmatched: Unmatched::default(),
            blocked_keys: BlockedKeys::default(),
            tasks: 0,
            stopping: false,
            reported_in_hand: 0,
        }
    }

    fn count(&self, counter: Counter) {
        self.wiring.outlet.identity().counters.add(counter, 1);
    }

    fn report_in_hand(&mut self, in_hand: usize) {
        let before = std::mem::replace(&mut self.reported_in_hand, in_hand);
        self.wiring.outlet.identity().counters.change_in_hand(before, in_hand);
    }

    /// Accepts new events and starts what it can. Returns whether the time slice ended first.
    fn work(&mut self, mut now: Instant) -> bool {
        let slice_end = now + TIME_SLICE;
        self.permit.begin_slice();
        while let Some(&(due, job)) = self.retries.first()
            && due <= now
        {
            self.retries.pop_first();
            self.enqueue(job);
        }
        while now < slice_end {
            // A batch is handled before the next is opened, while it is still in the cache.
            if let Some(event) = self.admitted.pop_front() {
                self.create_jobs(event, now);
            } else if !self.start_jobs(&mut now, slice_end) {
                let Some(batch) = self.lane.take() else { break };
                self.accept(batch);
                now = Instant::now();
            }
        }
        if self.read_ahead.running.messages == 0 {
            self.permit.release();
        }
        self.look_up_patterns();
        if self.waiting.resume_if_eased() {
            self.lane.announce_room();
        }
        self.read_ahead.update_rate(now);
        let room = self.read_ahead.room();
        self.lane.offer(if self.waiting.is_overfull() { Room::default() } else { room });
        self.report_in_hand(self.events.len());
        now >= slice_end
    }

    fn on_report(&mut self, Report { token, result }: Report<TaskResult>) {
        match result {
            Some(TaskResult::RecordedPatterns(patterns)) => self.route_unmatched(&patterns),
            None if token == Unmatched::TOKEN => self.unmatched.cancel(&mut self.admitted),
            Some(TaskResult::Ran(ran)) => {
                self.on_task_ended(token);
                self.on_run_ended(token, ran);
            }
            Some(TaskResult::Written(counter)) => {
                self.on_task_ended(token);
                self.count(counter);
                self.end_job(token, true);
            }
            None => {
                self.record_interruption(token);
                self.on_task_ended(token);
                self.end_job(token, false);
            }
        }
    }

    /// Revokes the leases that have run out under a task. That leads to a sweep, which cancels it.
    fn revoke_expired_leases(&self, now: Instant) {
        let with_task =
            |job: &&Job| matches!(job.state, JobState::Running(_) | JobState::Writing(_));
        for job in self.jobs.iter().map(|(_, job)| job).filter(with_task).take(self.tasks) {
            let lease = self.events[job.event].receipt.lease();
            if lease.is_lost(now) {
                lease.revoke();
            }
        }
    }

    fn may_start(&self, event: EventId, now: Instant) -> bool {
        !self.stopping && self.events[event].receipt.lease().is_held(now)
    }

    /// Releases what may no longer start, and cancels what may no longer run.
    fn sweep(&mut self, now: Instant, cut_off: bool) {
        let mut keys = std::mem::take(&mut self.keys);
        for behind in keys.values_mut() {
            behind.retain(|&event| {
                let keep = self.may_start(event, now);
                if !keep {
                    // It never had the key's turn, so it has none to pass on.
                    self.events[event].key = None;
                    self.admitted.push_back(event);
                }
                keep
            });
        }
        self.keys = keys;

        let mut given_up = Vec::new();
        for (id, job) in &self.jobs {
            match &job.state {
                JobState::Running(task) | JobState::Writing(task) => {
                    if cut_off || self.events[job.event].receipt.lease().is_lost(now) {
                        task.abort();
                    }
                }
                _ if self.may_start(job.event, now) => {}
                _ => given_up.push(id),
            }
        }
        for job in given_up {
            self.end_job(job, false);
        }
        let jobs = &self.jobs;
        self.pools.iter_mut().for_each(|pool| pool.queue.retain(|&job| jobs.contains(job)));
        self.isolation_queue.retain(|&job| jobs.contains(job));
        self.retries.retain(|&(_, job)| jobs.contains(job));
        self.sweep_unmatched(now);
        self.blocked_keys.forget_given_up();
        if self.stopping {
            self.unmatched.abort();
            self.handlers.iter().for_each(|handler| handler.route.stopping.cancel());
        }
        self.handlers.iter().for_each(|handler| handler.route.swept.notify_waiters());
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.report_in_hand(0);
    }
}
