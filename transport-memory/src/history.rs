//! The recent events of one first segment, for services that have yet to start.

use std::collections::VecDeque;

use bytes::BytesMut;
use postroad_core::Envelope;

const EVENTS: usize = 100_000;
const BYTES: usize = 32 << 20;
const CHUNK: usize = 32 << 10;

/// The most events and bytes to keep. Events that no service has a copy of get far more room.
pub(crate) fn limits(events: Option<usize>, is_only_copy: bool) -> (usize, usize) {
    let events = events.unwrap_or(EVENTS);
    if is_only_copy { (events.saturating_mul(10), BYTES * 8) } else { (events, BYTES) }
}

/// It holds copies that lie side by side. The originals would have left the cache long before they
/// are trimmed, and freeing them then costs more than handling them did.
#[derive(Default)]
pub(crate) struct History {
    events: VecDeque<Envelope>,
    bytes: usize,
    /// Where the next small payloads go.
    chunk: BytesMut,
    has_trimmed: bool,
}

impl History {
    /// Adds an event, and returns how many old ones had to go.
    pub fn push(&mut self, event: &Envelope, limit: Option<usize>, is_only_copy: bool) -> u64 {
        let (most_events, most_bytes) = limits(limit, is_only_copy);
        let mut copy = event.clone();
        if let Some(payload) = copy.payload.as_mut().filter(|payload| payload.len() <= CHUNK / 8) {
            if self.chunk.capacity() < payload.len() {
                self.chunk = BytesMut::with_capacity(CHUNK);
            }
            self.chunk.extend_from_slice(payload);
            *payload = self.chunk.split().freeze();
        }
        self.bytes += copy.size();
        self.events.push_back(copy);
        let mut trimmed = 0;
        while (self.events.len() > most_events || self.bytes > most_bytes)
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= oldest.size();
            self.has_trimmed = true;
            trimmed += 1;
        }
        trimmed
    }

    /// The oldest event, if there were older ones.
    pub fn oldest_since_trimming(&self) -> Option<&Envelope> {
        if self.has_trimmed { self.events.front() } else { None }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Envelope> {
        self.events.iter()
    }
}
