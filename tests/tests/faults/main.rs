//! Faults done to real processes, on Redis and on Kafka.

mod planted;
mod processes;
mod round;
mod schedule;

const PROGRAM: &str = env!("CARGO_BIN_EXE_faults");
