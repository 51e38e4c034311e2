//! Turning values into payloads and back.

mod finite;

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tower::BoxError;

use crate::HandlerError;
use finite::Finite;

/// A value that can be sent. Implement it and [`FromPayload`] to add a codec.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent as a payload",
    note = "pass a reference to a `Serialize` value, as in `&order`, or `Json(order)`, or `Bytes`"
)]
pub trait IntoPayload {
    /// Encodes the value.
    fn into_payload(self) -> Result<Bytes, BoxError>;
}

/// A value that can be read from a payload. Every such type is also an extractor.
pub trait FromPayload: Sized {
    /// Decodes the value.
    fn from_payload(payload: &Bytes) -> Result<Self, BoxError>;
}

/// What a handler may return: a payload, or a `Result` of one.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, `Json<T>` or `Bytes`, or a `Result` of one whose error becomes a `HandlerError`"
)]
pub trait IntoReply {
    /// Encodes the reply, or gives the failure.
    fn into_reply(self) -> Result<Bytes, HandlerError>;
}

#[diagnostic::do_not_recommend]
impl<T: IntoPayload> IntoReply for T {
    fn into_reply(self) -> Result<Bytes, HandlerError> {
        self.into_payload().map_err(|cause| HandlerError::from(cause).permanent())
    }
}

#[diagnostic::do_not_recommend]
impl<T: IntoPayload, E: Into<HandlerError>> IntoReply for Result<T, E> {
    fn into_reply(self) -> Result<Bytes, HandlerError> {
        self.map_err(Into::into)?.into_reply()
    }
}

/// The default codec. An empty payload reads as `null`.
///
/// A finite number arrives with the same bits. NaN and the infinities are refused by the sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: Serialize> IntoPayload for Json<T> {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        let mut json = Vec::with_capacity(256);
        serde_json::to_writer(&mut json, &Finite(self.0))?;
        Ok(json.into())
    }
}

impl<T: DeserializeOwned> FromPayload for Json<T> {
    fn from_payload(payload: &Bytes) -> Result<Self, BoxError> {
        // Checking the text once is faster than serde_json checking each string.
        let text = if payload.is_empty() { "null" } else { str::from_utf8(payload)? };
        Ok(Self(serde_json::from_str(text)?))
    }
}

impl<T> Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Serialize + ?Sized> IntoPayload for &T {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        Json(self).into_payload()
    }
}

impl IntoPayload for serde_json::Value {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        Json(self).into_payload()
    }
}

impl IntoPayload for () {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        Ok(Bytes::from_static(b"null"))
    }
}

impl IntoPayload for Bytes {
    fn into_payload(self) -> Result<Bytes, BoxError> {
        Ok(self)
    }
}

impl FromPayload for Bytes {
    fn from_payload(payload: &Bytes) -> Result<Self, BoxError> {
        Ok(payload.clone())
    }
}
