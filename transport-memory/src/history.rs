//! The recent events of one first segment, for services that have yet to start.

use std::{collections::VecDeque, sync::Arc};

use postroad_core::Envelope;

const EVENTS: usize = 100_000;
const BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct History {
    events: VecDeque<Arc<Envelope>>,
    bytes: usize,
}

impl History {
    /// Adds an event, and returns how many old ones had to go. Events that no service has a copy
    /// of get far more room.
    pub fn push(&mut self, event: Arc<Envelope>, limit: Option<usize>, is_only_copy: bool) -> u64 {
        let limit = limit.unwrap_or(EVENTS);
        let (most_events, most_bytes) =
            if is_only_copy { (limit.saturating_mul(10), BYTES * 8) } else { (limit, BYTES) };
        self.bytes += event.size();
        self.events.push_back(event);
        let mut trimmed = 0;
        while (self.events.len() > most_events || self.bytes > most_bytes)
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= oldest.size();
            trimmed += 1;
        }
        trimmed
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Envelope>> {
        self.events.iter()
    }
}
