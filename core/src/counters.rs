//! Counts of what happened on one transport.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Something that the client, the engine or a transport counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counter {
    /// Events that the broker confirmed.
    Emitted,
    /// Events that the broker did not confirm.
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
    /// Events that no running replica has a handler for.
    EventsSkipped,
    /// Events passed to a replica that has a handler for them.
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
    /// Events trimmed from a stream that no service subscribes to.
    UnsubscribedTrimmed,
    /// Times that the broker was found to have lost data.
    DataLosses,
    /// Messages read and not yet settled. This one also goes down.
    InHand,
}

/// The values of every [`Counter`]. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Counters(Arc<[Cell; Counter::InHand as usize + 1]>);

/// A cache line each, as senders and the engine count from different threads.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Cell(AtomicU64);

impl Counters {
    /// Raises `counter`.
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].0.fetch_add(amount, Relaxed);
    }

    /// The present value of `counter`.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].0.load(Relaxed)
    }

    pub(crate) fn change_in_hand(&self, from: usize, to: usize) {
        self.add(Counter::InHand, (to as u64).wrapping_sub(from as u64));
    }
}
