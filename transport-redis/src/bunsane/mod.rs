//! The transport that joins a BunSane fleet.
//!
//! Each app has one stream, its inbox, for events and requests alike, and each caller has a reply
//! stream. Our hand-overs are in BunSane's format too, so that nothing reaches a handler without
//! the check of its signature.

mod calls_ahead;
pub(crate) mod codec;
mod entries;
mod in_order;
mod keys;
mod operations;
mod transport;

pub(crate) use transport::BunSaneTransport;
