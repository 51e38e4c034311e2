//! Gathering events into a batch, and cancelling the batch when one of them is cancelled.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{sleep, sleep_until},
};

use super::{
    BatchContext, BatchHandler,
    split::{Item, ItemResult, run_items},
};
use crate::{
    HandlerError, Inbound,
    engine::{TimeoutPause, runner::ReportDelay},
    settings::after,
};

/// How long a batch with a late event still waits. It lets the next events of the other keys in the
/// previous batch join too.
const BRIEF_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Gatherer {
    handler: BatchHandler,
    open: Mutex<Option<Arc<Batch>>>,
}

#[derive(Default)]
struct Batch {
    items: Mutex<Vec<Item>>,
    full: Notify,
    hurried: Notify,
    has_started: AtomicBool,
    cancelled: Notify,
}

/// What an event's run holds while the event is in a batch.
struct ItemHandle {
    batch: Arc<Batch>,
    result: oneshot::Receiver<ItemResult>,
}

impl Gatherer {
    pub fn new(handler: BatchHandler) -> Arc<Self> {
        Arc::new(Self { handler, open: Mutex::default() })
    }

    /// Runs one event as part of a batch. An event that `is_late` has waited already, so its batch
    /// starts soon.
    pub async fn handle(
        self: &Arc<Self>,
        message: &Inbound,
        mut is_late: bool,
    ) -> Result<(), HandlerError> {
        let context = message.extension::<BatchContext>().ok_or("the route has no batch limits")?;
        // The event's timeout is paused, since each call of the batch's handler has its own.
        let _pause = TimeoutPause::begin();
        loop {
            let mut handle = self.join_batch(message, context);
            if is_late {
                handle.batch.hurried.notify_one();
            }
            match (&mut handle.result).await {
                Ok(ItemResult::Ran(result)) => return result,
                // The dispatcher cancels this run.
                Ok(ItemResult::LeaseLost) => std::future::pending().await,
                // Another item was cancelled, and the batch with it.
                Err(_) => is_late = true,
            }
        }
    }

    fn join_batch(self: &Arc<Self>, message: &Inbound, context: &BatchContext) -> ItemHandle {
        let (sender, result) = oneshot::channel();
        let item =
            Item { message: message.clone(), lease: context.lease.clone(), sender, delay: None };
        let mut open = self.open.lock();
        let batch = open.take().unwrap_or_else(|| {
            let batch = Arc::<Batch>::default();
            tokio::spawn(Arc::clone(self).run(Arc::clone(&batch), context.clone()));
            batch
        });
        let mut items = batch.items.lock();
        items.push(item);
        if items.len() >= context.limits.size {
            batch.full.notify_one();
        } else {
            *open = Some(Arc::clone(&batch));
        }
        drop(items);
        ItemHandle { batch, result }
    }

    async fn run(self: Arc<Self>, batch: Arc<Batch>, first: BatchContext) {
        tokio::select! {
            () = batch.full.notified() => {}
            () = sleep_until(after(first.limits.wait)) => {}
            () = batch.hurried.notified().then(|()| sleep(BRIEF_WAIT)) => {}
            () = first.stopping.cancelled() => {}
        }
        self.open.lock().take_if(|open| Arc::ptr_eq(open, &batch));
        let mut items = std::mem::take(&mut *batch.items.lock());
        for item in &mut items {
            item.delay = ReportDelay::of(&item.message);
        }
        batch.has_started.store(true, SeqCst);
        tokio::select! {
            biased;
            () = batch.cancelled.notified() => {}
            () = run_items(Arc::clone(&self.handler), items, first.timeout) => {}
        }
    }
}

impl Drop for ItemHandle {
    /// Cancels the batch if it is handling the event, so that the event can be released.
    fn drop(&mut self) {
        // A batch that has yet to start leaves out an item whose channel is closed.
        self.result.close();
        let has_result = self.result.is_terminated() || self.result.try_recv().is_ok();
        if !has_result && self.batch.has_started.load(SeqCst) {
            self.batch.cancelled.notify_one();
        }
    }
}
