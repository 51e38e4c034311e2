//! The writes that wait for their round trip.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use super::{barrier::Barriers, write::Write};

/// The most that one round trip takes.
const MOST_MESSAGES: usize = 2048;
const MOST_BYTES: usize = 1 << 20;

/// The error for a write that was dropped because the transport closed.
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Shutdown, "the app stopped before Redis confirmed the write")
}

#[derive(Default)]
pub(super) struct Queue {
    pub state: Mutex<State>,
    pub arrival: Notify,
}

#[derive(Default)]
pub(super) struct State {
    writes: VecDeque<Write>,
    pub barriers: Barriers,
    is_busy: bool,
    is_closed: bool,
}

impl State {
    /// Takes out the events that a barrier stops.
    pub fn take_stopped(&mut self) -> VecDeque<Write> {
        let stopped;
        (stopped, self.writes) = std::mem::take(&mut self.writes)
            .into_iter()
            .partition(|write| self.barriers.stopping(write).is_some());
        stopped
    }
}

impl Queue {
    pub fn push(&self, write: Write) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(closed());
        }
        if let Some(error) = state.barriers.stopping(&write) {
            return Err(error.clone());
        }
        state.writes.push_back(write);
        if !state.is_busy {
            state.is_busy = true;
            drop(state);
            self.arrival.notify_one();
        }
        Ok(())
    }

    /// Whether any write is queued or in flight.
    pub fn is_busy(&self) -> bool {
        self.state.lock().is_busy
    }

    pub fn close(&self) {
        let closed = State { is_closed: true, ..State::default() };
        let unwritten = std::mem::replace(&mut *self.state.lock(), closed);
        // Dropping a write wakes its sender, so the lock is released first.
        drop(unwritten);
    }

    /// Lets senders go on for as long as they keep adding to the queue, up to `limit`.
    pub async fn gather(&self, limit: Duration) {
        // This is far below what tokio's timers can measure, so the loop yields and does not sleep.
        const LULL: Duration = Duration::from_micros(30);

        let began = std::time::Instant::now();
        let (mut seen, mut grew_at) = (0, began);
        loop {
            tokio::task::yield_now().await;
            let (queued, now) = (self.state.lock().writes.len(), std::time::Instant::now());
            if queued > seen {
                grew_at = now;
            }
            seen = queued;
            if now - grew_at > LULL || now - began > limit || queued >= MOST_MESSAGES {
                return;
            }
        }
    }

    /// Fills `round` up to the most that one round trip takes. If it stays empty the queue is idle.
    pub fn fill(&self, round: &mut Vec<Write>) {
        let mut bytes: usize = round.iter().map(Write::size).sum();
        let mut state = self.state.lock();
        state.barriers.remove_lifted();
        while round.len() < MOST_MESSAGES
            && bytes < MOST_BYTES
            && let Some(write) = state.writes.pop_front()
        {
            bytes += write.size();
            round.push(write);
        }
        state.is_busy = !round.is_empty();
    }

    pub fn take_expired(&self, now: tokio::time::Instant) -> Vec<Write> {
        let mut state = self.state.lock();
        std::iter::from_fn(|| state.writes.pop_front_if(|write| write.expires <= now)).collect()
    }
}
