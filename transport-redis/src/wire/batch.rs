//! The messages or replies that share one entry.

use std::{ops::Range, time::Duration};

use bytes::{BufMut, Bytes};
use postroad_core::{Envelope, Error, Headers, MessageId, SmolStr, Subject, transport::Reply};
use tokio::time::Instant;

/// The most messages in an entry, which is what its mask of finished ones holds.
pub(crate) const MAX_BATCH: usize = 64;

const VERSION: u8 = 1;
/// They end below the printable characters, so that stray text is not taken for a newer format.
const LATER_VERSIONS: Range<u8> = VERSION + 1..32;

const TEXT_ID: u8 = 1;
const KEY: u8 = 1 << 1;
const TARGET: u8 = 1 << 2;
const HANDLER: u8 = 1 << 3;
const HEADERS: u8 = 1 << 4;
const TIMEOUT: u8 = 1 << 5;
const TOMBSTONE: u8 = 1 << 6;
/// For a later release.
const RESERVED: u8 = 1 << 7;
/// On a reply.
const FAILED: u8 = 1 << 1;

/// Stands for a header's null in place of its length.
const NULL: u32 = u32::MAX;

/// A batch being written.
pub(crate) struct Batch(Vec<u8>);

impl Default for Batch {
    fn default() -> Self {
        Self(vec![VERSION, 0])
    }
}

impl Batch {
    pub fn count(&self) -> usize {
        self.0[1].into()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.truncate(2);
        self.0[1] = 0;
    }

    pub fn push_message(&mut self, message: &Envelope) {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = flag(KEY, message.key.is_some())
            | flag(TARGET, message.target.is_some())
            | flag(HANDLER, message.handler.is_some())
            | flag(HEADERS, !message.headers.is_empty())
            | flag(TIMEOUT, message.deadline.is_some())
            | flag(TOMBSTONE, message.payload.is_none());
        self.begin(flags, &message.id);
        self.0.put_u64(message.timestamp);
        self.put_short(message.subject.as_bytes());
        self.put_short(message.source.as_bytes());
        let names =
            [&message.target, &message.handler].map(|name| name.as_deref().map(str::as_bytes));
        for part in [message.key.as_deref(), names[0], names[1]].into_iter().flatten() {
            self.put_short(part);
        }
        if !message.headers.is_empty() {
            self.0.put_u16(message.headers.len() as u16);
            for (name, value) in message.headers.iter() {
                self.put_short(name.as_bytes());
                match value {
                    Some(value) => self.put_long(value),
                    None => self.0.put_u32(NULL),
                }
            }
        }
        if let Some(left) = message.time_left() {
            self.0.put_u32(left.as_millis().try_into().unwrap_or(u32::MAX));
        }
        if let Some(payload) = &message.payload {
            self.put_long(payload);
        }
    }

    pub fn push_reply(&mut self, id: &MessageId, reply: &Reply) {
        self.begin(if reply.is_ok() { 0 } else { FAILED }, id);
        match reply {
            Ok(payload) => self.put_long(payload),
            Err(error) => self.put_long(&error.to_json()),
        }
    }

    fn begin(&mut self, flags: u8, id: &MessageId) {
        self.0[1] += 1;
        match id.as_uuid() {
            Some(uuid) => {
                self.0.put_u8(flags);
                self.0.put_slice(uuid.as_bytes());
            }
            None => {
                self.0.put_u8(flags | TEXT_ID);
                self.put_short(id.to_string().as_bytes());
            }
        }
    }

    fn put_short(&mut self, bytes: &[u8]) {
        self.0.put_u16(bytes.len() as u16);
        self.0.put_slice(bytes);
    }

    fn put_long(&mut self, bytes: &[u8]) {
        self.0.put_u32(bytes.len() as u32);
        self.0.put_slice(bytes);
    }
}

/// Refuses what the lengths of the format cannot hold, and the limits of a client do not cover.
pub(crate) fn check_lengths(message: &Envelope) -> Result<(), String> {
    let id = if message.id.as_uuid().is_some() { 0 } else { message.id.to_string().len() };
    let key = message.key.as_ref().map_or(0, Bytes::len);
    let names = [Some(&message.source), message.target.as_ref(), message.handler.as_ref()];
    let longest = names.into_iter().flatten().map(SmolStr::len).chain([id, key]).max();
    match longest.filter(|&longest| longest > u16::MAX.into()) {
        Some(longest) => {
            Err(format!("its id, key or a name has {longest} bytes; the limit is 65535"))
        }
        None => Ok(()),
    }
}

/// Why a batch does not decode.
type Flaw = &'static str;

/// The flaw of a batch with a version or a flag that only a later release knows.
pub(crate) const NEWER_FORMAT: Flaw = "its format is newer than this release";

