//! JSON lines. Payloads pass through as text, so that numbers and the order of keys never change.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use postroad::{Envelope, Headers};
use serde::{Serialize, Serializer, de::IgnoredAny};

use super::terminal::is_unsafe;

pub fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

/// Appends valid JSON without the white space between its tokens.
pub fn compact(json: &[u8], out: &mut Vec<u8>) {
    let (mut in_string, mut is_escaped, mut copied) = (false, false, 0);
    for (at, byte) in json.iter().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b' ' | b'\t' | b'\r' | b'\n' if !in_string => {
                out.extend_from_slice(&json[copied..at]);
                copied = at + 1;
            }
            _ => {}
        }
    }
    out.extend_from_slice(&json[copied..]);
}

/// Ends a line of compact JSON, and escapes what JSON allows raw but a terminal would obey.
pub fn end_line(mut json: Vec<u8>) -> Vec<u8> {
    if !json.is_ascii() || json.contains(&0x7f) {
        let mut escaped = Vec::with_capacity(json.len() + 1);
        for c in String::from_utf8_lossy(&json).chars() {
            if is_unsafe(c) {
                let _ = write!(escaped, "\\u{:04x}", u32::from(c));
            } else {
                escaped.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        json = escaped;
    }
    json.push(b'\n');
    json
}

/// An object that is written a field at a time.
pub struct Line(Vec<u8>);

impl Line {
    pub fn new() -> Self {
        Self(Vec::with_capacity(512))
    }

    /// The fields that `listen`, `tail` and `dlq list` share.
    pub fn of_event(event: &Envelope, attempt: Option<u32>) -> Self {
        let mut line = Self::new().field("id", &event.id).field("subject", event.subject.as_str());
        line = line.field("key", event.key.as_deref().map(Text::of));
        line = line.field("source", event.source.as_str());
        if let Some(attempt) = attempt {
            line = line.field("attempt", attempt);
        }
        line = line.field("headers", HeaderMap(&event.headers));
        match &event.payload {
            Some(payload) if is_json(payload) => {
                compact(payload, line.open("data"));
                line
            }
            Some(payload) => line.field("data_base64", BASE64_STANDARD.encode(payload)),
            None => line.field("data", ()).field("tombstone", true),
        }
    }

    pub fn field(mut self, name: &'static str, value: impl Serialize) -> Self {
        serde_json::to_writer(self.open(name), &value).expect("every map has text keys");
        self
    }

    pub fn end(mut self) -> Vec<u8> {
        self.0.push(b'}');
        end_line(self.0)
    }

    fn open(&mut self, name: &'static str) -> &mut Vec<u8> {
        let before = if self.0.is_empty() { "{\"" } else { ",\"" };
        for part in [before, name, "\":"] {
            self.0.extend_from_slice(part.as_bytes());
        }
        &mut self.0
    }
}

/// A key or a header's value, which is nearly always text.
#[derive(Serialize)]
#[serde(untagged)]
enum Text<'a> {
    Plain(&'a str),
    Binary { base64: String },
}

impl<'a> Text<'a> {
    fn of(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Binary { base64: BASE64_STANDARD.encode(bytes) }, Self::Plain)
    }
}

/// Headers as an object, in which a repeated name has an array of values.
struct HeaderMap<'a>(&'a Headers);

impl Serialize for HeaderMap<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;

        let mut named: Vec<(&str, Vec<Option<Text>>)> = Vec::new();
        for (name, value) in self.0.iter() {
            let value = value.map(Text::of);
            match named.iter_mut().find(|(seen, _)| *seen == name) {
                Some((_, values)) => values.push(value),
                None => named.push((name, vec![value])),
            }
        }
        let mut map = serializer.serialize_map(Some(named.len()))?;
        for (name, values) in &named {
            match values.as_slice() {
                [only] => map.serialize_entry(name, only)?,
                several => map.serialize_entry(name, several)?,
            }
        }
        map.end()
    }
}
