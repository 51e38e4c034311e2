//! Noticing events that are sent with `to` to a service that has never run.
//!
//! Such an emit is confirmed, as the service may start later. But more often its name is misspelt,
//! and then no replica is there to report the backlog. So the sender does.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{task::JoinSet, time::sleep};

use crate::transport::{DynTransport, Identity, MicroserviceTransport, StallKind, Stalls};

const ASK_AGAIN: Duration = Duration::from_secs(10);

/// Bounds the memory and the questions of a sender that makes its targets up from data.
const MOST_TARGETS: usize = 1000;

/// The services that one transport has sent events to. Dropping it ends the questions.
#[derive(Default)]
pub(super) struct Targets {
    seen: Arc<Mutex<HashSet<SmolStr>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Targets {
    /// Asks about `target` in the background, if this was the first event for it.
    pub fn note(&self, target: SmolStr, transport: &DynTransport, identity: &Identity) {
        let mut seen = self.seen.lock();
        if seen.len() >= MOST_TARGETS || !seen.insert(target.clone()) {
            return;
        }
        let (seen, stalls) = (Arc::clone(&self.seen), identity.stalls.clone());
        let transport = Arc::downgrade(transport);
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(identity.supervisor.watch("the check of a target", async move {
            // Its events may only have been dropped, so the next one must ask again.
            if was_unknown(&target, transport, stalls).await {
                seen.lock().remove(&target);
            }
        }));
    }

    pub fn stop(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Reports a stall for as long as events wait for `target` and it has never listened.
async fn was_unknown(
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
        sleep(ASK_AGAIN).await;
    }
}
