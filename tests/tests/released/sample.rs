//! How the samples are written, and what each of their events must come to.

use std::time::SystemTime;

use percent_encoding::percent_decode_str;
use postroad::{Bytes, Context, Envelope, Headers};
use serde::{Deserialize, de::DeserializeOwned};

/// Bytes, which the samples percent-encode.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub struct Encoded(pub Bytes);

impl From<String> for Encoded {
    fn from(text: String) -> Self {
        Self(percent_decode_str(&text).collect())
    }
}

/// Reads a file that has one JSON value on each line.
pub fn json_lines<T: DeserializeOwned>(file: &str) -> Vec<T> {
    file.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// An event that the release sent, and what is left to do with it.
#[derive(Debug, Deserialize)]
pub struct Sent {
    pub event: Event,
    /// The service that it was sent to with `to`.
    pub target: Option<String>,
    /// The runs that it is still owed.
    #[serde(default)]
    pub owed: Vec<Attempt>,
    /// The last runs of the handlers that gave up on it.
    #[serde(default)]
    pub dead: Vec<Attempt>,
}

/// One run of a handler.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Attempt {
    pub service: String,
    pub handler: String,
    pub attempt: u32,
}

/// All that a handler is told of an event.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Event {
    pub id: String,
    pub subject: String,
    pub source: String,
    /// Unix milliseconds.
    pub time: u64,
    pub key: Option<Encoded>,
    pub headers: Vec<(String, Option<Encoded>)>,
    pub payload: Option<Encoded>,
}

impl Event {
    pub fn as_handled(context: &Context, payload: Bytes) -> Self {
        let time = context.timestamp().duration_since(SystemTime::UNIX_EPOCH).unwrap();
        Self {
            id: context.id().to_string(),
            subject: context.subject().to_string(),
            source: context.source().into(),
            time: time.as_millis() as u64,
            key: context.key_bytes().cloned().map(Encoded),
            headers: list(context.headers()),
            payload: if context.is_tombstone() { None } else { Some(Encoded(payload)) },
        }
    }

    pub fn as_stored(envelope: &Envelope) -> Self {
        Self {
            id: envelope.id.to_string(),
            subject: envelope.subject.to_string(),
            source: envelope.source.to_string(),
            time: envelope.timestamp,
            key: envelope.key.clone().map(Encoded),
            headers: list(&envelope.headers),
            payload: envelope.payload.clone().map(Encoded),
        }
    }
}

fn list(headers: &Headers) -> Vec<(String, Option<Encoded>)> {
    let copy = |value: &[u8]| Encoded(Bytes::copy_from_slice(value));
    headers.iter().map(|(name, value)| (name.into(), value.map(copy))).collect()
}
