//! Faults done to real processes, on Redis, Kafka and NATS.

mod planted;
mod processes;
mod round;
mod schedule;

const PROGRAM: &str = env!("CARGO_BIN_EXE_faults");
