//! What a user of the `postroad` crate sees, on the in-memory broker.

mod errors;
mod handlers;
mod layers;
mod lifecycle;
mod memory;
mod routing;
mod startup;
mod support;
mod testing;
