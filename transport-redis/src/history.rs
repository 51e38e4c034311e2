//! The limits on settled events.

use std::time::Duration;

/// How much of each first segment stays once every service is done with it, for services that
/// start later. The first limit that is reached applies.
///
/// ```
/// let mut history = postroad_redis::History::default();
/// history.events = 500_000;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// About this many events. Default: 100,000.
    pub events: u64,
    /// About this many bytes. Default: 32 MiB.
    pub bytes: u64,
    /// Events up to this age. Default: 24 h.
    pub age: Duration,
}

impl Default for History {
    fn default() -> Self {
        Self { events: 100_000, bytes: 32 << 20, age: Duration::from_secs(24 * 3600) }
    }
}
