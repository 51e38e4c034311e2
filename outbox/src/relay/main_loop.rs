//! The relay's main loop.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use postroad_core::{
    MessageId, Result,
    transport::{Identity, StallGuard, StallKind, Stalls},
};
use sqlx::PgPool;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    RETRY, Shared,
    deferred::Deferred,
    leases::Leases,
    pass::Pass,
    poller::{self, Poller},
    selection::{Queue, SeqRange},
    sequence,
};
use crate::{database::Connections, sql::Sql};

// The relay polls, since a NOTIFY would make the application's commits take turns. The wait is a
// tenth of the time since the last row, within these bounds.
const BUSY_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(250);

/// How long a stop waits for committed rows to be sent, and then for the writes in flight.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
const LAST_WRITES_LIMIT: Duration = Duration::from_secs(1);

/// This bounds the memory of a relay for many services.
const PASSES_PER_TRANSPORT: usize = 4;

/// After this many failed passes in a row, refused rows are deferred.
const FAILURES_BEFORE_DEFERRING: u32 = 2;

pub(super) struct MainLoop {
    shared: Arc<Shared>,
    connection: Connections,
    leases: Leases,
    poller: Poller,
    queues: BTreeMap<Queue, QueueState>,
    passes: JoinSet<(Pass, Result<()>)>,
    staged: watch::Receiver<u64>,
    last_activity: Option<Instant>,
    next_poll: Instant,
    failures: u32,
    stalls: Stalls,
    /// This is set while the database cannot be read.
    stall: Option<StallGuard>,
}

/// What there is to do in a queue.
struct QueueState {
    /// Where rows wait that no pass has.
    waiting: Option<SeqRange>,
    /// The highest `seq` of the rows that were found last.
    highest: i64,
    confirmed: BTreeMap<i64, MessageId>,
    deferred: Deferred,
    has_pass: bool,
    failures: u32,
    /// This is set from a failed pass until the rows are sent again.
    stall: Option<StallGuard>,
    /// When the next pass may start. The queue that has waited longest goes first.
    next_pass: Instant,
}

impl MainLoop {
    pub fn new(shared: Arc<Shared>, pool: PgPool, identity: &Identity) -> Self {
        let mut leases = Leases::new(identity.replica.clone(), identity.settings.lease);
        if let Some(service) = &shared.service {
            for transport in shared.transports() {
                leases.want(&Queue { service: service.clone(), transport: transport.into() });
            }
        }
        Self {
            connection: Connections::new(pool, 1),
            leases,
            poller: Poller::new(shared.service.clone()),
            queues: BTreeMap::new(),
            passes: JoinSet::new(),
            staged: shared.metrics.staged.clone(),
            last_activity: None,
            next_poll: Instant::now(),
            failures: 0,
            stalls: identity.stalls.clone(),
            stall: None,
            shared,
        }
    }

    pub async fn run(mut self, stop: &CancellationToken) {
        while !stop.is_cancelled() {
            self.step().await;
            stop.run_until_cancelled(self.wait()).await;
        }
        if !matches!(timeout(FLUSH_LIMIT, self.flush()).await, Ok(Ok(()))) {
            tracing::warn!("the outbox was not flushed: its rows wait for the next relay");
        }
        self.leases.expire_all();
        let passes = async { while self.passes.join_next().await.is_some() {} };
        if timeout(LAST_WRITES_LIMIT, passes).await.is_err() {
            self.shared.abandon.cancel();
            while self.passes.join_next().await.is_some() {}
        }
        if let Err(error) = self.leases.release(&self.connection).await {
            tracing::warn!("the outbox's lease is left to run out: {error}");
        }
        self.connection.close().await;
    }

    /// Waits until the rows committed so far are sent, by this relay or by the one with the lease.
    async fn flush(&mut self) -> Result<()> {
        let mut poller = Poller::new(self.shared.service.clone());
        let (no_queues, transports) =
            (Queue::table([].iter()), Sql::text_array(self.shared.transports()));
        // The first try may meet a connection that broke while it was idle.
        if poller.poll(&self.connection, &no_queues).await.is_err() {
            poller.poll(&self.connection, &no_queues).await?;
        }
        let Some(snapshot) = poller.seen() else { return Ok(()) };
        while poller.has_waiting_rows(&self.connection, &transports, snapshot).await? {
            self.leases.renew_soon();
            self.next_poll = Instant::now();
            self.step().await;
            let _ = timeout(5 * BUSY_POLL, self.end_of_pass()).await;
        }
        Ok(())
    }

    async fn step(&mut self) {
        if Instant::now() >= self.next_poll {
            match self.poll().await {
                Ok(wait) => {
                    (self.failures, self.stall) = (0, None);
                    self.next_poll = (Instant::now() + wait).min(self.leases.renewal());
                }
                Err(error) => {
                    let why = format_args!("the outbox's relay cannot read the database: {error}");
                    self.stall = Some(self.stalls.raise(StallKind::Outbox, why));
                    self.failures = self.failures.saturating_add(1);
                    self.poller.forget();
                    self.next_poll = Instant::now() + RETRY.wait(self.failures);
                }
            }
        }
        self.start_passes();
    }

