//! The parts of Postroad that know no broker: messages, the [`Client`], the delivery [`engine`]
//! and the [`transport`] trait.
//!
//! Services depend on the `postroad` crate. This one is for those who write a transport or a layer.

pub mod broker;
mod client;
mod cluster;
mod component;
mod context;
mod contract;
mod counters;
mod durations;
pub mod engine;
mod extract;
mod message;
mod panics;
mod settings;
mod stack;
pub mod transport;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use smol_str::SmolStr;
pub use tower::BoxError;

pub use client::{
    Call, Calling, Client, DEFAULT_TRANSPORT, Emit, Emitting, Outbound, OutboundKind, Outlet,
    PartialEmit, Staged,
};
pub use component::{Component, Measurement, MeasurementKind};
pub use context::Context;
pub use contract::{Event, Request, Schema};
pub use counters::{Counter, Counters};
pub use durations::HandlerRuns;
pub use engine::Inbound;
pub use extract::{Extension, FromMessage, FromRef, State};
pub use message::{
    Envelope, Error, ErrorKind, FromPayload, HandlerError, Headers, IntoPayload, IntoReply, Json,
    MessageId, Pattern, PatternSet, Result, Subject, check_name, join,
};
pub use settings::{Attempts, Backoff, Settings, StartFrom};
pub use stack::{Message, Stack};
