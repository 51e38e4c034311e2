//! A message's headers.

use std::fmt;

use bytes::Bytes;
use smol_str::SmolStr;

use crate::{Error, ErrorKind, Result, subject::excerpt};

/// Named values beside the payload, in order.
///
/// Names are case-sensitive. As on Kafka, a name may repeat, and a value is any bytes or null.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers(Vec<(SmolStr, Option<Bytes>)>);

impl Headers {
    /// The most headers on one message.
    pub const MAX_COUNT: usize = 128;
    /// The longest name, in bytes.
    pub const MAX_NAME_LEN: usize = 255;
    /// The most bytes in all names and values together.
    pub const MAX_SIZE: usize = 64 * 1024;
    /// Names that begin so carry the envelope on some brokers, and are refused on all.
    pub const RESERVED_PREFIX: &str = "postroad-";

    /// No headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// The first value of `name`, if it is text.
    pub fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get_bytes(name)?).ok()
    }

    /// The first value of `name`, unless it is null.
    pub fn get_bytes(&self, name: &str) -> Option<&Bytes> {
        self.iter().find(|(own, _)| *own == name)?.1
    }

    /// Sets `name` to this one value.
    pub fn insert(&mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) {
        self.remove(name.as_ref());
        self.append(name, Some(Bytes::copy_from_slice(value.as_ref())));
    }

    /// Adds a value, or a null, after any that `name` has.
    pub fn append(&mut self, name: impl AsRef<str>, value: Option<Bytes>) {
        self.0.push((SmolStr::new(name), value));
    }

    /// Removes every value of `name`.
    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(own, _)| own != name);
    }

    /// Every name and value, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Option<&Bytes>)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_ref()))
    }

    /// How many headers there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes in all names and values.
    pub fn size(&self) -> usize {
        self.iter().map(|(name, value)| name.len() + value.map_or(0, Bytes::len)).sum()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Bytes> {
        self.0.iter_mut().filter_map(|(_, value)| value.as_mut())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (count, size) = (self.len(), self.size());
        if count > Self::MAX_COUNT || size > Self::MAX_SIZE {
            let (most, largest) = (Self::MAX_COUNT, Self::MAX_SIZE);
            return Err(Error::new(
                ErrorKind::TooLarge,
                format_args!(
                    "{count} headers of {size} bytes in all; the limit is {most} and {largest} bytes"
                ),
            ));
        }
        for (name, _) in self.iter() {
            let fault = if name.is_empty() || name.len() > Self::MAX_NAME_LEN {
                "a name has 1 to 255 bytes"
            } else if name.chars().any(char::is_control) {
                "it holds a control character"
            } else if name.starts_with(Self::RESERVED_PREFIX) {
                "names that begin with `postroad-` are reserved"
            } else {
                continue;
            };
            return Err(Error::new(
                ErrorKind::InvalidPayload,
                format_args!("header name {:?} is not valid: {fault}", excerpt(name)),
            ));
        }
        Ok(())
    }
}

// Headers carry tokens, so their values stay out of logs.
impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}
