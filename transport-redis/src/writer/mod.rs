//! Writing events, requests and replies.
//!
//! Each kind has a queue for each slot, and each queue one write under way. What queues behind that
//! write shares the next, and a lone message goes at once. So a Cluster node that does not answer
//! holds up only its own slots.

mod barrier;
mod create;
mod outcome;
mod pack;
mod parcel;
mod round;
mod write;

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

pub(crate) use barrier::Failure;
pub(crate) use write::{Content, Place, Write};

use crate::hub::Hub;
use barrier::Barriers;

/// The most that one write takes.
const MOST_MESSAGES: usize = 2048;
const MOST_BYTES: usize = 1 << 20;

/// A slot's queues for events, requests and replies. Each is made by its first write.
type Queues = [OnceLock<Arc<Queue>>; 3];

pub(crate) struct Writers {
    by_slot: Box<[Queues]>,
    /// Every queue so far, or `None` once the transport has closed.
    all: Mutex<Option<Vec<Arc<Queue>>>>,
}

impl Writers {
    pub fn new(is_cluster: bool) -> Self {
        let slots = if is_cluster { 16384 } else { 1 };
        Self {
            by_slot: (0..slots).map(|_| Queues::default()).collect(),
            all: Some(Vec::new()).into(),
        }
    }

    /// Queues a write. An event is refused if it would pass one whose failure is still unseen.
    pub fn push(&self, hub: &Arc<Hub>, write: Write) -> Result<()> {
        let slot = write.place.slot(hub);
        let [events, requests, replies] = &self.by_slot[usize::from(slot)];
        let queue = match write.place {
            Place::Events(_) => events,
            Place::Requests(..) => requests,
            Place::Replies(_) => replies,
        };
        let start = || {
            let queue = Arc::new(Queue::default());
            match &mut *self.all.lock() {
                Some(all) => all.push(Arc::clone(&queue)),
                None => queue.state.lock().is_closed = true,
            }
            hub.spawn(
                "a Redis writer",
                round::keep_writing(Arc::clone(hub), slot, Arc::clone(&queue)),
            );
            queue
        };
        queue.get_or_init(start).push(write)
    }

    /// Waits until all that was queued has been written or has failed.
    pub async fn flushed(&self) {
        while self.all.lock().iter().flatten().any(|queue| queue.state.lock().is_busy) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn close(&self) {
        let all = self.all.lock().take();
        for queue in all.into_iter().flatten() {
            let closed = State { is_closed: true, ..State::default() };
            let unwritten = std::mem::replace(&mut *queue.state.lock(), closed);
            drop(unwritten);
        }
    }
}

/// The error for a write that was dropped because the transport closed.
pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Shutdown, "the app stopped before Redis confirmed the write")
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    arrival: Notify,
}

#[derive(Default)]
struct State {
    writes: VecDeque<Write>,
    barriers: Barriers,
    is_busy: bool,
    is_closed: bool,
}

impl State {
    /// Takes out the events that a barrier stops.
    fn take_stopped(&mut self) -> VecDeque<Write> {
        let stopped;
        (stopped, self.writes) = std::mem::take(&mut self.writes)
            .into_iter()
            .partition(|write| self.barriers.stopping(write).is_some());
        stopped
    }
}

impl Queue {
    fn push(&self, write: Write) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(closed());
        }
        if let Some(error) = state.barriers.stopping(&write) {
            return Err(error.clone());
        }
        state.writes.push_back(write);
        if !std::mem::replace(&mut state.is_busy, true) {
            drop(state);
            self.arrival.notify_one();
        }
        Ok(())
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
        state.barriers.remove_fallen();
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
