//! BunSane's entries. Each has one field, `data`, which holds a JSON object.

use bytes::Bytes;
use postroad_compat::bunsane::{Decoded, Format};
use postroad_core::{Envelope, Error, ErrorKind, MessageId, Result, transport::Reply};
use redis::Cmd;

use super::keys::REPLY_PREFIX;
use crate::{
    connection::command,
    fleet::{
        entries::{Message, checked_address},
        letters::{self, LetterFormat},
    },
    wire::{Entry, EntryId, Fields},
};

const DATA: &str = "data";
/// The UUID of a Postroad caller begins with this. Such a caller trims its own reply stream.
const OWN_CALLER: &str = "7057e0ad";
/// A BunSane caller never trims, so responders do. It reads slowly, and we may answer in bursts.
const MOST_REPLIES: u32 = 10_000;

pub(super) const LETTERS: LetterFormat =
    LetterFormat { system: "BunSane", original_id: "original_id", failed_at: "moved_at" };

pub(crate) struct Codec {
    format: Format,
    /// The stream where this process's replies come.
    pub reply_address: String,
}

impl Codec {
    pub fn new(secret: Option<&[u8]>) -> Self {
        let random = uuid::Uuid::new_v4().to_string();
        let reply_address = [REPLY_PREFIX, OWN_CALLER, &random[OWN_CALLER.len()..]].concat();
        Self { format: Format::new(secret), reply_address }
    }

    /// Without `keeps_id`, receivers know the event by the id of its entry.
    pub fn write_event(&self, event: &Envelope, keeps_id: bool) -> Result<Fields> {
        Ok(vec![(DATA.into(), self.format.write_event(event, keeps_id)?.into())])
    }

    pub fn write_request(&self, request: &Envelope) -> Result<Fields> {
        Ok(vec![(DATA.into(), self.format.write_request(request, &self.reply_address)?.into())])
    }

    /// The command with which `app` answers a call.
    pub fn write_reply(&self, app: &str, address: &str, id: &MessageId, reply: &Reply) -> Cmd {
        let mut command = command!("XADD", address);
        if !address[REPLY_PREFIX.len()..].starts_with(OWN_CALLER) {
            command.arg("MAXLEN").arg("~").arg(MOST_REPLIES);
        }
        command.arg("*").arg(DATA).arg(self.format.write_reply(app, id, reply));
        command
    }

    pub fn read(&self, entry: &Entry) -> Result<Message, String> {
        let data = entry.field(DATA).ok_or("it has no data field")?;
        match self.format.read(data, || first_id(entry).into(), entry.id.millis)? {
            Decoded::Event(event) => Ok(Message::Event(event)),
            Decoded::Request { request, reply_to } => {
                Ok(Message::Request(request, Some(checked_address(&reply_to, REPLY_PREFIX)?)))
            }
        }
    }

    pub fn read_reply(&self, entry: &Entry) -> Result<(MessageId, Reply), String> {
        self.format.read_reply(entry.field(DATA).unwrap_or(&Bytes::new()))
    }

    /// Refuses the replay of a dead letter's entry that must not be written again as an event.
    pub fn check_replay(&self, entry: &Entry) -> Result<()> {
        let Some(data) = entry.field(DATA) else { return Ok(()) };
        if Format::is_request(data) {
            return Err(letters::is_a_call());
        }
        // The app would drop an unsigned replay, and its letter would be gone.
        if Format::is_signed(data) && !self.format.signs() {
            let why = "it is signed, so its replay must be too: set BUNSANE_RPC_SECRET";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        Ok(())
    }
}

/// The id that the entry had before a replica handed it back as a copy.
fn first_id(entry: &Entry) -> EntryId {
    entry.field("postroad_id").and_then(|id| EntryId::parse(id)).unwrap_or(entry.id)
}
