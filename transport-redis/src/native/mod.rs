//! The transport for Postroad's own format, which `docs/redis-format.md` specifies.

mod entries;
mod keys;
mod operations;
mod transport;

pub(crate) use entries::NativeEntries;
pub(crate) use transport::NativeTransport;
