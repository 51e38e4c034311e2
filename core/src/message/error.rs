//! The error that senders and start-up code see.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use tower::BoxError;

/// A result whose error is Postroad's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_kinds {
    ($($(#[$doc:meta])* $kind:ident => $code:literal,)*) => {
        /// What went wrong, to match on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* #[serde(rename = $code)] $kind,)*
        }

        impl ErrorKind {
            /// The kind's code, such as `TIMEOUT`.
            pub fn code(self) -> &'static str {
                match self { $(Self::$kind => $code,)* }
            }
        }
    };
}

error_kinds! {
    /// No reply came in time.
    Timeout => "TIMEOUT",
    /// Nothing serves the subject. A handler's own `NOT_FOUND` is [`Custom`](Self::Custom).
    NotFound => "NOT_FOUND",
    /// The handler failed, panicked or timed out. The cause is in the responder's log.
    HandlerError => "HANDLER_ERROR",
    /// The handler answered with an error of its own: see [`Error::code`].
    Custom => "CUSTOM",
    /// A payload or header could not be encoded or decoded.
    InvalidPayload => "INVALID_PAYLOAD",
    /// A subject or pattern is misnamed.
    InvalidSubject => "INVALID_SUBJECT",
    /// A message, its key or its headers are over the limit.
    TooLarge => "TOO_LARGE",
    /// The message cannot go to that target, such as a call to `*`.
    InvalidTarget => "INVALID_TARGET",
    /// The broker did not confirm the write. It may have stored the message all the same.
    PublishFailed => "PUBLISH_FAILED",
    /// The circuit breaker is open, so nothing was sent.
    CircuitOpen => "CIRCUIT_OPEN",
    /// This app, or the responder, is stopping.
    Shutdown => "SHUTDOWN",
    /// The app has no transport.
    NoTransport => "NO_TRANSPORT",
    /// The app has no transport of that name.
    TransportNotFound => "TRANSPORT_NOT_FOUND",
    /// A setting, URL or route is wrong.
    InvalidConfig => "INVALID_CONFIG",
    /// The broker or database could not be reached, or refused an operation.
    Unavailable => "UNAVAILABLE",
    /// The transport cannot do this, or cannot carry this message.
    Unsupported => "UNSUPPORTED",
    /// A task or thread of the app has died, so the replica gave up its work.
    Internal => "INTERNAL",
    /// The responder's release has a kind of error that this one lacks: see [`Error::code`].
    Unknown => "UNKNOWN",
}

/// A failed emit, call or start.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    #[serde(deserialize_with = "known_or_unknown")]
    kind: ErrorKind,
    code: String,
    message: String,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    extensions: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    responder: Option<String>,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    #[serde(skip)]
    is_confined: bool,
}

/// A newer responder may name a kind that this release does not have.
fn known_or_unknown<'de, D: Deserializer<'de>>(json: D) -> Result<ErrorKind, D::Error> {
    let name = Value::String(String::deserialize(json)?);
    Ok(ErrorKind::deserialize(name).unwrap_or(ErrorKind::Unknown))
}

impl Error {
    /// An error of `kind`. The message must hold no secret.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind,
            code: kind.code().into(),
            message: message.to_string(),
            extensions: Map::new(),
            responder: None,
            source: None,
            is_confined: false,
        }))
    }

    /// An error with a handler's own code.
    pub fn custom(code: impl Into<String>, message: impl fmt::Display) -> Self {
        let mut error = Self::new(ErrorKind::Custom, message);
        Arc::make_mut(&mut error.0).code = code.into();
        error
    }

    /// Adds named JSON values for the caller.
    #[must_use]
    pub fn with_extensions(mut self, more: impl IntoIterator<Item = (String, Value)>) -> Self {
        Arc::make_mut(&mut self.0).extensions.extend(more);
        self
    }

    /// Names the service that answered with this error.
    #[must_use]
    pub fn with_responder(mut self, service: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).responder = Some(service.into());
        self
    }

    /// Keeps the error that caused this one, for [`source`](std::error::Error::source). It must hold
    /// no secret, and does not travel in a reply.
    #[must_use]
    pub fn with_source(mut self, cause: impl Into<BoxError>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(cause.into().into());
        self
    }

    /// Says that the failure concerns one topic, stream or node, and that the rest of the broker may
    /// work. The circuit breaker does not count it.
    #[must_use]
    pub fn confined(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_confined = true;
        self
    }

    /// Whether it was marked as [`confined`](Self::confined).
    pub fn is_confined(&self) -> bool {
        self.0.is_confined
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The kind's code, or the handler's own.
    pub fn code(&self) -> &str {
        &self.0.code
    }

    /// The description for people.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What the handler added to its error.
    pub fn extensions(&self) -> &Map<String, Value> {
        &self.0.extensions
    }

    /// The service that answered, if the error is a reply.
    pub fn responder(&self) -> Option<&str> {
        self.0.responder.as_deref()
    }

    /// Whether both are clones of one error, as when several messages shared a failed write.
    pub fn is_same_failure(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The JSON in which an error travels as a reply.
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&*self.0).unwrap_or_default()
    }

    /// Reads [`to_json`](Self::to_json)'s output. Anything else gives `INVALID_PAYLOAD`.
    pub fn from_json(json: &[u8]) -> Self {
        match serde_json::from_slice(json) {
            Ok(details) => Self(Arc::new(details)),
            Err(cause) => Self::new(
                ErrorKind::InvalidPayload,
                format_args!("the responder's error does not decode: {cause}"),
            ),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code(), self.message())?;
        self.responder().map_or(Ok(()), |service| write!(f, " (from {service})"))
    }
}

// `main` prints its error with `Debug`, so that reads as well as `Display` does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)?;
        match self.extensions() {
            extensions if extensions.is_empty() => Ok(()),
            extensions => write!(f, " {}", Value::Object(extensions.clone())),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|cause| cause as _)
    }
}
