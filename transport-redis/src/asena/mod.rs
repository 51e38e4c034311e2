//! The transport that joins an Asena fleet.
//!
//! The fleet has one stream for all events, one for each request subject and one for all dead
//! letters. Replies are published on a channel, and not stored. Asena cannot address one service,
//! so our inboxes and hand-overs are in the native format, where only Postroad reads them.

pub(crate) mod codec;
mod entries;
mod keys;
mod operations;
mod replies;
mod transport;

pub(crate) use transport::AsenaTransport;
