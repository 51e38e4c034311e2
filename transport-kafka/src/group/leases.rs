//! Renewing a member's leases, on the word of its group's coordinator alone.
//!
//! A lease runs out by the clock, so no thread here has to notice anything: one that hangs just
//! fails to renew. Two kinds of answer renew it.
//!
//! 1. The coordinator accepts a commit. It then keeps the member for a whole session timeout.
//! 2. The coordinator's last commit for a partition still names this replica as its holder. Whoever
//!    takes the partition commits its own name, and then waits for [`TAKEOVER_WAIT`].
//!
//! The second kind is for rebalances, as a commit waits behind a join for as long as the slowest member.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{
    Result, Settings,
    transport::{Lease, Vital},
};
use tokio_util::sync::CancellationToken;

use super::commits::read_commits_once;
use crate::{
    broker::Broker,
    client::{Consumer, PartitionId},
    threads::Detached,
};

/// How long a replica leaves a partition alone after it has replaced another as its holder.
pub(super) const TAKEOVER_WAIT: Duration = Duration::from_secs(2);
const ROUND: Duration = Duration::from_millis(200);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The term of a lease that never runs out.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The leases of one stay in a group. Its thread ends when this is dropped.
pub(super) struct Leases(Arc<Shared>);

struct Shared {
    broker: Arc<Broker>,
    state: Mutex<State>,
    ended: CancellationToken,
}

struct State {
    terms: BTreeMap<PartitionId, TimedLease>,
    /// When the last commit that was accepted had been sent.
    committed_at: Instant,
    /// Whether a lease has run out since the coordinator last accepted this member.
    has_lapsed: bool,
}

struct TimedLease {
    lease: Lease,
    until: Instant,
}

impl TimedLease {
    fn extend(&mut self, until: Instant) {
        if until > self.until {
            self.until = until;
            self.lease.renew(until.into());
        }
    }
}

impl Leases {
    /// `client` can ask for the group's commits, on a connection that no join holds up.
    pub fn start(
        broker: &Arc<Broker>,
        group: &str,
        client: &Arc<Detached<Consumer>>,
    ) -> Result<Self> {
        let state =
            State { terms: BTreeMap::new(), committed_at: Instant::now(), has_lapsed: false };
        let shared = Arc::new(Shared {
            broker: Arc::clone(broker),
            state: Mutex::new(state),
            ended: CancellationToken::new(),
        });
        let (for_thread, client) = (Arc::clone(&shared), Arc::clone(client));
        let vital = broker.vitals.register(format!("the lease in {group}"));
        broker.spawn_thread("kafka-leases", move || for_thread.run(&client, vital))?;
        Ok(Self(shared))
    }

    /// Renews every lease, since the coordinator has accepted a commit that was sent at `sent`.
    pub fn commit_accepted(&self, sent: Instant) {
        let until = self.0.broker.lease_term(sent);
        let mut state = self.0.state.lock();
        (state.committed_at, state.has_lapsed) = (sent, false);
        state.terms.values_mut().for_each(|term| term.extend(until));
    }

    /// Notes that the coordinator has taken the member into a new generation of the group.
    pub fn joined(&self) {
        self.0.state.lock().has_lapsed = false;
    }

    /// Whether the leases need a commit, even if nothing has changed.
    pub fn need_commit(&self) -> bool {
        self.0.state.lock().committed_at.elapsed() > self.0.broker.identity.settings.lease / 10
    }

    /// Starts to renew the lease of a partition that the last accepted commit has claimed.
    pub fn add(&self, id: PartitionId, lease: &Lease) {
        let mut state = self.0.state.lock();
        let until = self.0.broker.lease_term(state.committed_at);
        lease.renew(until.into());
        state.terms.insert(id, TimedLease { lease: lease.clone(), until });
    }

    pub fn revoke(&self, id: &PartitionId) {
        if let Some(term) = self.0.state.lock().terms.remove(id) {
            term.lease.revoke();
        }
    }

    /// Lets a lease last for good, once a commit has told the next holder to skip all that runs under it.
    pub fn detach(&self, id: &PartitionId) {
        if let Some(mut term) = self.0.state.lock().terms.remove(id) {
            term.extend(Instant::now() + FOREVER);
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.0.ended.cancel();
    }
}

impl Shared {
    fn run(&self, client: &Consumer, mut vital: Vital) {
        while !self.ended.is_cancelled() {
            self.renew_by_reading(client);
            let mut state = self.state.lock();
            let now = Instant::now();
            state.has_lapsed |= state.terms.values().any(|term| term.until <= now);
            let has_lapsed = state.has_lapsed;
            drop(state);
            if has_lapsed {
                vital.down("the group's coordinator has not confirmed it in time");
            } else {
                vital.up();
            }
            std::thread::sleep(ROUND);
        }
    }

    fn renew_by_reading(&self, client: &Consumer) {
        let (asked, identity) = (Instant::now(), &self.broker.identity);
        let state = self.state.lock();
        let until = (asked + TAKEOVER_WAIT)
            .min(state.committed_at + longest_without_commit(&identity.settings))
            .min(self.broker.lease_term(asked));
        let is_due = |term: &TimedLease| (asked..until).contains(&term.until);
        let due = state.terms.iter().filter(|(_, term)| is_due(term));
        let ids: Vec<_> = due.map(|(id, _)| id.clone()).collect();
        drop(state);

        let Ok(commits) = read_commits_once(client, &ids, READ_TIMEOUT) else { return };
        let mut state = self.state.lock();
        for (id, commit) in ids.iter().zip(commits) {
            let is_ours =
                commit.is_some_and(|commit| commit.holder.as_ref() == Some(&identity.replica));
            if is_ours && let Some(term) = state.terms.get_mut(id) {
                term.extend(until);
            }
        }
    }
}

/// How long leases may be renewed without a commit.
///
/// A join waits for a sibling to drain or to time out, and no longer. The limit matters because a
/// coordinator that is cut off from its cluster goes on answering reads, but accepts no commit.
fn longest_without_commit(settings: &Settings) -> Duration {
    settings.drain.max(settings.lease) + settings.lease / 2 + TAKEOVER_WAIT
}
