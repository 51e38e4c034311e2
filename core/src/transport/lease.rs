//! A replica's hold on one stream or partition.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

/// Time for the engine to find that a lease has run out, and to cancel its handlers.
const MOST_NOTICE: Duration = Duration::from_millis(500);

/// A replica's hold on the messages of one stream or partition, made by
/// [`Feed::lease`](super::Feed::lease). Once given up it stays so: make a new one.
#[derive(Clone, Debug)]
pub struct Lease(Arc<State>);

#[derive(Debug)]
struct State {
    since: Instant,
    term_micros: AtomicU64,
    recalled: AtomicBool,
    revoked: AtomicBool,
    paused: AtomicBool,
    engine: watch::Sender<()>,
}

impl Lease {
    pub(super) fn new(engine: watch::Sender<()>) -> Self {
        Self(Arc::new(State {
            since: Instant::now(),
            term_micros: AtomicU64::new(u64::MAX),
            recalled: false.into(),
            revoked: false.into(),
            paused: false.into(),
            engine,
        }))
    }

    /// Says that from `until` another replica may have the messages. Unless renewed again the lease
    /// runs out a moment before, so that its handlers are cancelled by then, and a process that was
    /// frozen starts nothing when it wakes. Returns false if it was lost already.
    pub fn renew(&self, until: Instant) -> bool {
        let now = Instant::now();
        let alive = !self.is_lost(now);
        let notice = (until.saturating_duration_since(now) / 6).min(MOST_NOTICE);
        let term = (until - notice).saturating_duration_since(self.0.since);
        self.0.term_micros.store(term.as_micros() as u64, SeqCst);
        alive
    }

    /// Asks for the messages back: running handlers go on, and all else is released.
    pub fn recall(&self) {
        self.announce(&self.0.recalled);
    }

    /// Ends the lease: running handlers are cancelled, and all is released.
    ///
    /// A call that is cancelled after a [`recall`](Self::recall) is answered with `SHUTDOWN`.
    pub fn revoke(&self) {
        self.announce(&self.0.revoked);
    }

    fn announce(&self, flag: &AtomicBool) {
        if !flag.swap(true, SeqCst) {
            self.0.engine.send_replace(());
        }
    }

    /// Whether work may start at `now`.
    pub fn is_held(&self, now: Instant) -> bool {
        !self.is_recalled() && !self.is_lost(now)
    }

    /// Whether [`recall`](Self::recall) was called.
    pub fn is_recalled(&self) -> bool {
        self.0.recalled.load(SeqCst)
    }

    /// Whether the lease was revoked, or has run out by `now`.
    pub fn is_lost(&self, now: Instant) -> bool {
        let term = Duration::from_micros(self.0.term_micros.load(SeqCst));
        if now.saturating_duration_since(self.0.since) >= term {
            self.revoke();
        }
        self.0.revoked.load(SeqCst)
    }

    /// Whether so many of its events wait on retries or keys that no more should be read for now.
    pub fn is_paused(&self) -> bool {
        self.0.paused.load(SeqCst)
    }

    /// Whether it was recalled or revoked, without asking the clock.
    pub(crate) fn is_given_up(&self) -> bool {
        self.is_recalled() || self.0.revoked.load(SeqCst)
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.0.paused.store(paused, SeqCst);
    }

    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
