//! What the two formats have in common: JSON payloads, JavaScript's values, and times by the hosts' clocks.

use std::{borrow::Cow, fmt::Display, time::Duration};

use bytes::Bytes;
use postroad_core::{Envelope, Error, ErrorKind, Result, transport::Reply};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use tokio::time::Instant;

/// The payload of a message that has none.
pub const NULL: Bytes = Bytes::from_static(b"null");

/// The error for a part of a message that `dialect` has no place for.
pub(crate) fn cannot_carry(dialect: &str, what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("the {dialect} dialect cannot carry {what}"))
}

/// A message's JSON, or `None` if its payload is empty. It refuses a key, a tombstone and other bytes.
pub(crate) fn payload<'a>(dialect: &str, message: &'a Envelope) -> Result<Option<&'a RawValue>> {
    match &message.payload {
        _ if message.key.is_some() => Err(cannot_carry(dialect, "a key")),
        Some(payload) => json(dialect, payload),
        None => Err(cannot_carry(dialect, "a tombstone")),
    }
}

/// A reply's JSON, or the error to answer with, which may be that the reply is not JSON.
pub(crate) fn result<'a>(dialect: &str, reply: &'a Reply) -> Result<Option<&'a RawValue>> {
    json(dialect, reply.as_ref().map_err(Error::clone)?)
}

fn json<'a>(dialect: &str, bytes: &'a [u8]) -> Result<Option<&'a RawValue>> {
    let parsed = (!bytes.is_empty()).then(|| serde_json::from_slice(bytes)).transpose();
    parsed.map_err(|why| cannot_carry(dialect, format_args!("a payload that is not JSON ({why})")))
}

/// A key of a JSON object that a TypeScript service wrote. As in JavaScript, a value of the wrong type is as good as none.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct Loose<'a>(#[serde(borrow)] Option<&'a RawValue>);

impl<'a> Loose<'a> {
    /// The value, if it is a `T`.
    pub fn get<T: Deserialize<'a>>(self) -> Option<T> {
        serde_json::from_str(self.0?.get()).ok()
    }

    /// The value, if it is a string.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let inner = self.0?.get().strip_prefix('"')?.strip_suffix('"')?;
        if inner.contains('\\') { self.get().map(Cow::Owned) } else { Some(inner.into()) }
    }

    /// A string's text, or any other value's JSON.
    pub fn to_text(self) -> Option<Cow<'a, str>> {
        self.text().or(self.0.map(|json| json.get().into()))
    }

    /// The value's JSON within `whole`, which it was read from. No value gives `null`.
    pub fn payload(self, whole: &Bytes) -> Bytes {
        self.0.map_or(NULL, |json| whole.slice_ref(json.get().as_bytes()))
    }

    /// The value in whole milliseconds, if it is a number.
    #[cfg(feature = "bunsane")]
    pub fn millis(self) -> Option<u64> {
        millis(self.0?.get())
    }
}

/// Reads a time or a duration, which JavaScript may write with a fraction or an exponent.
pub fn millis(text: &str) -> Option<u64> {
    let rounded = || text.parse::<f64>().ok().filter(|n| n.is_finite()).map(|n| n as u64);
    text.parse().ok().or_else(rounded)
}

/// The deadline for a time in Unix milliseconds. Both formats compare hosts' clocks.
pub(crate) fn deadline_at(unix_millis: u64) -> Instant {
    // A longer wait could overflow the clock.
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    let wait = Duration::from_millis(unix_millis.saturating_sub(Envelope::now()));
    Instant::now() + wait.min(LONGEST)
}

/// When a request's caller gives up, in Unix milliseconds.
pub(crate) fn expiry(request: &Envelope) -> Option<u64> {
    let left = request.time_left()?.as_micros().div_ceil(1000);
    Some(Envelope::now().saturating_add(left.try_into().unwrap_or(u64::MAX)))
}

/// The error for a failed reply. Only the codes that a responder itself gives become kinds: a
/// `TIMEOUT` or `PUBLISH_FAILED` that a handler passes on says nothing about this call's broker.
pub(crate) fn remote_error(code: &str, message: &str, extensions: Loose<'_>) -> Error {
    use ErrorKind::{HandlerError, InvalidPayload, Shutdown, TooLarge, Unsupported};
    let kinds = [HandlerError, InvalidPayload, Shutdown, TooLarge, Unsupported];
    let error = match kinds.into_iter().find(|kind| kind.code() == code) {
        Some(kind) => Error::new(kind, message),
        None => Error::custom(code, message),
    };
    error.with_extensions(extensions.get::<Map<String, Value>>().unwrap_or_default())
}
