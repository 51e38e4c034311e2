//! Emitting many events in order, with many of them in flight.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream, StreamExt};

use super::{
    Emit,
    builders::Emitting,
    outlet::{EnqueuedReceiver, EnqueuedSender},
};
use crate::{Error, MessageId, Result};

const MAX_IN_FLIGHT: usize = 4096;
const MAX_BYTES_IN_FLIGHT: usize = 4 << 20;

pub(super) struct InOrder<S> {
    /// This is `None` once the stream has ended or an emit has failed.
    events: Option<S>,
    /// The emits that have started, oldest first, each with its size in bytes.
    in_flight: VecDeque<(EmitState, usize)>,
    bytes: usize,
    /// This is set while the newest event is in the layers, where a later one could overtake it.
    newest_enqueued: Option<EnqueuedReceiver>,
}

enum EmitState {
    Sending(Emitting),
    Ended(Result<MessageId>),
}

impl EmitState {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<MessageId>> {
        let result = match self {
            Self::Sending(emitting) => ready!(emitting.poll_unpin(cx)),
            Self::Ended(result) => return Poll::Ready(result.clone()),
        };
        *self = Self::Ended(result.clone());
        Poll::Ready(result)
    }
}

impl<S: Stream<Item = Emit> + Unpin> InOrder<S> {
    pub fn new(events: S) -> Self {
        Self { events: Some(events), in_flight: VecDeque::new(), bytes: 0, newest_enqueued: None }
    }

    /// Starts events until one has to be waited for.
    fn fill(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            if let Some((enqueued_receiver, (newest, _))) =
                self.newest_enqueued.as_mut().zip(self.in_flight.back_mut())
            {
                match newest.poll(cx) {
                    Poll::Ready(Ok(_)) => {}
                    Poll::Ready(Err(_)) => self.events = None,
                    Poll::Pending => drop(ready!(enqueued_receiver.poll_unpin(cx))),
                }
            }
            self.newest_enqueued = None;
            if self.in_flight.len() >= MAX_IN_FLIGHT || self.bytes >= MAX_BYTES_IN_FLIGHT {
                return Poll::Pending;
            }
            let Some(events) = &mut self.events else { return Poll::Pending };
            let Some(event) = ready!(events.poll_next_unpin(cx)) else {
                self.events = None;
                return Poll::Ready(());
            };
            let (enqueued, enqueued_receiver) = EnqueuedSender::new();
            let size = event.size();
            self.bytes += size;
            self.in_flight.push_back((EmitState::Sending(event.start(Some(enqueued))), size));
            self.newest_enqueued = Some(enqueued_receiver);
        }
    }

    fn poll_oldest(&mut self, cx: &mut Context<'_>) -> Poll<Result<MessageId>> {
        let Some((oldest, size)) = self.in_flight.front_mut() else { return Poll::Pending };
        let result = ready!(oldest.poll(cx));
        self.bytes -= *size;
        self.in_flight.pop_front();
        if result.is_err() {
            self.events = None;
        }
        Poll::Ready(result)
    }
}

impl<S: Stream<Item = Emit> + Unpin> Stream for InOrder<S> {
    type Item = Result<MessageId>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // Results come first, so that no event starts after a failure that could have been seen.
        if let Poll::Ready(result) = self.poll_oldest(cx) {
            return Poll::Ready(Some(result));
        }
        let _ = self.fill(cx);
        if self.in_flight.is_empty() && self.events.is_none() {
            return Poll::Ready(None);
        }
        self.poll_oldest(cx).map(Some)
    }
}

/// The failure of [`Client::emit_all`](super::Client::emit_all).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartialEmit {
    /// The ids of the events before the one that failed. Some after it may be stored too.
    pub confirmed: Vec<MessageId>,
    /// Why the next one failed.
    pub error: Error,
}

impl PartialEmit {
    pub(super) async fn collect(
        mut results: impl Stream<Item = Result<MessageId>> + Unpin,
    ) -> Result<Vec<MessageId>, Self> {
        let mut confirmed = Vec::new();
        while let Some(result) = results.next().await {
            match result {
                Ok(id) => confirmed.push(id),
                Err(error) => return Err(Self { confirmed, error }),
            }
        }
        Ok(confirmed)
    }
}

impl fmt::Display for PartialEmit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (after {} confirmed events)", self.error, self.confirmed.len())
    }
}

impl std::error::Error for PartialEmit {}

impl From<PartialEmit> for Error {
    fn from(partial: PartialEmit) -> Self {
        partial.error
    }
}
