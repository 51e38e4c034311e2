//! What a user of the `postroad` crate sees, on the in-memory broker.

mod deploys;
mod errors;
mod handlers;
mod layers;
mod lifecycle;
mod memory;
mod numbers;
mod panics;
mod routing;
mod signals;
mod startup;
mod support;
mod testing;
mod waiting;
