//! A message's headers.

use std::fmt;

use super::subject::excerpt;
use crate::{Error, ErrorKind, Result};

/// Named values beside the payload, in order.
///
/// Names are case-sensitive. As on Kafka, a name may repeat, and a value is any bytes or null.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers {
    /// For each the lengths of its name and value, and then those two. One allocation holds all.
    packed: Vec<u8>,
    count: usize,
}

const LENGTH: usize = size_of::<usize>();
/// Stands for a null in place of its length.
const NULL: usize = usize::MAX;
/// Enough for trace context and a few more, without growing.
const FIRST_CAPACITY: usize = 256;

type Pair<'a> = (&'a [u8], Option<&'a [u8]>);

/// Takes the first header off `packed`.
fn take_first<'a>(packed: &mut &'a [u8]) -> Option<Pair<'a>> {
    let mut length = || packed.split_off(..LENGTH)?.try_into().ok().map(usize::from_ne_bytes);
    let (name, value) = (length()?, length()?);
    Some((packed.split_off(..name)?, if value == NULL { None } else { packed.split_off(..value) }))
}

impl Headers {
    /// The most headers on one message.
    pub const MAX_COUNT: usize = 128;
    /// The longest name, in bytes.
    pub const MAX_NAME_LEN: usize = 255;
    /// The most bytes in all names and values together.
    pub const MAX_SIZE: usize = 64 * 1024;
    /// Names that begin so carry the envelope on some brokers, and are refused on all.
    pub const RESERVED_PREFIX: &str = "postroad-";
    /// Carries an event's progress through a hand-over. No handler sees it.
    pub(crate) const PROGRESS: &str = "postroad-progress";

    /// No headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// The first value of `name`, if it is text.
    pub fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get_bytes(name)?).ok()
    }

    /// The first value of `name`, unless it is null.
    pub fn get_bytes(&self, name: &str) -> Option<&[u8]> {
        self.pairs().find(|(own, _)| *own == name.as_bytes())?.1
    }

    /// Sets `name` to this one value.
    pub fn insert(&mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) {
        self.remove(name.as_ref());
        self.append(name, Some(value.as_ref()));
    }

    /// Adds a value, or a null, after any that `name` has.
    pub fn append(&mut self, name: impl AsRef<str>, value: Option<&[u8]>) {
        self.push((name.as_ref().as_bytes(), value));
    }

    fn push(&mut self, (name, value): Pair<'_>) {
        if self.is_empty() {
            self.packed.reserve(FIRST_CAPACITY);
        }
        self.packed.extend_from_slice(&name.len().to_ne_bytes());
        self.packed.extend_from_slice(&value.map_or(NULL, <[u8]>::len).to_ne_bytes());
        self.packed.extend_from_slice(name);
        self.packed.extend_from_slice(value.unwrap_or_default());
        self.count += 1;
    }

    /// Removes every value of `name`.
    pub fn remove(&mut self, name: &str) {
        if self.pairs().any(|(own, _)| own == name.as_bytes()) {
            let before = std::mem::take(self);
            before
                .pairs()
                .filter(|(own, _)| *own != name.as_bytes())
                .for_each(|pair| self.push(pair));
        }
    }

    /// Every name and value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> + Clone {
        self.pairs().map(|(name, value)| (str::from_utf8(name).unwrap_or_default(), value))
    }

    fn pairs(&self) -> impl Iterator<Item = Pair<'_>> + Clone {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || take_first(&mut rest))
    }

    /// How many headers there are.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The bytes in all names and values.
    pub fn size(&self) -> usize {
        self.packed.len() - self.count * 2 * LENGTH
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
            } else if !name.bytes().all(|byte| byte.is_ascii_graphic())
                && name.contains(char::is_control)
            {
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
