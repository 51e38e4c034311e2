//! Writing events, requests and replies.
//!
//! Each kind has a queue and one write under way. What queues behind that write shares the next,
//! and a lone message goes at once.

mod outcome;
mod pack;
mod round;
mod write;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind};
use tokio::sync::Notify;

pub(crate) use write::{Content, Place, Write};

use crate::hub::Hub;

/// The most that one write takes.
const MOST_MESSAGES: usize = 2048;
const MOST_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Writers {
    pub events: Queue,
    pub requests: Queue,
    pub replies: Queue,
}

impl Writers {
    const QUEUES: [fn(&Self) -> &Queue; 3] =
        [|all| &all.events, |all| &all.requests, |all| &all.replies];

    pub fn start(hub: &Arc<Hub>) {
        for queue in Self::QUEUES {
            hub.spawn(round::keep_writing(Arc::clone(hub), queue));
        }
    }

    /// Waits until all that was queued has been written or has failed.
    pub async fn flushed(&self) {
        while Self::QUEUES.iter().any(|queue| queue(self).state.lock().is_busy) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn close(&self) {
        for queue in Self::QUEUES {
            let closed = State { is_closed: true, ..State::default() };
            let unwritten = std::mem::replace(&mut *queue(self).state.lock(), closed);
            drop(unwritten);
        }
    }
}

/// The error for a write that was dropped because the transport closed.
pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Shutdown, "the app stopped before Redis confirmed the write")
}

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    arrival: Notify,
}

#[derive(Default)]
struct State {
    writes: VecDeque<Write>,
    is_busy: bool,
    is_closed: bool,
}

impl Queue {
    pub fn push(&self, write: Write) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        state.writes.push_back(write);
        if !std::mem::replace(&mut state.is_busy, true) {
            drop(state);
            self.arrival.notify_one();
        }
    }

    /// Lets senders go on for as long as they keep adding to the queue, up to `limit`.
    async fn gather(&self, limit: Duration) {
        // Far below what tokio's timers can measure.
        const LULL: Duration = Duration::from_micros(30);

        let began = std::time::Instant::now();
        let (mut seen, mut grew_at) = (0, began);
        loop {
            tokio::task::yield_now().await;
            let (queued, now) = (self.state.lock().writes.len(), std::time::Instant::now());
            if queued > std::mem::replace(&mut seen, queued) {
                grew_at = now;
            }
            if now - grew_at > LULL || now - began > limit || queued >= MOST_MESSAGES {
                return;
            }
        }
    }

    /// Fills `round` up to the most that one write takes. If it stays empty the writer is idle.
    fn fill(&self, round: &mut Vec<Write>) {
        let mut bytes: usize = round.iter().map(Write::size).sum();
        let mut state = self.state.lock();
        while round.len() < MOST_MESSAGES
            && bytes < MOST_BYTES
            && let Some(write) = state.writes.pop_front()
        {
            bytes += write.size();
            round.push(write);
        }
        state.is_busy = !round.is_empty();
    }

    fn take_expired(&self, now: tokio::time::Instant) -> Vec<Write> {
        let mut state = self.state.lock();
        std::iter::from_fn(|| state.writes.pop_front_if(|write| write.expires <= now)).collect()
    }
}
