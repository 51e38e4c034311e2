//! The faults, and the order in which a seed deals them.

use clap::ValueEnum;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::BrokerKind;

/// Something that goes wrong. Half of the processes reach the broker through proxies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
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
    /// A rolling deploy of both services that adds a handler.
    AddHandler,
    /// One that removes a handler.
    RemoveHandler,
    /// One that renames a handler.
    RenameHandler,
    /// One that changes the order of the handlers.
    ReorderHandlers,
    /// Both services go back a version, and billing lacks a pattern until the next deploy.
    Rollback,
    /// SIGKILL to a broker of one node, which starts again.
    RestartBroker,
    /// SIGSTOP to a broker of one node, for longer than a lease.
    FreezeBroker,
    /// SIGKILL to one node of a cluster, which starts again after the failover.
    KillNode,
    /// SIGSTOP to one node of a cluster, until after the failover.
    FreezeNode,
    /// PostgreSQL crashes, and starts again.
    RestartDatabase,
    /// The proxies close their connections.
    Cut,
    /// The proxies pass nothing for longer than a lease, and then all that they held back.
    Partition,
    /// The proxies' open connections go silent, until the network is next healed. New ones work.
    Silence,
    /// One replica and half of the senders cannot reach one node of a cluster, for two leases.
    CutOffNode,
    /// The proxies pass 50 KB a second, 150 ms late, for longer than a lease.
    SlowLink,
    /// Redis is full for longer than a lease, under the policy `noeviction`.
    FullNoeviction,
    /// The same under `volatile-lru`.
    FullVolatileLru,
    /// The same under `volatile-lfu`.
    FullVolatileLfu,
    /// The same under `volatile-random`.
    FullVolatileRandom,
    /// The same under `volatile-ttl`.
    FullVolatileTtl,
    /// The same under `allkeys-lru`, which deletes streams. It is in no round.
    FullAllkeysLru,
    /// The same under `allkeys-lfu`. It is in no round.
    FullAllkeysLfu,
    /// The same under `allkeys-random`. It is in no round.
    FullAllkeysRandom,
}

/// A fault, and a number that chooses its victim or its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub fault: Fault,
    pub choice: usize,
}

impl Fault {
    /// The faults of one round on this broker.
    pub fn round(broker: BrokerKind) -> Vec<Self> {
        let mut round = Self::value_variants().to_vec();
        round.retain(|fault| fault.applies_to(broker) && !fault.deletes_streams());
        // These are the most common in production.
        round.extend([Self::KillReplica, Self::Scale]);
        round
    }

    /// Whether it can be done to this broker.
    pub fn applies_to(self, broker: BrokerKind) -> bool {
        match self {
            Self::RestartBroker | Self::FreezeBroker => !broker.is_cluster(),
            Self::KillNode | Self::FreezeNode | Self::CutOffNode => broker.is_cluster(),
            _ => self.eviction_policy().is_none() || broker.is_redis(),
        }
    }

    /// Redis's `maxmemory-policy`, for a fault that fills Redis.
    pub(super) fn eviction_policy(self) -> Option<&'static str> {
        match self {
            Self::FullNoeviction => Some("noeviction"),
            Self::FullVolatileLru => Some("volatile-lru"),
            Self::FullVolatileLfu => Some("volatile-lfu"),
            Self::FullVolatileRandom => Some("volatile-random"),
            Self::FullVolatileTtl => Some("volatile-ttl"),
            Self::FullAllkeysLru => Some("allkeys-lru"),
            Self::FullAllkeysLfu => Some("allkeys-lfu"),
            Self::FullAllkeysRandom => Some("allkeys-random"),
            _ => None,
        }
    }

    /// Whether Redis itself throws away events that it has confirmed.
    pub(super) fn deletes_streams(self) -> bool {
        self.eviction_policy().is_some_and(|policy| policy.starts_with("allkeys"))
    }
}

/// Deals `round` again and again, shuffled anew each time.
pub(super) fn steps(round: Vec<Fault>, seed: u64) -> impl Iterator<Item = Step> {
    let mut rng = Rng::with_seed(seed);
    let rounds = std::iter::repeat_with(move || {
        let mut steps: Vec<_> =
            round.iter().map(|&fault| Step { fault, choice: rng.u16(..).into() }).collect();
        rng.shuffle(&mut steps);
        steps
    });
    rounds.flatten()
}
