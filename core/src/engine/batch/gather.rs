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
    BatchHandler, Ticket,
    split::{Member, Verdict, settle},
};
use crate::{
    HandlerError, Inbound,
    engine::{Wait, runner::ReportDelay},
    settings::after,
};

/// How long a batch with a late event still waits: enough for the other keys that one batch freed.
const BRIEF_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Gatherer {
    handler: BatchHandler,
    open: Mutex<Option<Arc<Batch>>>,
}

#[derive(Default)]
struct Batch {
    members: Mutex<Vec<Member>>,
    full: Notify,
    hurried: Notify,
    has_started: AtomicBool,
    cancelled: Notify,
}

/// An event's place in a batch.
struct Seat {
    batch: Arc<Batch>,
    verdict: oneshot::Receiver<Verdict>,
}

impl Gatherer {
    pub fn new(handler: BatchHandler) -> Arc<Self> {
        Arc::new(Self { handler, open: Mutex::default() })
    }

    /// One event's run. One that `is_late` has waited already, and so hurries its batch.
    pub async fn handle(
        self: &Arc<Self>,
        message: &Inbound,
        mut is_late: bool,
    ) -> Result<(), HandlerError> {
        let ticket = message.extension::<Ticket>().ok_or("the route has no batch limits")?;
        // Each call of the batch has a timeout of its own.
        let _wait = Wait::begin();
        loop {
            let mut seat = self.seat(message, ticket);
            if is_late {
                seat.batch.hurried.notify_one();
            }
            match (&mut seat.verdict).await {
                Ok(Verdict::Ran(result)) => return result,
                // The dispatcher cancels this run.
                Ok(Verdict::LeaseLost) => std::future::pending().await,
                // Another member was cancelled, and the batch with it.
                Err(_) => is_late = true,
            }
        }
    }

    fn seat(self: &Arc<Self>, message: &Inbound, ticket: &Ticket) -> Seat {
        let (sender, verdict) = oneshot::channel();
        let member =
            Member { message: message.clone(), lease: ticket.lease.clone(), sender, delay: None };
        let mut open = self.open.lock();
        let batch = open.take().unwrap_or_else(|| {
            let batch = Arc::<Batch>::default();
            tokio::spawn(Arc::clone(self).run(Arc::clone(&batch), ticket.clone()));
            batch
        });
        let mut members = batch.members.lock();
        members.push(member);
        if members.len() >= ticket.limits.size {
            batch.full.notify_one();
        } else {
            *open = Some(Arc::clone(&batch));
        }
        drop(members);
        Seat { batch, verdict }
    }

    async fn run(self: Arc<Self>, batch: Arc<Batch>, first: Ticket) {
        tokio::select! {
            () = batch.full.notified() => {}
            () = sleep_until(after(first.limits.wait)) => {}
            () = batch.hurried.notified().then(|()| sleep(BRIEF_WAIT)) => {}
            () = first.stopping.cancelled() => {}
        }
        self.open.lock().take_if(|open| Arc::ptr_eq(open, &batch));
        let mut members = std::mem::take(&mut *batch.members.lock());
        for member in &mut members {
            member.delay = ReportDelay::of(&member.message);
        }
        batch.has_started.store(true, SeqCst);
        tokio::select! {
            biased;
            () = batch.cancelled.notified() => {}
            () = settle(Arc::clone(&self.handler), members, first.timeout) => {}
        }
    }
}

impl Drop for Seat {
    /// A call that holds the event of a dropped run must end, so that the event can move on.
    fn drop(&mut self) {
        // Work that has yet to start leaves out a member whose channel is closed.
        self.verdict.close();
        let has_verdict = self.verdict.is_terminated() || self.verdict.try_recv().is_ok();
        if !has_verdict && self.batch.has_started.load(SeqCst) {
            self.batch.cancelled.notify_one();
        }
    }
}
