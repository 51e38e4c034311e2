//! The ways in which a command fails.

use std::fmt;

use postroad_core::{Error, ErrorKind};
use redis::{FromRedisValue, RedisError, ServerError, Value};

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// There was no connection, so the command did not run.
    NotSent(Cause),
    /// The connection failed with the command under way, so it may have run.
    Ambiguous(Cause),
    Refused(ServerError),
}

/// What went wrong with a connection, in our words and perhaps in the client's.
#[derive(Clone, Debug)]
pub(crate) struct Cause {
    text: String,
    source: Option<RedisError>,
}

impl Cause {
    pub(super) fn new(text: String, source: RedisError) -> Self {
        Self { text, source: Some(source) }
    }
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self { text: text.into(), source: None }
    }
}

impl Fault {
    /// An error whose source is the client's, if there is one.
    pub fn to_error(&self, kind: ErrorKind, message: impl fmt::Display) -> Error {
        let error = Error::new(kind, message);
        match self.source() {
            Some(source) => error.with_source(source),
            None => error,
        }
    }

    /// This fault of another command, as the reason why one was not sent.
    pub(super) fn into_not_sent(self) -> Self {
        Self::NotSent(Cause { text: self.to_string(), source: self.source() })
    }

    fn source(&self) -> Option<RedisError> {
        match self {
            Self::NotSent(cause) | Self::Ambiguous(cause) => cause.source.clone(),
            Self::Refused(refusal) => Some(refusal.clone().into()),
        }
    }

    /// Whether Redis is at `maxmemory`. A transaction says so only in its details.
    pub fn is_out_of_memory(&self) -> bool {
        let Self::Refused(refusal) = self else { return false };
        refusal.code() == "OOM"
            || refusal.code() == "EXECABORT"
                && refusal.details().is_some_and(|why| why.contains("OOM"))
    }

    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Refused(refusal) => Some(refusal.code()),
            _ => None,
        }
    }

    /// Whether the same command can be expected to work shortly.
    pub fn is_passing(&self) -> bool {
        const PASSING: [&str; 9] = [
            "ASK",
            "BUSY",
            "CLUSTERDOWN",
            "LOADING",
            "MASTERDOWN",
            "MOVED",
            "NOREPLICAS",
            "READONLY",
            "TRYAGAIN",
        ];
        let Self::Refused(refusal) = self else { return true };
        // A transaction that is refused as a whole has the reason in its details.
        let details = refusal.details().unwrap_or_default();
        PASSING.iter().any(|&code| match refusal.code() {
            "EXECABORT" => details.contains(code),
            own => own == code,
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(cause) | Self::Ambiguous(cause) => f.write_str(&cause.text),
            Self::Refused(refusal) => {
                write!(f, "Redis refused: {} {}", refusal.code(), refusal.details().unwrap_or(""))
            }
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.to_error(ErrorKind::Unavailable, &fault)
    }
}

/// Converts a reply. A refusal, in it or among its items, is the error.
pub(crate) fn parse<T: FromRedisValue>(reply: Value) -> Result<T, Fault> {
    let items = reply.as_sequence().unwrap_or(std::slice::from_ref(&reply));
    if let Some(Value::ServerError(refusal)) =
        items.iter().find(|v| matches!(v, Value::ServerError(_)))
    {
        return Err(Fault::Refused(refusal.clone()));
    }
    // The parser's own error would quote the reply, and so users' data.
    T::from_redis_value(reply)
        .map_err(|_| Fault::Ambiguous("Redis gave a reply of an unexpected form".into()))
}
