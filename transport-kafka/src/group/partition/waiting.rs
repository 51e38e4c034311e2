//! The calls of one partition that were read, and wait for room in their routes.
//!
//! A service's topic mixes the calls of all its routes. To reach those of a route with room, the
//! reader must get past those of a full one. They wait here, and when too many do, they are handed
//! over to a topic of their subject.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use postroad_core::{
    Subject,
    transport::{Feed, Lane, Room},
};

use super::Admitted;

/// The most [`weight`] that waits.
const LIMIT: usize = 4 << 20;
/// How long a full route may stop the reading. A burst that passes sooner needs no hand-over.
const LONGEST_BLOCK: Duration = Duration::from_millis(250);
/// For this long after a hand-over, the next follows at once.
const OVERLOAD_LASTS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct WaitingCalls {
    /// None of them is empty.
    queues: HashMap<Subject, Queue>,
    weight: usize,
    /// The weight of the calls whose hand-over has begun and not ended.
    leaving: usize,
    overloaded_until: Option<Instant>,
}

#[derive(Default)]
struct Queue {
    /// Each call with the time at which it was read.
    calls: VecDeque<(Instant, Admitted)>,
    weight: usize,
}

/// About how much memory a waiting call takes.
pub(super) fn weight(call: &Admitted) -> usize {
    call.incoming.envelope.size() + (1 << 10)
}

impl WaitingCalls {
    pub fn len(&self) -> usize {
        self.queues.values().map(|queue| queue.calls.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.weight >= LIMIT || self.leaving >= 2 * LIMIT
    }

    pub fn push(&mut self, call: Admitted) {
        let queue = self.queues.entry(call.incoming.envelope.subject.clone()).or_default();
        queue.weight += weight(&call);
        self.weight += weight(&call);
        queue.calls.push_back((Instant::now(), call));
    }

    /// Takes the calls that their routes have room for, as one batch for each route.
    pub fn take_startable<'a>(&mut self, feed: &'a Feed) -> Vec<(&'a Lane, Room, Vec<Admitted>)> {
        let mut batches = Vec::new();
        self.queues.retain(|subject, queue| {
            let Some(lane) = feed.requests(subject) else { return true };
            let Some(room) = lane.room() else { return true };
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < room.messages
                && bytes < room.bytes
                && let Some((_, call)) = queue.calls.pop_front()
            {
                queue.weight -= weight(&call);
                self.weight -= weight(&call);
                bytes += call.incoming.envelope.size();
                batch.push(call);
            }
            batches.push((lane, Room { messages: batch.len(), bytes }, batch));
            !queue.calls.is_empty()
        });
        batches
    }

    /// Takes the calls to hand over: those that this replica has no route for, and if the reading
    /// `is_blocked`, the longest queue. Call [`end_hand_over`](Self::end_hand_over) for each.
    pub fn begin_hand_overs(&mut self, feed: &Feed, is_blocked: bool) -> Vec<Admitted> {
        let overloaded = if is_blocked && self.leaving == 0 { self.note_block() } else { None };
        let must_leave = |subject: &Subject, _: &mut Queue| {
            feed.requests(subject).is_none() || Some(subject) == overloaded.as_ref()
        };
        let mut calls = Vec::new();
        for (_, queue) in self.queues.extract_if(must_leave) {
            self.weight -= queue.weight;
            self.leaving += queue.weight;
            calls.extend(queue.calls.into_iter().map(|(_, call)| call));
        }
        calls
    }

    /// Returns the subject of the longest queue, once that has stopped the reading for too long.
    fn note_block(&mut self) -> Option<Subject> {
        let (subject, queue) = self.queues.iter().max_by_key(|(_, queue)| queue.weight)?;
        let (now, (read_at, _)) = (Instant::now(), queue.calls.front()?);
        if now < *read_at + LONGEST_BLOCK && self.overloaded_until.is_none_or(|until| now > until) {
            return None;
        }
        self.overloaded_until = Some(now + OVERLOAD_LASTS);
        Some(subject.clone())
    }

    pub fn end_hand_over(&mut self, weight: usize) {
        self.leaving -= weight;
    }

    /// Gives up all that wait, and returns their offsets.
    pub fn clear(&mut self) -> Vec<i64> {
        self.weight = 0;
        let calls = self.queues.drain().flat_map(|(_, queue)| queue.calls);
        calls.map(|(_, call)| call.offset).collect()
    }
}
