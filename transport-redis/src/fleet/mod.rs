//! What the transports for BunSane and Asena have in common.
//!
//! Both join a fleet of TypeScript services. Its entries hold one message each, and its replicas
//! take no leases and record nothing in the registry.

pub(crate) mod entries;
pub(crate) mod letters;
mod members;
mod settings;

pub(crate) use members::{Members, group_names};
pub(crate) use settings::{ClaimIdle, check_service_name, namespace, with_fleet_history};
