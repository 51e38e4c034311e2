//! Emitting many events in order, with many of them under way.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream, StreamExt};

use super::{
    Emit,
    message::Emitting,
    outlet::{Arrival, Arrived},
};
use crate::{Error, MessageId, Result};

const MAX_UNDER_WAY: usize = 4096;
const MAX_BYTES_UNDER_WAY: usize = 4 << 20;

pub(super) struct InOrder<S> {
    /// `None` after its end or a failure.
    events: Option<S>,
    under_way: VecDeque<(Progress, usize)>,
    bytes: usize,
    /// Set while the newest event is in the layers, where a later one could overtake it.
    newest_arrived: Option<Arrived>,
}

enum Progress {
    Sending(Emitting),
    Ended(Result<MessageId>),
}

impl Progress {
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
        Self { events: Some(events), under_way: VecDeque::new(), bytes: 0, newest_arrived: None }
    }

    /// Starts events until one has to be waited for.
    fn fill(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            if let Some((arrived, (newest, _))) =
                self.newest_arrived.as_mut().zip(self.under_way.back_mut())
            {
                match newest.poll(cx) {
                    Poll::Ready(Ok(_)) => {}
                    Poll::Ready(Err(_)) => self.events = None,
                    Poll::Pending => drop(ready!(arrived.poll_unpin(cx))),
                }
            }
            self.newest_arrived = None;
            let is_full =
                self.under_way.len() >= MAX_UNDER_WAY || self.bytes >= MAX_BYTES_UNDER_WAY;
            let Some(events) = self.events.as_mut().filter(|_| !is_full) else {
                return Poll::Pending;
            };
            let Some(event) = ready!(events.poll_next_unpin(cx)) else {
                self.events = None;
                return Poll::Ready(());
            };
            let (arrival, arrived) = Arrival::new();
            let size = event.size();
            self.bytes += size;
            self.under_way.push_back((Progress::Sending(event.start(Some(arrival))), size));
            self.newest_arrived = Some(arrived);
        }
    }

    fn poll_oldest(&mut self, cx: &mut Context<'_>) -> Poll<Result<MessageId>> {
        let Some((oldest, size)) = self.under_way.front_mut() else { return Poll::Pending };
        let result = ready!(oldest.poll(cx));
        self.bytes -= *size;
        self.under_way.pop_front();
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
        if self.under_way.is_empty() && self.events.is_none() {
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
