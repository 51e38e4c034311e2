//! Counts of what happened on one transport.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use crate::{HandlerRuns, durations, engine::Route};

/// Something that the client, the engine or a transport counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counter {
    /// Emits that the broker confirmed. An outbox counts its own.
    Emitted,
    /// Emits that the broker did not confirm, or that the circuit breaker refused.
    EmitFailures,
    /// Calls made.
    Calls,
    /// Calls that got a result.
    CallsSucceeded,
    /// Calls that got an error other than a timeout.
    CallFailures,
    /// Calls that got no reply in time.
    CallTimeouts,
    /// Events read from the broker.
    EventsReceived,
    /// Runs of an event handler that succeeded.
    EventsHandled,
    /// Runs of an event handler that failed.
    EventFailures,
    /// Events that match no pattern that the service has recorded.
    EventsSkipped,
    /// Events set aside for a replica that has a handler for them.
    EventsHandedOver,
    /// Failed runs that will be tried again.
    Retries,
    /// Dead letters written.
    DeadLetters,
    /// Runs of a request handler that succeeded.
    RequestsHandled,
    /// Runs of a request handler that failed.
    RequestFailures,
    /// Requests dropped because their caller had given up.
    RequestsExpired,
    /// Messages taken over from a dead replica.
    Takeovers,
    /// Events trimmed that no service subscribes to, or that waited for a pattern with no replica.
    UnsubscribedTrimmed,
    /// Times that the broker was found to have lost data.
    DataLosses,
    /// Messages read and not yet settled. This one also goes down.
    InHand,
}

/// The values of every [`Counter`], and the durations of handlers and calls. Clones share them.
#[derive(Clone, Debug)]
pub struct Counters(Option<Arc<Values>>);

#[derive(Debug)]
struct Values {
    cells: [Cell; Counter::InHand as usize + 1],
    calls: Histogram,
    handlers: Mutex<Vec<Arc<HandlerRuns>>>,
}

/// Each counter has a cache line of its own, since senders and the engine count on different threads.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Cell(AtomicU64);

impl Default for Counters {
    fn default() -> Self {
        let values = Values {
            cells: Default::default(),
            calls: durations::histogram(),
            handlers: Mutex::default(),
        };
        Self(Some(Arc::new(values)))
    }
}

impl Counters {
    /// Counters that record nothing.
    pub fn off() -> Self {
        Self(None)
    }

    /// Raises `counter`.
    pub fn add(&self, counter: Counter, amount: u64) {
        if let Some(values) = &self.0 {
            values.cells[counter as usize].0.fetch_add(amount, Relaxed);
        }
    }

    /// The present value of `counter`.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0.as_ref().map_or(0, |values| values.cells[counter as usize].0.load(Relaxed))
    }

    /// How many seconds calls took, from the request to the reply, error or timeout.
    pub fn call_durations(&self) -> Option<&Histogram> {
        self.0.as_ref().map(|values| &values.calls)
    }

    /// The runs of each handler.
    pub fn handlers(&self) -> Vec<Arc<HandlerRuns>> {
        self.0.as_ref().map(|values| values.handlers.lock().clone()).unwrap_or_default()
    }

    pub(crate) fn add_handler(&self, route: &Route) -> Option<Arc<HandlerRuns>> {
        let runs = Arc::new(HandlerRuns::new(route.clone()));
        self.0.as_ref()?.handlers.lock().push(Arc::clone(&runs));
        Some(runs)
    }

    pub(crate) fn change_in_hand(&self, from: usize, to: usize) {
        self.add(Counter::InHand, (to as u64).wrapping_sub(from as u64));
    }
}
