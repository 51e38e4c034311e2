//! The faults, and the order in which a seed deals them.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// Something that goes wrong. Half of the processes reach the broker through a proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fault {
    /// SIGKILL to a replica, which is replaced.
    KillReplica,
    /// SIGKILL to a producer or a caller.
    KillSender,
    /// SIGKILL to the process whose relay holds the outbox's lease.
    KillRelay,
    /// SIGTERM to a replica, while its replacement starts.
    StopReplica,
    /// SIGSTOP to a replica, for less than a lease.
    PauseReplica,
    /// SIGSTOP to a replica, for longer than a lease.
    FreezeReplica,
    /// SIGSTOP to the active relay, for longer than a lease.
    FreezeRelay,
    /// A service goes to between one and four replicas.
    Scale,
    /// SIGKILL to the broker, which starts again.
    RestartBroker,
    /// SIGSTOP to the broker, for longer than a lease.
    FreezeBroker,
    /// PostgreSQL crashes, and starts again.
    RestartDatabase,
    /// The proxy closes its connections.
    Cut,
    /// The proxy passes nothing for longer than a lease, and then all that it held back.
    Partition,
    /// The proxy's open connections go silent, until the next partition ends. New ones work.
    Silence,
}

/// A fault, and a number that chooses its victim or its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub fault: Fault,
    pub choice: usize,
}

impl Fault {
    /// The faults of one round, which are shuffled anew for each.
    pub const ROUND: [Self; 16] = [
        Self::KillReplica,
        Self::KillReplica,
        Self::KillSender,
        Self::KillRelay,
        Self::StopReplica,
        Self::PauseReplica,
        Self::FreezeReplica,
        Self::FreezeRelay,
        Self::Scale,
        Self::Scale,
        Self::RestartBroker,
        Self::FreezeBroker,
        Self::RestartDatabase,
        Self::Cut,
        Self::Partition,
        Self::Silence,
    ];
}

pub(super) fn steps(seed: u64) -> impl Iterator<Item = Step> {
    let mut rng = Rng::with_seed(seed);
    let rounds = std::iter::repeat_with(move || {
        let mut round = Fault::ROUND.map(|fault| Step { fault, choice: rng.u16(..).into() });
        rng.shuffle(&mut round);
        round
    });
    rounds.flatten()
}
