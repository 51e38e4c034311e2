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
    aside::Aside,
    leases::Leases,
    news::{self, Lane, Lookout, Span},
    pass::Pass,
    sequence,
};
use crate::sql::{self, Connections};

// The relay polls, since a NOTIFY would make the application's commits take turns. The wait is a
// tenth of the time since the last row, within these bounds.
const BUSY_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(250);

/// How long a stop waits for committed rows to be sent, and then for the writes under way.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
const LAST_WRITES_LIMIT: Duration = Duration::from_secs(1);

/// Bounds the memory of a relay for many services.
const PASSES_PER_TRANSPORT: usize = 4;

/// After this many failed passes in a row, refused rows are set aside.
const FAILURES_BEFORE_ASIDE: u32 = 2;

pub(super) struct Dispatcher {
    shared: Arc<Shared>,
    database: Connections,
    leases: Leases,
    lookout: Lookout,
    lanes: BTreeMap<Lane, Work>,
    passes: JoinSet<(Pass, Result<()>)>,
    staged: watch::Receiver<u64>,
    last_activity: Option<Instant>,
    next_look: Instant,
    failures: u32,
    stalls: Stalls,
    /// Set while the database cannot be read.
    stall: Option<StallGuard>,
}

/// What there is to do in a lane.
struct Work {
    /// Where rows wait that no pass has.
    waiting: Option<Span>,
    /// The highest `seq` of the rows that were found last.
    highest: i64,
    confirmed: BTreeMap<i64, MessageId>,
    aside: Aside,
    has_pass: bool,
    failures: u32,
    /// Set from a failed pass until the rows are sent again.
    stall: Option<StallGuard>,
    /// When the next pass may start. The lane that has waited longest goes first.
    turn: Instant,
}

