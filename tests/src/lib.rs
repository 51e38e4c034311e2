//! Tests that span Postroad's crates, and the fault harness.

#[cfg(doctest)]
#[doc = include_str!("../../docs/contracts.md")]
mod contracts {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/batches.md")]
mod batches {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/kafka.md")]
mod kafka {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operations.md")]
mod operations {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/tracing.md")]
mod tracing {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/cli.md")]
mod cli {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/outbox.md")]
mod outbox {}
