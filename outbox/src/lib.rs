//! Postroad's PostgreSQL outbox and inbox.
//!
//! An event emitted [`within`](EmitWithin::within) a transaction is sent only if that commits, by
//! the [`Relay`]. A handler wrapped in [`Outbox::once`] applies each event once, in an [`Inbox`]
//! transaction.

mod database;
mod emit;
mod headers;
mod inbox;
mod outbox;
mod relay;
mod schema;
mod sql;
mod status;

pub use emit::{EmitWithin, OutboxEmit, cancel};
pub use inbox::Inbox;
pub use outbox::Outbox;
pub use relay::Relay;
pub use schema::MIGRATIONS;
/// The version of sqlx whose pools and transactions the outbox takes.
pub use sqlx;
pub use status::{OutboxStatus, ParkedRow};
