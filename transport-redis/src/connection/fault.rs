//! The ways in which a command fails.

use std::fmt;

use postroad_core::{Error, ErrorKind};
use redis::{FromRedisValue, ServerError, Value};

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// There was no connection, so the command did not run.
    NotSent(String),
    /// The connection failed with the command under way, so it may have run.
    Ambiguous(String),
    Refused(ServerError),
}

impl Fault {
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
        self.code().is_none_or(|code| PASSING.contains(&code))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(cause) | Self::Ambiguous(cause) => f.write_str(cause),
            Self::Refused(refusal) => {
                write!(f, "Redis refused: {} {}", refusal.code(), refusal.details().unwrap_or(""))
            }
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::new(ErrorKind::Unavailable, fault)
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
