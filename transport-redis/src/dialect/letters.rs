//! Dead letters in the peers' form: the entry's own fields, their notes on it, and our error.

use bytes::Bytes;
use postroad_core::{Envelope, Error, ErrorKind, Result, SmolStr, transport::DeadLetter};

use super::{Fields, Message, Peer, System};
use crate::{
    connection::{Purpose, command},
    hub::Hub,
    wire::{self, Entry, EntryId},
};

pub(crate) const ORIGIN_STREAM: &str = "origin_stream";
pub(crate) const ORIGIN_GROUP: &str = "origin_group";
const ATTEMPTS: &str = "delivery_count";
const ERROR: &str = "error";
const HANDLER: &str = "handler";
/// A script takes only so many arguments.
const MOST_FIELDS: usize = 1000;

impl System {
    /// The fields for the original's id, and for the time of the move.
    fn notes(self) -> [&'static str; 2] {
        match self {
            Self::BunSane => ["original_id", "moved_at"],
            Self::Asena => ["origin_id", "dlq_ts"],
        }
    }

    fn is_note(self, name: &[u8]) -> bool {
        let shared = [ORIGIN_STREAM, ORIGIN_GROUP, ATTEMPTS, ERROR, HANDLER];
        shared.iter().chain(&self.notes()).any(|note| note.as_bytes() == name)
    }
}

pub(super) fn is_a_call() -> Error {
    Error::new(ErrorKind::Unsupported, "it is a call, whose caller has given up")
}

/// Where an event was read.
pub(crate) struct Origin<'a> {
    pub stream: &'a str,
    pub id: EntryId,
    /// Whether its entry is in the peers' format, and not in the native one.
    pub is_foreign: bool,
}

/// The fields of a letter. The entry is read again, so that what we do not know of it stays too.
pub(crate) async fn write(
    hub: &Hub,
    (system, peer): (System, &dyn Peer),
    origin: Origin<'_>,
    letter: &DeadLetter,
) -> Result<Fields> {
    let mut stored = None;
    if origin.is_foreign {
        let read = command!("XRANGE", origin.stream, origin.id, origin.id);
        stored =
            wire::entries(hub.servers.query_for(Purpose::Transfers, origin.stream, read).await?)
                .pop();
    }
    let mut original = match stored.filter(|entry| entry.fields.len() <= MOST_FIELDS) {
        Some(entry) => entry.fields,
        None => rewrite(hub, system, peer, &letter.envelope),
    };
    original.retain(|(name, _)| !system.is_note(name));

    let note = |name: &str, value: &dyn ToString| (name.into(), Bytes::from(value.to_string()));
    let [id, time] = system.notes();
    let notes =
        [note(id, &origin.id), note(ATTEMPTS, &letter.attempts), note(time, &letter.failed_at)];
    let mut fields = match system {
        System::BunSane => [&notes[..], &original].concat(),
        System::Asena => {
            let place =
                [note(ORIGIN_STREAM, &origin.stream), note(ORIGIN_GROUP, &hub.identity.service)];
            [&original[..], &place, &notes].concat()
        }
    };
    fields.push(note(ERROR, &letter.error));
    fields.extend(letter.handler.as_ref().map(|handler| note(HANDLER, handler)));
    Ok(fields)
}

/// For an event whose entry was trimmed, or was never the peers'.
fn rewrite(hub: &Hub, system: System, peer: &dyn Peer, event: &Envelope) -> Fields {
    let mut bare = event.clone();
    bare.target = (system == System::BunSane).then(|| hub.identity.service.clone());
    match system {
        // Written as a message, bytes that failed the check of their signature would get a good one.
        _ if event.is_undecodable() => None,
        System::BunSane => peer.write_event(&bare, true).ok(),
        // Asena's payload may be any text, though we send only JSON.
        System::Asena => {
            bare.payload = Some(Bytes::new());
            let fields = peer.write_event(&bare, true);
            let with_payload = |(name, value): (Vec<u8>, Bytes)| match &name[..] {
                b"d" => (name, event.body().clone()),
                _ => (name, value),
            };
            fields.ok().map(|fields| fields.into_iter().map(with_payload).collect())
        }
    }
    .unwrap_or_else(|| vec![("bytes".into(), event.body().clone())])
}

/// The entry that a letter was made from.
pub(crate) fn original(system: System, letter: &Entry) -> Entry {
    let id = letter.field(system.notes()[0]).and_then(|id| EntryId::parse(id));
    let fields = letter.fields.iter().filter(|(name, _)| !system.is_note(name));
    Entry { id: id.unwrap_or(letter.id), fields: fields.cloned().collect() }
}

/// The letter, if it is one of `service`. One that does not decode is still listed.
pub(crate) fn read(
    (system, peer): (System, &dyn Peer),
    letter: &Entry,
    service: &str,
) -> Option<DeadLetter> {
    if system == System::Asena && letter.text(ORIGIN_GROUP) != Some(service) {
        return None;
    }
    let entry = original(system, letter);
    let envelope = match peer.read(&entry, false) {
        Ok(Message::Event(message) | Message::Request(message, _)) => message,
        Err(_) => wire::undecodable(&entry, entry.id.into()),
    };
    let unrecorded = || format!("{system:?} does not record the error");
    let error = letter.text(ERROR).map_or_else(unrecorded, String::from);
    let mut read = DeadLetter::new(envelope, error);
    read.handler = letter.text(HANDLER).map(SmolStr::new);
    read.attempts = letter.number(ATTEMPTS).unwrap_or(0);
    read.failed_at = letter.number(system.notes()[1]).unwrap_or(letter.id.millis);
    Some(read)
}
