//! The tasks that read one slot.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use postroad_core::Result;
use tokio::time::{Instant, sleep_until};

use super::{
    leases::LeaseManager,
    reader,
    shards::Drain,
    slot_state::{ReaderKind, SlotState},
    stream::Source,
};

/// How often a shard that was recalled is checked for having drained.
const DRAIN_CHECK: Duration = Duration::from_millis(10);
/// How often leases are renewed while a predecessor is awaited, to see what has become of it.
const PREDECESSOR_CHECK: Duration = Duration::from_millis(100);

pub(super) struct SlotConsumer {
    state: Arc<SlotState>,
    leases: tokio::sync::Mutex<LeaseManager>,
    is_started: AtomicBool,
}

impl SlotConsumer {
    pub fn new(state: SlotState) -> Self {
        let state = Arc::new(state);
        let leases = LeaseManager::new(Arc::clone(&state)).into();
        Self { state, leases, is_started: false.into() }
    }

    pub fn add(&self, source: Source) {
        self.state.new_sources.lock().push(source);
        self.renew_soon();
    }

    /// Starts the tasks, unless they run already.
    pub fn start(self: &Arc<Self>) {
        if self.is_started.swap(true, SeqCst) {
            return;
        }
        let SlotState { shared, acks, .. } = &*self.state;
        shared.spawn("renewing leases in Redis", Arc::clone(self).keep_renewing());
        shared.spawn("acknowledging to Redis", Arc::clone(acks).keep_flushing());
        for kind in ReaderKind::ALL {
            shared.spawn("a Redis reader", reader::keep_reading(Arc::clone(&self.state), kind));
        }
    }

    pub async fn renew(&self) -> Result<()> {
        self.leases.lock().await.renew().await
    }

    pub fn renew_soon(&self) {
        self.state.renew_now.notify_one();
    }

    pub async fn leave(&self) -> Result<()> {
        self.leases.lock().await.leave().await
    }

    async fn keep_renewing(self: Arc<Self>) {
        let mut vital = self.state.shared.vitals.register("renewing leases in Redis");
        loop {
            let due = Instant::now() + self.state.renewal_interval;
            let was_stopping = self.state.feed.is_stopped();
            if vital.report(self.renew().await).await.is_some() {
                self.wait_for_next_renewal(due, was_stopping).await;
            }
        }
    }

    /// Returns before `due` if a recalled shard has drained, or if the app begins to stop.
    async fn wait_for_next_renewal(&self, mut due: Instant, was_stopping: bool) {
        if self.leases.lock().await.awaits_predecessor() {
            due = due.min(Instant::now() + PREDECESSOR_CHECK);
        }
        loop {
            let drain = {
                let leases = self.leases.lock().await;
                leases.revoke_overdue_shards();
                leases.drain()
            };
            let wake_at = match drain {
                Drain::NotRecalled => due,
                Drain::Draining => due.min(Instant::now() + DRAIN_CHECK),
                Drain::Drained => return,
            };
            tokio::select! {
                () = sleep_until(wake_at) => if wake_at == due { return },
                () = self.state.renew_now.notified() => return,
                () = self.state.feed.stopped(), if !was_stopping => return,
            }
        }
    }
}
