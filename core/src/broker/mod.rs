//! The small interface for an adapter, and [`Managed`], which makes a full transport of it.
//!
//! An adapter keeps ordered lists of messages, groups that share a list, and a few small values.
//! It needs no task, queue, retry or time limit of its own, and knows nothing of services, keys or calls.

mod adapter;
mod caller;
mod clock;
mod connection;
mod frame;
mod group_reader;
mod in_flight;
mod listener;
mod managed;
mod membership;
mod monitor;
mod operations;
mod publisher;
mod replica;
mod settler;
mod shard_reader;
mod status;
mod tail;
mod tasks;
mod trimmer;

pub use adapter::{
    Broker, Capacity, Connector, GroupState, History, Inspect, Outcome, PublishError, Received,
    Stored, SubscribeOptions, Subscription, Tag, Wait,
};
pub use frame::Frame;
pub use managed::Managed;

pub use crate::cluster::{Address, AddressKind, Entry, LAST_POSITION, Position, Store, Version};
