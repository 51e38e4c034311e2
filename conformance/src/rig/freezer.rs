//! Freezing a replica within the test's process.
//!
//! The replica has a runtime with one thread. While that is blocked no task runs and nothing is
//! dropped, so nothing is settled, released or renewed: to the broker the process has died.
//! A transport that acts out its own death needs no thread, and so works on a paused clock too.

use std::{sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use postroad_core::Result;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Replica, replica::Plan};
use crate::Freezable;

#[derive(Clone)]
pub(crate) struct Freezer(Arc<Shared>);

struct Shared {
    outside: Freezable,
    state: Mutex<State>,
    thawed: Condvar,
    is_frozen: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    /// Asks the thread to freeze. It ends when this is dropped.
    orders: Option<mpsc::UnboundedSender<()>>,
    thread_ended: Option<oneshot::Receiver<()>>,
}

impl Freezer {
    pub(super) fn new(outside: Freezable) -> Self {
        let (state, thawed, is_frozen) = Default::default();
        Self(Arc::new(Shared { outside, state, thawed, is_frozen }))
    }

    pub(super) async fn start(&self, plan: Plan) -> Result<Replica> {
        if !self.has_thread() {
            return plan.start(self.0.outside.transport.clone()).await;
        }
        let (orders, mut ordered) = mpsc::unbounded_channel();
        let (announce_start, started) = oneshot::channel();
        let (announce_end, thread_ended) = oneshot::channel();
        *self.0.state.lock() = State { orders: Some(orders), thread_ended: Some(thread_ended) };
        let freezer = self.clone();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime starts").block_on(async {
                let replica = plan.start(freezer.0.outside.transport.clone()).await;
                let _ = announce_start.send(replica.clone());
                while ordered.recv().await.is_some() {
                    freezer.freeze_here();
                }
                if let Ok(replica) = replica {
                    let _ = replica.try_stop(Duration::ZERO).await;
                }
            });
            let _ = announce_end.send(());
        });
        started.await.expect("the replica's thread runs")
    }

    /// Blocks until thawed. Call it on the replica's thread, as a handler that kills its process.
    pub fn freeze_here(&self) {
        let mut state = self.0.state.lock();
        if state.orders.is_some() || !self.has_thread() {
            (self.0.outside.freeze)();
            self.0.is_frozen.send_replace(true);
            self.0.thawed.wait_while(&mut state, |_| self.has_thread() && self.is_frozen());
        }
    }

    /// Returns once the replica stands still. Unless it is thawed, it has crashed.
    pub async fn freeze(&self) {
        if !self.has_thread() {
            return self.freeze_here();
        }
        if let Some(orders) = &self.0.state.lock().orders {
            let _ = orders.send(());
        }
        let _ = self.0.is_frozen.subscribe().wait_for(|&is_frozen| is_frozen).await;
    }

    /// Whether the replica runs on a thread of its own, which stops it in the end.
    pub(super) fn has_thread(&self) -> bool {
        self.0.outside.blocks_runtime
    }

    pub fn is_frozen(&self) -> bool {
        *self.0.is_frozen.borrow()
    }

    pub fn thaw(&self) {
        let _state = self.0.state.lock();
        if self.0.is_frozen.send_replace(false) {
            (self.0.outside.thaw)();
            self.0.thawed.notify_one();
        }
    }

    pub(super) async fn end(&self) {
        let thread_ended = std::mem::take(&mut *self.0.state.lock()).thread_ended;
        self.thaw();
        if let Some(thread_ended) = thread_ended {
            let _ = thread_ended.await;
        }
    }
}
