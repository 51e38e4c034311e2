//! Checks that the servers start and that the faults are real. Kafka is exercised by its transport's tests.

mod process;
mod proxy;
mod servers;
