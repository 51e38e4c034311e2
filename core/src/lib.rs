//! The parts of Postroad that know no broker: messages, the [`Client`], the delivery [`engine`]
//! and the [`transport`] trait.
//!
//! Services depend on the `postroad` crate. This one is for those who write a transport or a layer.

mod client;
mod codec;
mod component;
mod context;
mod contract;
mod counters;
mod durations;
pub mod engine;
mod envelope;
mod error;
mod extract;
mod handler_error;
mod headers;
mod message_id;
mod panics;
mod pattern;
mod settings;
mod stack;
mod subject;
pub mod transport;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use smol_str::SmolStr;
pub use tower::BoxError;

pub use client::{
    Call, Calling, Client, DEFAULT_TRANSPORT, Emit, Emitting, Outbound, OutboundKind, Outlet,
    PartialEmit, Staged,
};
pub use codec::{FromPayload, IntoPayload, IntoReply, Json};
pub use component::{Component, Measurement, MeasurementKind};
pub use context::Context;
pub use contract::{Event, Request, Schema};
pub use counters::{Counter, Counters};
pub use durations::{HandlerRuns, Histogram};
pub use engine::Inbound;
pub use envelope::Envelope;
pub use error::{Error, ErrorKind, Result};
pub use extract::{Extension, FromMessage, FromRef, State};
pub use handler_error::HandlerError;
pub use headers::Headers;
pub use message_id::MessageId;
pub use pattern::{Pattern, PatternSet};
pub use settings::{Attempts, Backoff, Settings, StartFrom};
pub use stack::{Message, Stack};
pub use subject::{Subject, check_name, join};
