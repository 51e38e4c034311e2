//! The error that handlers and inbound layers return.

use std::fmt;

use serde_json::Value;
use tower::BoxError;

use crate::{
    Error, ErrorKind,
    panics::{self, SafeDrop},
};

/// An error can be its own source by mistake, so only this many sources are followed.
const MAX_SOURCES: usize = 32;

/// Why a handler failed.
///
/// `?` makes one from any error. Its text then goes to the log and to the dead letter, and a caller
/// sees only `HANDLER_ERROR`. [`HandlerError::new`] makes one that the caller is meant to read.
pub struct HandlerError(Box<Failure>);

/// The part that implements `std::error::Error`. If `HandlerError` did so itself, it could not be
/// made from any error with `?`.
#[derive(Debug)]
struct Failure {
    cause: Cause,
    permanent: bool,
}

#[derive(Debug)]
enum Cause {
    Public(Error),
    Private(SafeDrop<BoxError>),
}

impl HandlerError {
    /// An error whose code and message reach the caller.
    pub fn new(code: impl Into<String>, message: impl fmt::Display) -> Self {
        Self::of(Cause::Public(Error::custom(code, message)))
    }

    /// A payload that does not decode: permanent, and `INVALID_PAYLOAD` for a caller.
    pub fn invalid_payload(cause: impl fmt::Display) -> Self {
        Self::of(Cause::Public(Error::new(ErrorKind::InvalidPayload, cause))).permanent()
    }

    fn of(cause: Cause) -> Self {
        Self(Box::new(Failure { cause, permanent: false }))
    }

    /// Adds a value for the caller to an error made with [`new`](Self::new).
    #[must_use]
    pub fn extension(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        if let Cause::Public(error) = &mut self.0.cause {
            *error = error.clone().with_extensions([(name.into(), value.into())]);
        }
        self
    }

    /// Says that a retry cannot help: the event becomes a dead letter at once.
    #[must_use]
    pub fn permanent(mut self) -> Self {
        self.0.permanent = true;
        self
    }

    /// Whether a retry cannot help.
    pub fn is_permanent(&self) -> bool {
        self.0.permanent
    }

    /// The code that a caller sees.
    pub fn code(&self) -> &str {
        self.public().map_or(ErrorKind::HandlerError.code(), Error::code)
    }

    pub(crate) fn public(&self) -> Option<&Error> {
        match &self.0.cause {
            Cause::Public(error) => Some(error),
            Cause::Private(_) => None,
        }
    }

    /// Boxes the error, so that `HandlerError::from` gives it back whole.
    pub fn into_boxed(self) -> BoxError {
        self.0
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        error
            .into()
            .downcast()
            .map_or_else(|other| Self::of(Cause::Private(SafeDrop(Some(other)))), Self)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Public(error) => error.fmt(f),
            Cause::Private(SafeDrop(None)) => Ok(()),
            Cause::Private(SafeDrop(Some(error))) => match panics::catch(|| describe(&**error)) {
                Ok(text) => f.write_str(&text),
                Err(panic) => write!(f, "the handler's error panicked as it was printed: {panic}"),
            },
        }
    }
}

/// The error's text, followed by what its sources add to that.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |cause| cause.source()).take(MAX_SOURCES) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

impl std::error::Error for Failure {}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
