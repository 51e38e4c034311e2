//! Calling a batch's handler, and halving a batch that fails until the failure is one event's own.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::{BoxFuture, join};
use tokio::{sync::oneshot, time::Instant};

use super::{BatchHandler, BatchOutcome};
use crate::{
    HandlerError, Inbound,
    engine::{
        attempt::{Attempt, Outcome, report_handler_reached},
        runner::ReportDelay,
    },
    transport::Lease,
};

/// One event in a batch.
pub(super) struct Item {
    pub message: Inbound,
    pub lease: Lease,
    pub sender: oneshot::Sender<ItemResult>,
    /// This is held from the batch's start, so that the event's key stays taken while a call has the event.
    pub delay: Option<ReportDelay>,
}

pub(super) enum ItemResult {
    Ran(Result<(), HandlerError>),
    LeaseLost,
}

impl Item {
    fn finish(self, result: ItemResult) {
        let _ = self.sender.send(result);
    }
}

/// Gives every item its result. Only a failure of its own, or of a call that held it alone,
/// counts against an event.
pub(super) fn run_items(
    handler: BatchHandler,
    mut items: Vec<Item>,
    timeout: Duration,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let now = Instant::now();
        items.retain(|item| !item.sender.is_closed());
        items
            .extract_if(.., |item| item.lease.is_lost(now))
            .for_each(|item| item.finish(ItemResult::LeaseLost));
        if items.is_empty() {
            return;
        }
        let results = match call(&handler, &items, timeout).await {
            Ok(results) => results,
            Err(error) if items.len() == 1 => vec![Err(error)],
            Err(error) => {
                tracing::debug!(
                    handler = items[0].message.route().name.as_str(),
                    events = items.len(),
                    error = error.to_string(),
                    "a batch failed, and runs again in halves",
                );
                let second = items.split_off(items.len() / 2);
                let first = run_items(Arc::clone(&handler), items, timeout);
                // Side by side, so that a half that hangs does not hold up the other.
                join(first, run_items(handler, second, timeout)).await;
                return;
            }
        };
        for (item, result) in items.into_iter().zip(results) {
            item.finish(ItemResult::Ran(result));
        }
    })
}

async fn call(handler: &BatchHandler, items: &[Item], timeout: Duration) -> BatchOutcome {
    let messages = items.iter().map(|item| item.message.clone()).collect();
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let start = || {
        // Each event has passed the layers already.
        report_handler_reached();
        handler(messages)
    };
    let (attempt, first_poll) = Attempt::begin(start, &mut Context::from_waker(&waker));
    let outcome = match first_poll {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => attempt.finish(items[0].message.bound_route(), timeout, || true).await,
    };
    match outcome {
        Outcome::Succeeded(results) => Ok(results),
        Outcome::Failed(error) => Err(error),
        Outcome::NotStarted => Err("the batch did not start".into()),
    }
}
