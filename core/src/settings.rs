//! The limits and timings of an app.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, ErrorKind, Result, check_name};

/// An app's settings. The defaults are meant for production.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Keeps systems apart on one broker. Default: `postroad`.
    pub namespace: String,
    /// How long a call waits for its reply. Default: 30 s.
    pub call_timeout: Duration,
    /// How long a handler runs before it is cancelled. Default: 30 s.
    pub handler_timeout: Duration,
    /// How long the broker has to confirm a write, reconnecting included. Default: 10 s.
    pub publish_timeout: Duration,
    /// How long running handlers get at a stop or rebalance. Default: 10 s.
    pub drain: Duration,
    /// How long a replica may be silent before its work is taken over. Default: 10 s.
    pub lease: Duration,
    /// How often a handler runs for one event before it is a dead letter. Default: 10.
    pub attempts: Attempts,
    /// The waits between attempts.
    pub backoff: Backoff,
    /// Handlers at once: for all events together, and for each request route. Default: 256.
    pub concurrency: usize,
    /// The largest message in bytes, key and headers included. Default: 1,000,000.
    pub max_message_size: usize,
    /// How many events may wait on retries or keys before reading pauses. Default: 100,000.
    pub max_waiting: usize,
    /// How many bytes of them. Default: 32 MiB.
    pub max_waiting_bytes: usize,
    /// Where a service's first start begins to read. Default: the beginning.
    pub start_from: StartFrom,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: "postroad".into(),
            call_timeout: Duration::from_secs(30),
            handler_timeout: Duration::from_secs(30),
            publish_timeout: Duration::from_secs(10),
            drain: Duration::from_secs(10),
            lease: Duration::from_secs(10),
            attempts: Attempts::AtMost(10),
            backoff: Backoff::default(),
            concurrency: 256,
            max_message_size: 1_000_000,
            max_waiting: 100_000,
            max_waiting_bytes: 32 << 20,
            start_from: StartFrom::Beginning,
        }
    }
}

/// Stands for "no limit" where a real `Duration::MAX` would overflow a clock.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The moment `wait` from now, however long that is.
pub(crate) fn after(wait: Duration) -> Instant {
    Instant::now() + wait.min(FOREVER)
}

impl Settings {
    /// Refuses settings under which nothing could work.
    pub fn check(&self) -> Result<()> {
        check_name("namespace", &self.namespace)?;
        let day = Duration::from_secs(24 * 3600);
        let millis = Duration::from_millis;
        require((millis(100)..=day).contains(&self.lease), "lease must be 100 ms to 24 h")?;
        let publish_timeout_fits = (millis(1)..=day).contains(&self.publish_timeout);
        require(publish_timeout_fits, "publish timeout must be 1 ms to 24 h")?;
        require(self.drain <= day, "drain must be at most 24 h")?;
        require(!self.call_timeout.is_zero(), "call timeout must be above zero")?;
        let size_fits = (1..=256 << 20).contains(&self.max_message_size);
        require(size_fits, "message size must be 1 byte to 256 MiB")?;
        require(self.max_waiting > 0, "the waiting limit must be above zero")?;
        require(self.max_waiting_bytes > 0, "the waiting limit in bytes must be above zero")?;
        check_handling(self.attempts, self.handler_timeout, self.concurrency)
    }
}

/// Checks what can be set both for the app and for a route.
pub(crate) fn check_handling(attempts: Attempts, timeout: Duration, at_once: usize) -> Result<()> {
    require(attempts != Attempts::AtMost(0), "attempts must be at least 1")?;
    require(!timeout.is_zero(), "handler timeout must be above zero")?;
    require((1..=1_000_000).contains(&at_once), "concurrency must be 1 to 1,000,000")
}

pub(crate) fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::InvalidConfig, rule)) }
}

/// How often a handler runs for one event. A number converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attempts {
    /// This many runs, then a dead letter.
    AtMost(u32),
    /// Until it succeeds or fails permanently.
    Unlimited,
}

impl From<u32> for Attempts {
    fn from(limit: u32) -> Self {
        Self::AtMost(limit)
    }
}

impl Attempts {
    /// The number of runs, or 0 for no limit.
    pub(crate) fn limit(self) -> u32 {
        match self {
            Self::AtMost(limit) => limit,
            Self::Unlimited => 0,
        }
    }

    pub(crate) fn allow_more_than(self, made: u32) -> bool {
        match self {
            Self::AtMost(limit) => made < limit,
            Self::Unlimited => true,
        }
    }
}

/// The waits between attempts, each spread by up to a fifth either way, and never above `max`.
///
/// A `Duration` converts into the default backoff with that first wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// The wait after the first failure. Default: 250 ms.
    pub first: Duration,
    /// What each wait is multiplied by. Default: 4.
    pub factor: u32,
    /// The longest wait. Default: 60 s.
    pub max: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { first: Duration::from_millis(250), factor: 4, max: Duration::from_secs(60) }
    }
}

impl From<Duration> for Backoff {
    fn from(first: Duration) -> Self {
        let default = Self::default();
        Self { first, max: default.max.max(first), ..default }
    }
}

impl Backoff {
    /// The same wait every time.
    pub const fn fixed(wait: Duration) -> Self {
        Self { first: wait, factor: 1, max: wait }
    }

    /// The wait after `failures` failures in a row.
    pub fn wait(&self, failures: u32) -> Duration {
        let growth = self.factor.max(1).saturating_pow(failures.saturating_sub(1));
        let longest = self.max.min(FOREVER);
        let plain = self.first.saturating_mul(growth).min(longest);
        plain.mul_f64(0.8 + 0.4 * fastrand::f64()).min(longest)
    }
}

/// Where a service begins to read at its first start. Later starts go on where it stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StartFrom {
    /// With the history that the broker still holds.
    #[default]
    Beginning,
    /// With what is emitted from then on.
    Now,
}