impl Dispatcher {
    pub fn new(shared: Arc<Shared>, pool: PgPool, identity: &Identity) -> Self {
        let mut leases = Leases::new(identity.replica.clone(), identity.settings.lease);
        if let Some(service) = &shared.service {
            for transport in shared.transports() {
                leases.want(&Lane { service: service.clone(), transport: transport.into() });
            }
        }
        Self {
            database: Connections::new(pool, 1),
            leases,
            lookout: Lookout::new(shared.service.clone()),
            lanes: BTreeMap::new(),
            passes: JoinSet::new(),
            staged: shared.figures.staged.clone(),
            last_activity: None,
            next_look: Instant::now(),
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
        self.leases.end_terms();
        let passes = async { while self.passes.join_next().await.is_some() {} };
        if timeout(LAST_WRITES_LIMIT, passes).await.is_err() {
            self.shared.abandon.cancel();
            while self.passes.join_next().await.is_some() {}
        }
        if let Err(error) = self.leases.release(&self.database).await {
            tracing::warn!("the outbox's lease is left to run out: {error}");
        }
        self.database.close().await;
    }

    /// Waits until the rows committed so far are sent, by this relay or by the one with the lease.
    async fn flush(&mut self) -> Result<()> {
        let mut so_far = Lookout::new(self.shared.service.clone());
        let (no_lanes, transports) = (Lane::table([].iter()), sql::array(self.shared.transports()));
        // The first try may meet a connection that broke while it was idle.
        if so_far.look(&self.database, &no_lanes).await.is_err() {
            so_far.look(&self.database, &no_lanes).await?;
        }
        let Some(snapshot) = so_far.seen() else { return Ok(()) };
        while so_far.any_waits(&self.database, &transports, snapshot).await? {
            self.leases.renew_soon();
            self.next_look = Instant::now();
            self.step().await;
            let _ = timeout(5 * BUSY_POLL, self.end_of_pass()).await;
        }
        Ok(())
    }

    async fn step(&mut self) {
        if Instant::now() >= self.next_look {
            match self.look().await {
                Ok(wait) => {
                    (self.failures, self.stall) = (0, None);
                    self.next_look = (Instant::now() + wait).min(self.leases.renewal());
                }
                Err(error) => {
                    let why = format_args!("the outbox's relay cannot read the database: {error}");
                    self.stall = Some(self.stalls.raise(StallKind::Outbox, why));
                    self.failures = self.failures.saturating_add(1);
                    self.lookout.forget();
                    self.next_look = Instant::now() + RETRY.wait(self.failures);
                }
            }
        }
        self.start_passes();
    }

    /// Sees to the leases and notes the new rows. Returns how long to wait before the next look.
    async fn look(&mut self) -> Result<Duration> {
        if self.leases.renew(&self.database).await? {
            self.lookout.forget();
        }
        self.lanes.retain(|lane, work| work.has_pass || self.leases.term(lane).is_some());
        if self.shared.service.is_some() && self.leases.held().len() == 0 {
            return Ok(4 * IDLE_POLL);
        }
        let news = self.lookout.look(&self.database, &Lane::table(self.leases.held())).await?;
        for (lane, span) in news.lanes {
            // Rows for a transport that this app lacks are left to a relay that has it.
            if self.shared.outlet(&lane.transport).is_some() {
                self.leases.want(&lane);
            }
            if let Some(span) = span.filter(|_| self.leases.term(&lane).is_some()) {
                // Rows that come in below others that wait are mostly just late commits.
                let is_below = self.lanes.get(&lane).is_some_and(|work| span.first <= work.highest);
                if (span.is_open_ended() || is_below)
                    && sequence::mend_if_behind(&self.database, &lane, span).await?
                {
                    // The next look finds the rows again.
                    continue;
                }
                let work = self.lanes.entry(lane).or_insert_with(Work::new);
                work.highest = span.last;
                work.waiting = Some(span.cover(work.waiting));
                self.last_activity = Some(Instant::now());
            }
        }
        let mut released = false;
        for lane in news.due {
            released |= news::release_due(&self.database, &lane).await?;
        }
        let quiet = self.last_activity.map_or(Duration::MAX, |last| last.elapsed());
        Ok(if released { Duration::ZERO } else { (quiet / 10).clamp(BUSY_POLL, IDLE_POLL) })
    }

    fn start_passes(&mut self) {
        let Some(snapshot) = self.lookout.seen() else { return };
        let mut running = BTreeMap::<_, usize>::new();
        let mut lanes: Vec<_> = self.lanes.iter_mut().collect();
        lanes.sort_by_key(|(_, work)| (!work.has_pass, work.turn));
        for (lane, work) in lanes {
            let running = running.entry(&lane.transport).or_default();
            if let Some(span) = work.aside.take_due() {
                work.waiting = Some(span.cover(work.waiting));
            }
            if !work.has_pass
                && work.waiting.is_some()
                && let Some(outlet) = self.shared.outlet(&lane.transport)
                && *running < PASSES_PER_TRANSPORT
                && work.turn <= Instant::now()
                && let Some(term) = self.leases.term(lane).filter(|term| term.is_running())
            {
                let mut pass = Pass {
                    shared: Arc::clone(&self.shared),
                    lane: lane.clone(),
                    outlet: outlet.clone(),
                    snapshot: snapshot.clone(),
                    term: term.clone(),
                    left: work.waiting.take(),
                    confirmed: std::mem::take(&mut work.confirmed),
                    aside: std::mem::take(&mut work.aside),
                    may_set_aside: work.failures >= FAILURES_BEFORE_ASIDE,
                };
                work.has_pass = true;
                self.passes.spawn(async move {
                    let result = pass.run().await;
                    (pass, result)
                });
            }
            *running += usize::from(work.has_pass);
        }
    }

    /// Waits until there may be something to do.
    async fn wait(&mut self) {
        let now = Instant::now();
        let turns = self.lanes.values().flat_map(|work| [Some(work.turn), work.aside.next_try()]);
        let wake = turns.flatten().filter(|turn| *turn > now).fold(self.next_look, Instant::min);
        let is_dozing = self.next_look > now + 2 * BUSY_POLL
            && self.failures == 0
            && self.leases.held().len() > 0;
        let mut staged = self.staged.clone();
        tokio::select! {
            () = sleep_until(wake) => {}
            () = self.end_of_pass() => {}
            Ok(()) = staged.changed(), if is_dozing => {
                // This process has written a row, so a commit is near.
                self.staged = staged;
                self.last_activity = Some(Instant::now());
                self.next_look = self.next_look.min(Instant::now() + BUSY_POLL);
            }
        }
    }

    /// Waits for a pass to end, and takes back what it left.
    async fn end_of_pass(&mut self) {
        let (Pass { lane, left, confirmed, aside, .. }, result) =
            match self.passes.join_next().await {
                Some(Ok(ended)) => ended,
                None => return std::future::pending().await,
                Some(Err(panic)) => return self.start_afresh(panic),
            };
        let Some(work) = self.lanes.get_mut(&lane) else { return };
        work.waiting = left.map(|span| span.cover(work.waiting)).or(work.waiting);
        (work.confirmed, work.has_pass, work.turn) = (confirmed, false, Instant::now());
        work.aside = aside;
        if left.is_none() {
            work.aside.plan_next_try();
        }
        let Lane { service, transport } = &lane;
        match result {
            Ok(()) if work.aside.is_empty() => (work.failures, work.stall) = (0, None),
            Ok(()) => {}
            Err(error) => {
                let why = format_args!(
                    "the outbox's rows of {service} for {transport} must wait: {error}"
                );
                work.stall = Some(self.stalls.raise(StallKind::Outbox, why));
                work.failures = work.failures.saturating_add(1);
                work.turn += RETRY.wait(work.failures);
            }
        }
        if work.waiting.is_none() && work.aside.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    /// A transport that panics takes what its pass knew with it.
    fn start_afresh(&mut self, panic: tokio::task::JoinError) {
        tracing::error!("the outbox's relay starts afresh: {panic}");
        self.passes = JoinSet::new();
        self.lanes.clear();
        self.lookout.forget();
        self.next_look = Instant::now() + RETRY.max;
    }
}

impl Work {
    fn new() -> Self {
        let (waiting, confirmed, aside, has_pass, failures) = Default::default();
        Self {
            waiting,
            highest: i64::MIN,
            confirmed,
            aside,
            has_pass,
            failures,
            stall: None,
            turn: Instant::now(),
        }
    }
}