/// Reads a batch. Every length is checked against what is there before anything is allocated.
struct Reader<'a> {
    whole: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn read_all<T>(
        whole: &'a Bytes,
        mut read: impl FnMut(&mut Self) -> Result<T, Flaw>,
    ) -> Result<Vec<T>, Flaw> {
        let mut reader = Self { whole, rest: whole };
        let [version, count] = reader.array()?;
        if LATER_VERSIONS.contains(&version) {
            return Err(NEWER_FORMAT);
        }
        if version != VERSION {
            return Err("it does not begin with a format version");
        }
        if !(1..=MAX_BATCH).contains(&count.into()) {
            return Err("it must hold 1 to 64 messages");
        }
        let mut items = Vec::with_capacity(count.into());
        for _ in 0..count {
            items.push(read(&mut reader)?);
        }
        if reader.rest.is_empty() { Ok(items) } else { Err("it goes on after its last message") }
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Flaw> {
        self.rest.split_off(..length).ok_or("it is cut short")
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Flaw> {
        self.take(N)?.try_into().map_err(|_| "it is cut short")
    }

    fn short(&mut self) -> Result<&'a [u8], Flaw> {
        let length = u16::from_be_bytes(self.array()?);
        self.take(length.into())
    }

    fn long(&mut self) -> Result<Option<&'a [u8]>, Flaw> {
        match u32::from_be_bytes(self.array()?) {
            NULL => Ok(None),
            length => self.take(length as usize).map(Some),
        }
    }

    fn body(&mut self) -> Result<Option<Bytes>, Flaw> {
        Ok(self.long()?.map(|body| self.whole.slice_ref(body)))
    }

    fn text(&mut self) -> Result<&'a str, Flaw> {
        text(self.short()?)
    }

    fn name_if(&mut self, is_there: bool) -> Result<Option<SmolStr>, Flaw> {
        is_there.then(|| self.text().map(SmolStr::new)).transpose()
    }

    fn flags_and_id(&mut self) -> Result<(u8, MessageId), Flaw> {
        let [flags] = self.array()?;
        if flags & RESERVED != 0 {
            return Err(NEWER_FORMAT);
        }
        if flags & TEXT_ID == 0 {
            Ok((flags, uuid::Uuid::from_bytes(self.array()?).into()))
        } else {
            Ok((flags, self.text()?.into()))
        }
    }

    fn headers(&mut self) -> Result<Headers, Flaw> {
        let count = u16::from_be_bytes(self.array()?);
        if usize::from(count) > Headers::MAX_COUNT {
            return Err("it has too many headers");
        }
        let mut headers = Headers::new();
        for _ in 0..count {
            headers.append(self.text()?, self.long()?);
        }
        Ok(headers)
    }
}

fn text(bytes: &[u8]) -> Result<&str, Flaw> {
    str::from_utf8(bytes).map_err(|_| "a name in it is not UTF-8")
}

/// `received` is the present and the batch's age, which give requests their deadlines.
pub(super) fn decode_messages(
    batch: Bytes,
    received: Option<(Instant, Duration)>,
) -> Result<Vec<Envelope>, String> {
    // Neighbours mostly have the same subject and source, which then need no second check.
    let mut last: Option<(Subject, SmolStr)> = None;
    let read = |reader: &mut Reader| {
        let (flags, id) = reader.flags_and_id()?;
        let has = |flag| flags & flag != 0;
        let timestamp = u64::from_be_bytes(reader.array()?);
        let names = (reader.short()?, reader.short()?);
        let (subject, source) = match &last {
            Some(same) if (same.0.as_bytes(), same.1.as_bytes()) == names => same.clone(),
            _ => {
                let subject =
                    Subject::new(text(names.0)?).map_err(|_| "its subject is not valid")?;
                last.insert((subject, text(names.1)?.into())).clone()
            }
        };
        let mut message = Envelope::received(id, subject, source, timestamp, None);
        if has(KEY) {
            message.key = Some(reader.whole.slice_ref(reader.short()?));
        }
        message.target = reader.name_if(has(TARGET))?;
        message.handler = reader.name_if(has(HANDLER))?;
        if has(HEADERS) {
            message.headers = reader.headers()?;
        }
        if has(TIMEOUT) {
            let timeout = Duration::from_millis(u32::from_be_bytes(reader.array()?).into());
            message.deadline = received.map(|(now, age)| now + timeout.saturating_sub(age));
        }
        if !has(TOMBSTONE) {
            message.payload = reader.body()?;
        }
        Ok(message)
    };
    Ok(Reader::read_all(&batch, read)?)
}

pub(crate) fn decode_replies(batch: &Bytes) -> Result<Vec<(MessageId, Reply)>, Flaw> {
    Reader::read_all(batch, |reader| {
        let (flags, id) = reader.flags_and_id()?;
        let body = reader.body()?.unwrap_or_default();
        Ok((id, if flags & FAILED == 0 { Ok(body) } else { Err(Error::from_json(&body)) }))
    })
}

#[cfg(test)]
#[path = "batch_tests.rs"]
mod tests;
