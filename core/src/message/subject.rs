//! The names of messages, services and namespaces.

use std::{borrow::Cow, fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};
use smol_str::SmolStr;

use crate::{Error, ErrorKind, Result};

/// The name that a message is sent under: segments joined by dots, such as `order.created`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Subject(SmolStr);

impl Subject {
    /// The longest subject or pattern, in bytes.
    pub const MAX_LEN: usize = 200;

    /// Checks `text`: no empty segment, white space, control character or `*`.
    pub fn new(text: &str) -> Result<Self> {
        match Self::fault(text) {
            Some(fault) => Err(misnamed("subject", text, fault)),
            None => Ok(Self(text.into())),
        }
    }

    /// Why `text` is no subject. For [`subject!`](crate::subject) alone.
    #[doc(hidden)]
    pub const fn fault(text: &str) -> Option<&'static str> {
        fault(text, false)
    }

    /// For [`subject!`](crate::subject) alone, which has checked `text`.
    #[doc(hidden)]
    pub const fn unchecked(text: &'static str) -> Self {
        Self(SmolStr::new_static(text))
    }

    /// The subject of a message too broken to have one.
    pub(crate) fn undecodable() -> Self {
        Self::unchecked("postroad.undecodable")
    }

    /// The subject as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What precedes the first dot. Events that share it share a stream or topic.
    pub fn first_segment(&self) -> &str {
        first_segment(&self.0)
    }
}

/// Joins a prefix and a name with a dot. Either may be empty.
pub fn join<'a>(prefix: &'a str, name: &'a str) -> Cow<'a, str> {
    match (prefix, name) {
        ("", only) | (only, "") => Cow::Borrowed(only),
        _ => Cow::Owned([prefix, name].join(".")),
    }
}

/// Checks the name of a service or namespace; `what` says which, for the error.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidConfig,
        format_args!(
            "{what} {:?} is not valid: use 1 to 64 of A-Z, a-z, 0-9, `.`, `_` and `-`",
            excerpt(name)
        ),
    ))
}

pub(crate) fn first_segment(text: &str) -> &str {
    let end = text.bytes().position(|byte| byte == b'.');
    end.map_or(text, |end| &text[..end])
}

/// The rules that subjects and patterns share.
pub(crate) fn check_segments(what: &str, text: &str) -> Result<()> {
    fault(text, true).map_or(Ok(()), |fault| Err(misnamed(what, text, fault)))
}

/// Works on bytes, since a constant cannot iterate over characters.
const fn fault(text: &str, allow_wildcards: bool) -> Option<&'static str> {
    let mut bytes = text.as_bytes();
    match bytes {
        [] => return Some("it is empty"),
        _ if bytes.len() > Subject::MAX_LEN => return Some("it is longer than 200 bytes"),
        [b'.', ..] | [.., b'.'] => return Some("it has an empty segment"),
        _ => {}
    }
    while let [_, rest @ ..] = bytes {
        match bytes {
            [b'.', b'.', ..] => return Some("it has an empty segment"),
            [b'*', ..] if !allow_wildcards => return Some("only an event pattern may hold `*`"),
            [..=b' ' | 0x7F, ..]
            | [0xC2, ..=0xA0, ..]
            | [0xE1, 0x9A, 0x80, ..]
            | [0xE2, 0x80, ..=0x8A | 0xA8 | 0xA9 | 0xAF, ..]
            | [0xE2, 0x81, 0x9F, ..]
            | [0xE3, 0x80, 0x80, ..] => return Some("it holds white space or a control character"),
            _ => bytes = rest,
        }
    }
    None
}

pub(crate) fn misnamed(what: &str, text: &str, fault: &str) -> Error {
    let text = excerpt(text);
    Error::new(ErrorKind::InvalidSubject, format_args!("{what} {text:?} is not valid: {fault}"))
}

/// Enough of a user's text to recognise it in an error.
pub(crate) fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

impl Deref for Subject {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Subject {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Subject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&SmolStr::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
