//! The `headers` column: a JSON object whose values are text, null or an array of bytes.
//!
//! Its members keep their order, and a name may repeat.

use std::fmt;

use postroad_core::{Error, ErrorKind, Headers, Result};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a header's value must be text, null or an array of bytes")]
enum Value {
    Text(String),
    Bytes(Vec<u8>),
}

struct Column<H>(H);

pub(crate) fn encode(headers: &Headers) -> Result<Option<String>> {
    let json = (!headers.is_empty()).then(|| serde_json::to_string(&Column(headers)));
    json.transpose().map_err(invalid)
}

pub(crate) fn decode(json: &str) -> Result<Headers> {
    serde_json::from_str(json).map(|Column(headers)| headers).map_err(invalid)
}

fn invalid(cause: serde_json::Error) -> Error {
    Error::new(ErrorKind::InvalidPayload, format_args!("the headers are not valid: {cause}"))
}

impl Serialize for Column<&Headers> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = |bytes: &[u8]| match String::from_utf8(bytes.to_vec()) {
            Ok(text) => Value::Text(text),
            Err(not_text) => Value::Bytes(not_text.into_bytes()),
        };
        serializer.collect_map(self.0.iter().map(|(name, bytes)| (name, bytes.map(value))))
    }
}

impl<'de> Deserialize<'de> for Column<Headers> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Headers::new()))
    }
}

impl<'de> Visitor<'de> for Column<Headers> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut members: M) -> Result<Self, M::Error> {
        while let Some((name, value)) = members.next_entry::<String, Option<Value>>()? {
            let bytes = value.map(|value| match value {
                Value::Text(text) => text.into_bytes(),
                Value::Bytes(bytes) => bytes,
            });
            self.0.append(name, bytes.as_deref());
        }
        Ok(self)
    }
}
