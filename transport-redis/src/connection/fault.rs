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

    /// Turns the fault of a preparing command into the reason why the real one was not sent.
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
    pub fn is_transient(&self) -> bool {
        let Self::Refused(refusal) = self else { return true };
        if refusal.code() == "EXECABORT" {
            // A transaction that is refused as a whole has the reason in its details.
            let details = refusal.details().unwrap_or_default();
            return details.split(' ').any(|word| Transient::of_code(word).is_some());
        }
        Transient::of_code(refusal.code()).is_some()
    }
}

/// Why a server refuses a command for the moment. The command has not run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transient {
    /// Another node has the slot, or is about to be given it.
    SlotMoved,
    /// The slot's keys are on their way to another node.
    SlotMigrating,
    /// The server is a replica now.
    Demoted,
    /// The server is a replica that has lost its primary.
    PrimaryDown,
    /// The server is the right one, but is not ready.
    NotReady,
}

impl Transient {
    fn of_code(code: &str) -> Option<Self> {
        match code {
            "MOVED" | "CLUSTERDOWN" => Some(Self::SlotMoved),
            "ASK" | "TRYAGAIN" => Some(Self::SlotMigrating),
            "READONLY" => Some(Self::Demoted),
            "MASTERDOWN" => Some(Self::PrimaryDown),
            "BUSY" | "LOADING" | "NOREPLICAS" => Some(Self::NotReady),
            _ => None,
        }
    }

    pub fn of_reply(reply: &Value) -> Option<Self> {
        Self::of_code(refusal_code(reply)?)
    }

    /// Whether it is worth asking again which server has the slot.
    pub fn may_have_new_server(self) -> bool {
        matches!(self, Self::SlotMoved | Self::Demoted | Self::PrimaryDown)
    }

    /// Whether another server will soon take the command.
    pub fn is_redirection(self) -> bool {
        matches!(self, Self::SlotMoved | Self::SlotMigrating | Self::Demoted)
    }
}

pub(super) fn refusal_code(reply: &Value) -> Option<&str> {
    match reply {
        Value::ServerError(refusal) => Some(refusal.code()),
        _ => None,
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
