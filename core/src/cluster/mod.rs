//! Policy between replicas: where a message goes, who reads it, and what they all remember.
//!
//! Nothing here reads or writes a message. All state is JSON in a [`Store`], which any broker with
//! a compare-and-set can give.

mod address;
mod assignment;
mod checkpoint;
mod directory;
mod document;
mod members;
mod progress;
mod service;
mod store;
mod topic;

pub use address::{Address, AddressKind};
pub(crate) use assignment::owner_of;
pub(crate) use checkpoint::{Checkpoint, Unsettled};
pub(crate) use directory::Directory;
pub(crate) use document::Document;
pub(crate) use members::{Member, Members};
pub(crate) use progress::{ProgressRecord, ProgressStore};
pub(crate) use service::{Routes, ServiceRecord};
pub use store::{Entry, Store, Version};
pub(crate) use topic::{Destination, Stream, Topic};

/// A message's place in its [`Address`]. The first is above 0 and each later one is higher, with
/// gaps or without.
pub type Position = u64;

/// No position is higher, so that each fits a signed 64-bit column. Trimming up to it empties an address.
pub const LAST_POSITION: Position = i64::MAX as Position;