    /// Renews the leases and finds the new rows. Returns how long to wait before the next poll.
    async fn poll(&mut self) -> Result<Duration> {
        if self.leases.renew(&self.connection).await? {
            self.poller.forget();
        }
        self.queues.retain(|queue, state| state.has_pass || self.leases.expiry(queue).is_some());
        if self.shared.service.is_some() && self.leases.held().len() == 0 {
            return Ok(4 * IDLE_POLL);
        }
        let new_rows =
            self.poller.poll(&self.connection, &Queue::table(self.leases.held())).await?;
        for (queue, range) in new_rows.queues {
            // Rows for a transport that this app lacks are left to a relay that has it.
            if self.shared.outlet(&queue.transport).is_some() {
                self.leases.want(&queue);
            }
            if let Some(range) = range
                && self.leases.expiry(&queue).is_some()
            {
                // Rows that come in below others that wait are mostly just late commits.
                let is_below =
                    self.queues.get(&queue).is_some_and(|state| range.first <= state.highest);
                if (range.is_open_ended() || is_below)
                    && sequence::renumber_if_behind(&self.connection, &queue, range).await?
                {
                    // The next poll finds the rows again.
                    continue;
                }
                let state = self.queues.entry(queue).or_insert_with(QueueState::new);
                state.highest = range.last;
                state.waiting = Some(range.cover(state.waiting));
                self.last_activity = Some(Instant::now());
            }
        }
        let mut promoted = false;
        for queue in new_rows.due {
            promoted |= poller::promote_due(&self.connection, &queue).await?;
        }
        let quiet = self.last_activity.map_or(Duration::MAX, |last| last.elapsed());
        Ok(if promoted { Duration::ZERO } else { (quiet / 10).clamp(BUSY_POLL, IDLE_POLL) })
    }

    fn start_passes(&mut self) {
        let Some(snapshot) = self.poller.seen() else { return };
        let mut running = BTreeMap::<_, usize>::new();
        let mut queues: Vec<_> = self.queues.iter_mut().collect();
        queues.sort_by_key(|(_, state)| (!state.has_pass, state.next_pass));
        for (queue, state) in queues {
            let running = running.entry(&queue.transport).or_default();
            if let Some(range) = state.deferred.take_due() {
                state.waiting = Some(range.cover(state.waiting));
            }
            if !state.has_pass
                && state.waiting.is_some()
                && let Some(outlet) = self.shared.outlet(&queue.transport)
                && *running < PASSES_PER_TRANSPORT
                && state.next_pass <= Instant::now()
                && let Some(expiry) = self.leases.expiry(queue)
                && !expiry.has_passed()
            {
                let mut pass = Pass {
                    shared: Arc::clone(&self.shared),
                    queue: queue.clone(),
                    outlet: outlet.clone(),
                    snapshot: snapshot.clone(),
                    expiry: expiry.clone(),
                    left: state.waiting.take(),
                    confirmed: std::mem::take(&mut state.confirmed),
                    deferred: std::mem::take(&mut state.deferred),
                    may_defer: state.failures >= FAILURES_BEFORE_DEFERRING,
                };
                state.has_pass = true;
                self.passes.spawn(async move {
                    let result = pass.run().await;
                    (pass, result)
                });
            }
            *running += usize::from(state.has_pass);
        }
    }

    /// Waits until there may be something to do.
    async fn wait(&mut self) {
        let now = Instant::now();
        let due_times = self
            .queues
            .values()
            .flat_map(|state| [Some(state.next_pass), state.deferred.next_try()]);
        let wake = due_times.flatten().filter(|due| *due > now).fold(self.next_poll, Instant::min);
        let polls_slowly = self.next_poll > now + 2 * BUSY_POLL
            && self.failures == 0
            && self.leases.held().len() > 0;
        let mut staged = self.staged.clone();
        tokio::select! {
            () = sleep_until(wake) => {}
            () = self.end_of_pass() => {}
            Ok(()) = staged.changed(), if polls_slowly => {
                // This process has written a row, so it will probably commit soon.
                self.staged = staged;
                self.last_activity = Some(Instant::now());
                self.next_poll = self.next_poll.min(Instant::now() + BUSY_POLL);
            }
        }
    }

    /// Waits for a pass to end, and takes back what it left.
    async fn end_of_pass(&mut self) {
        let (Pass { queue, left, confirmed, deferred, .. }, result) =
            match self.passes.join_next().await {
                Some(Ok(ended)) => ended,
                None => return std::future::pending().await,
                Some(Err(panic)) => return self.restart(panic),
            };
        let Some(state) = self.queues.get_mut(&queue) else { return };
        state.waiting = left.map(|range| range.cover(state.waiting)).or(state.waiting);
        (state.confirmed, state.has_pass, state.next_pass) = (confirmed, false, Instant::now());
        state.deferred = deferred;
        if left.is_none() {
            state.deferred.plan_next_try();
        }
        let Queue { service, transport } = &queue;
        match result {
            Ok(()) if state.deferred.is_empty() => (state.failures, state.stall) = (0, None),
            Ok(()) => {}
            Err(error) => {
                let why = format_args!(
                    "the outbox's rows of {service} for {transport} must wait: {error}"
                );
                state.stall = Some(self.stalls.raise(StallKind::Outbox, why));
                state.failures = state.failures.saturating_add(1);
                state.next_pass += RETRY.wait(state.failures);
            }
        }
        if state.waiting.is_none() && state.deferred.is_empty() {
            self.queues.remove(&queue);
        }
    }

    /// Forgets all state after a transport has panicked, since what its pass knew is lost.
    fn restart(&mut self, panic: tokio::task::JoinError) {
        tracing::error!("the outbox's relay starts afresh: {panic}");
        self.passes = JoinSet::new();
        self.queues.clear();
        self.poller.forget();
        self.next_poll = Instant::now() + RETRY.max;
    }
}

impl QueueState {
    fn new() -> Self {
        Self {
            waiting: None,
            highest: i64::MIN,
            confirmed: BTreeMap::new(),
            deferred: Deferred::default(),
            has_pass: false,
            failures: 0,
            stall: None,
            next_pass: Instant::now(),
        }
    }
}
