//! The recent events of one first segment, for services that have yet to start.

use std::{collections::VecDeque, sync::Arc};

use postroad_core::Envelope;

const EVENTS: usize = 100_000;
const BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct History {
    /// With their sizes, so that trimming need not look into them.
    events: VecDeque<(Arc<Envelope>, usize)>,
    bytes: usize,
}

impl History {
    /// Adds an event, and returns how many old ones had to go. Events that no service has a copy
    /// of get far more room.
    pub fn push(&mut self, event: Arc<Envelope>, limit: Option<usize>, is_only_copy: bool) -> u64 {
        let limit = limit.unwrap_or(EVENTS);
        let (most_events, most_bytes) =
            if is_only_copy { (limit.saturating_mul(10), BYTES * 8) } else { (limit, BYTES) };
        let size = event.size();
        self.bytes += size;
        self.events.push_back((event, size));
        let mut trimmed = 0;
        while (self.events.len() > most_events || self.bytes > most_bytes)
            && let Some((_, size)) = self.events.pop_front()
        {
            self.bytes -= size;
            trimmed += 1;
        }
        trimmed
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Envelope>> {
        self.events.iter().map(|(event, _)| event)
    }
}
