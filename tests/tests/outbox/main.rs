//! The outbox and the inbox, on a real PostgreSQL.

mod emitting;
mod failures;
mod inbox;
mod relaying;
mod schema;
mod sequence;
mod support;
