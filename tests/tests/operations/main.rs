//! What a team on call relies on: health, metrics, the circuit breaker, logs and traces.

mod breaker;
mod collector;
mod failures;
mod health;
mod metrics;
mod outages;
mod propagation;
mod support;
mod traces;
