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
        attempt::{Attempt, Outcome},
        runner::ReportDelay,
    },
    transport::Lease,
};

pub(super) struct Member {
    pub message: Inbound,
    pub lease: Lease,
    pub sender: oneshot::Sender<Verdict>,
    /// Held from the batch's start, so that the event's key stays taken while a call has the event.
    pub delay: Option<ReportDelay>,
}

pub(super) enum Verdict {
    Ran(Result<(), HandlerError>),
    LeaseLost,
}

impl Member {
    fn tell(self, verdict: Verdict) {
        let _ = self.sender.send(verdict);
    }
}

/// Gives every member its verdict. Only a failure of its own, or of a call that held it alone,
/// counts against an event.
pub(super) fn settle(
    handler: BatchHandler,
    mut members: Vec<Member>,
    timeout: Duration,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let now = Instant::now();
        members.retain(|member| !member.sender.is_closed());
        members
            .extract_if(.., |member| member.lease.is_lost(now))
            .for_each(|member| member.tell(Verdict::LeaseLost));
        if members.is_empty() {
            return;
        }
        let results = match call(&handler, &members, timeout).await {
            Ok(results) => results,
            Err(error) if members.len() == 1 => vec![Err(error)],
            Err(error) => {
                tracing::debug!(
                    handler = members[0].message.route().name.as_str(),
                    events = members.len(),
                    error = error.to_string(),
                    "a batch failed, and runs again in halves",
                );
                let second = members.split_off(members.len() / 2);
                let first = settle(Arc::clone(&handler), members, timeout);
                // Side by side, so that a half that hangs does not hold up the other.
                join(first, settle(handler, second, timeout)).await;
                return;
            }
        };
        for (member, result) in members.into_iter().zip(results) {
            member.tell(Verdict::Ran(result));
        }
    })
}

async fn call(handler: &BatchHandler, members: &[Member], timeout: Duration) -> BatchOutcome {
    let messages = members.iter().map(|member| member.message.clone()).collect();
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let (attempt, first_poll) =
        Attempt::begin(|| handler(messages), &mut Context::from_waker(&waker));
    let outcome = match first_poll {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => attempt.finish(members[0].message.bound_route(), timeout, || true).await,
    };
    match outcome {
        Outcome::Succeeded(results) => Ok(results),
        Outcome::Failed(error) => Err(error),
        Outcome::NotStarted => Err("the batch did not start".into()),
    }
}
