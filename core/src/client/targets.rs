//! Noticing events that are sent with `to` to a service that has never run.
//!
//! Such an emit is confirmed, as the service may start later. But more often its name is misspelt,
//! and then no replica is there to report the backlog. So the sender does.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::HashSet;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{task::JoinSet, time::sleep};

use crate::transport::{DynTransport, Identity, MicroserviceTransport, StallKind, Stalls};

const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A sender may make its targets up from data, so only this many are remembered and checked.
const MAX_TARGETS: usize = 1000;

/// The services that one transport has sent events to. Dropping it ends the checks.
#[derive(Default)]
pub(super) struct Targets {
    /// Every addressed emit reads this and very few change it, so a change makes a new set.
    seen: Arc<ArcSwap<HashSet<SmolStr>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Targets {
    /// Asks the broker about `target` in the background, if this was the first event for it.
    pub fn check(&self, target: SmolStr, transport: &DynTransport, identity: &Identity) {
        if !self.needs_check(&target) {
            return;
        }
        let mut tasks = self.tasks.lock();
        // Another emit may have begun the same check while this one waited for the lock.
        if !self.needs_check(&target) {
            return;
        }
        self.seen.rcu(|seen| seen.iter().chain([&target]).cloned().collect::<HashSet<_>>());
        let (seen, stalls) = (Arc::clone(&self.seen), identity.stalls.clone());
        let transport = Arc::downgrade(transport);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(identity.supervisor.watch("the check of a target", async move {
            // The stall may have ended only because its events were dropped. So the target is
            // forgotten, and the next event for it leads to a new check.
            if report_while_unknown(&target, transport, stalls).await {
                seen.rcu(|seen| {
                    seen.iter().filter(|other| **other != target).cloned().collect::<HashSet<_>>()
                });
            }
        }));
    }

    fn needs_check(&self, target: &str) -> bool {
        let seen = self.seen.load();
        seen.len() < MAX_TARGETS && !seen.contains(target)
    }

    pub fn stop(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Reports a stall for as long as events wait for `target` and it has never listened. Returns
/// whether there was such a stall.
async fn report_while_unknown(
    target: &str,
    transport: Weak<dyn MicroserviceTransport>,
    stalls: Stalls,
) -> bool {
    let mut stall = None;
    loop {
        let Some(transport) = transport.upgrade() else { return false };
        let Some(operations) = transport.operations() else { return false };
        match operations.is_unknown_target(target).await {
            Ok(false) => return stall.is_some(),
            Ok(true) if stall.is_none() => {
                let why = format_args!(
                    "no service named {target} has ever run, so the events sent to it wait: \
                     check the name, or drop them with `postroad service remove {target}`"
                );
                stall = Some(stalls.raise(StallKind::UnknownService, why));
            }
            Ok(true) => {}
            Err(error) => tracing::debug!(%target, "could not ask about a target: {error}"),
        }
        drop(transport);
        sleep(RECHECK_INTERVAL).await;
    }
}
