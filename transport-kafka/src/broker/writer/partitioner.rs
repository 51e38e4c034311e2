//! Picking the partition of records with no key.
//!
//! librdkafka sends one request for each partition, and requests are most of the broker's work.
//! So a steady stream stays long on one partition, while a short burst still reaches them all.

use std::time::{Duration, Instant};

/// A record after this much silence begins a new burst.
const PAUSE: Duration = Duration::from_millis(100);
/// A run on one partition is at most the length of the burst so far, divided by this.
const BURST_SHARE: u64 = 8;
const RUN_RECORDS: u64 = 4096;
const RUN_BYTES: usize = 1 << 20;

pub(super) struct Partitioner {
    turn: u32,
    run: u64,
    run_bytes: usize,
    burst: u64,
    last: Instant,
}

impl Default for Partitioner {
    fn default() -> Self {
        // Processes that send one record each must not all pick one partition.
        Self { turn: fastrand::u32(..), run: 0, run_bytes: 0, burst: 0, last: Instant::now() }
    }
}

impl Partitioner {
    /// Counts a record, and returns a number that goes up by one whenever the next partition is due.
    /// At most `longest_run` records in a row get the same number. A pause does not end a burst while
    /// other writes are in flight.
    pub fn count_record(
        &mut self,
        now: Instant,
        size: usize,
        longest_run: u64,
        has_others_in_flight: bool,
    ) -> u32 {
        let silence = now.saturating_duration_since(std::mem::replace(&mut self.last, now));
        if silence > PAUSE && !has_others_in_flight {
            self.burst = 0;
        }
        let longest_run = longest_run.min(self.burst / BURST_SHARE).min(RUN_RECORDS);
        if self.run >= longest_run || self.run_bytes >= RUN_BYTES {
            (self.turn, self.run, self.run_bytes) = (self.turn.wrapping_add(1), 0, 0);
        }
        self.run += 1;
        self.run_bytes += size;
        self.burst += 1;
        self.turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(
        partitioner: &mut Partitioner,
        now: Instant,
        records: usize,
        size: usize,
    ) -> Vec<usize> {
        let turns: Vec<_> =
            (0..records).map(|_| partitioner.count_record(now, size, u64::MAX, false)).collect();
        turns.chunk_by(|a, b| a == b).map(<[_]>::len).collect()
    }

    #[test]
    fn a_stream_has_long_runs_and_a_burst_after_it_short_ones() {
        let (mut partitioner, now) = (Partitioner::default(), Instant::now());
        assert_eq!(runs(&mut partitioner, now, 100_000, 100).into_iter().max(), Some(4096));
        assert_eq!(runs(&mut partitioner, now, 100, 1 << 19).into_iter().max(), Some(2));
        assert_eq!(runs(&mut partitioner, now + PAUSE * 2, 12, 100), [1; 12]);
    }
}
