//! Dead letters in a fleet's form: the entry's own fields, the fleet's notes on it, and our error.

use bytes::Bytes;
use postroad_core::{Envelope, Error, ErrorKind, Result, SmolStr, transport::DeadLetter};

use crate::{
    connection::{Purpose, Servers, command},
    consumer::Origin,
    wire::{self, Entry, EntryId, Fields},
};

pub(crate) const ORIGIN_STREAM: &str = "origin_stream";
pub(crate) const ORIGIN_GROUP: &str = "origin_group";
const ATTEMPTS: &str = "delivery_count";
const ERROR: &str = "error";
const HANDLER: &str = "handler";
/// A script takes only so many arguments.
const MOST_FIELDS: usize = 1000;

/// The names in which the systems' letters differ.
pub(crate) struct LetterFormat {
    pub system: &'static str,
    /// The field for the id of the original entry.
    pub original_id: &'static str,
    /// The field for the time at which it became a letter.
    pub failed_at: &'static str,
}

impl LetterFormat {
    /// The notes that the fleet's own letters have.
    pub fn notes(&self, origin: &Origin<'_>, letter: &DeadLetter) -> Fields {
        vec![
            note(self.original_id, origin.id),
            note(ATTEMPTS, letter.attempts),
            note(self.failed_at, letter.failed_at),
        ]
    }

    pub fn without_notes(&self, mut fields: Fields) -> Fields {
        let notes = [
            ORIGIN_STREAM,
            ORIGIN_GROUP,
            ATTEMPTS,
            ERROR,
            HANDLER,
            self.original_id,
            self.failed_at,
        ];
        fields.retain(|(name, _)| !notes.iter().any(|note| note.as_bytes() == name));
        fields
    }

    /// The entry that a letter was made from.
    pub fn original(&self, letter: &Entry) -> Entry {
        let id = letter.field(self.original_id).and_then(|id| EntryId::parse(id));
        Entry { id: id.unwrap_or(letter.id), fields: self.without_notes(letter.fields.clone()) }
    }

    /// Reads a letter. One whose message does not decode is still listed.
    pub fn read(&self, letter: &Entry, decode: impl Fn(&Entry) -> Option<Envelope>) -> DeadLetter {
        let entry = self.original(letter);
        let envelope = decode(&entry).unwrap_or_else(|| wire::undecodable(&entry, entry.id.into()));
        let error = match letter.text(ERROR) {
            Some(error) => error.into(),
            None => format!("{} does not record the error", self.system),
        };
        let mut read = DeadLetter::new(envelope, error);
        read.handler = letter.text(HANDLER).map(SmolStr::new);
        read.attempts = letter.number(ATTEMPTS).unwrap_or(0);
        read.failed_at = letter.number(self.failed_at).unwrap_or(letter.id.millis);
        read
    }
}

pub(crate) fn note(name: &str, value: impl ToString) -> (Vec<u8>, Bytes) {
    (name.into(), value.to_string().into())
}

/// The notes that only our letters have.
pub(crate) fn error_notes(letter: &DeadLetter) -> Fields {
    let mut notes = vec![note(ERROR, &letter.error)];
    notes.extend(letter.handler.as_ref().map(|handler| note(HANDLER, handler)));
    notes
}

/// Reads the entry again, so that its letter also keeps the fields that we do not know.
/// Returns `None` if it was trimmed, or has too many fields.
pub(crate) async fn stored_fields(
    servers: &Servers,
    origin: &Origin<'_>,
) -> Result<Option<Fields>> {
    let read = command!("XRANGE", origin.stream, origin.id, origin.id);
    let stored =
        wire::entries(servers.query_for(Purpose::Transfers, origin.stream, read).await?).pop();
    Ok(stored.map(|entry| entry.fields).filter(|fields| fields.len() <= MOST_FIELDS))
}

/// The fields for an event that cannot be written in the fleet's format.
pub(crate) fn raw_fields(event: &Envelope) -> Fields {
    vec![("bytes".into(), event.body().clone())]
}

/// The reason why the letter of a request is not replayed.
pub(crate) fn is_a_call() -> Error {
    Error::new(ErrorKind::Unsupported, "it is a call, whose caller has given up")
}
