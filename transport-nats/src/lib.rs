//! Postroad's transport for NATS JetStream.
//!
//! It implements the small interface of [`postroad_core::broker`], and `Managed` does the rest.

mod broker;
mod group;
mod inspect;
mod publish;
mod pull;
mod store;
mod streams;
mod transport;

use postroad_core::{BoxError, Error, ErrorKind};

pub use transport::NatsTransport;

/// Makes an error of ours of one of the client's.
fn failed(cause: impl Into<BoxError>) -> Error {
    let cause = cause.into();
    Error::new(ErrorKind::Unavailable, format_args!("NATS: {cause}")).with_source(cause)
}
