//! How long a fetch may take, which depends on how fast the link to Kafka is.
//!
//! librdkafka times a whole transfer, so a slow link needs a long timeout. But the timeout is also how
//! long a reader waits on a connection that has gone silent, so it should be no longer than needed.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const USUAL: Duration = Duration::from_secs(5);
/// The most that librdkafka allows.
const LONGEST: Duration = Duration::from_secs(300);
const FACTOR: u32 = 4;
/// A raised timeout comes down by one step whenever this much time has passed.
const STEP_DOWN: Duration = Duration::from_secs(15 * 60);

/// The timeout of new readers. A reader keeps the one that it was made with.
#[derive(Default)]
pub(crate) struct FetchTimeout(Mutex<Option<Raise>>);

#[derive(Clone, Copy)]
struct Raise {
    timeout: Duration,
    at: Instant,
}

impl FetchTimeout {
    pub fn at(&self, now: Instant) -> Duration {
        let Some(raise) = *self.0.lock() else { return USUAL };
        let steps = now.saturating_duration_since(raise.at).as_secs() / STEP_DOWN.as_secs();
        let divisor = FACTOR.saturating_pow(steps.try_into().unwrap_or(u32::MAX));
        (raise.timeout / divisor).max(USUAL)
    }

    /// Notes that fetches take longer than `too_short`, and returns the new timeout. There is none
    /// if `too_short` is already the longest.
    pub fn raise(&self, too_short: Duration, now: Instant) -> Option<Duration> {
        if too_short >= LONGEST {
            return None;
        }
        let timeout = (too_short * FACTOR).min(LONGEST).max(self.at(now));
        *self.0.lock() = Some(Raise { timeout, at: now });
        Some(timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_goes_up_to_the_longest_and_comes_down_again() {
        let (timeout, now) = (FetchTimeout::default(), Instant::now());
        let raises = std::iter::from_fn(|| timeout.raise(timeout.at(now), now));
        assert_eq!(Vec::from_iter(raises.map(|raised| raised.as_secs())), [20, 80, 300]);
        let later = [0, 1, 2, 3, 1000].map(|steps| timeout.at(now + STEP_DOWN * steps).as_secs());
        assert_eq!(later, [300, 75, 18, 5, 5]);
    }
}
