//! Asena's entries: a field for each part of the envelope. Replies are published, not stored.

use std::time::Duration;

use bytes::Bytes;
use postroad_compat::asena;
use postroad_core::{
    Envelope, Error, MessageId, Result,
    transport::{Identity, Reply},
};
use redis::Cmd;

use super::{Fields, Message, Peer, checked_address};
use crate::{connection::command, wire::Entry};

/// Holds an id that the sender chose. Asena has it only on Kafka, and ignores it here.
const OWN_ID: &str = "mid";

pub(super) struct Asena {
    reply_prefix: String,
    reply_address: String,
    call_timeout: Duration,
}

impl Asena {
    pub fn new(identity: &Identity, prefix: &str) -> Self {
        let reply_prefix = format!("{prefix}:reply:");
        let reply_address = format!("{reply_prefix}{}", uuid::Uuid::new_v4());
        Self { reply_prefix, reply_address, call_timeout: identity.settings.call_timeout }
    }
}

fn fields(message: &Envelope, reply_to: Option<&str>) -> Result<Fields> {
    let asena::Encoded { payload, fields } = asena::write(message, reply_to)?;
    let mut fields: Fields =
        fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    fields.insert(1, ("d".into(), Bytes::copy_from_slice(payload.as_bytes())));
    Ok(fields)
}

impl Peer for Asena {
    fn write_event(&self, event: &Envelope, keeps_id: bool) -> Result<Fields> {
        let mut fields = fields(event, None)?;
        fields.extend(keeps_id.then(|| (OWN_ID.into(), event.id.to_string().into())));
        Ok(fields)
    }

    fn write_request(&self, request: &Envelope) -> Result<Fields> {
        fields(request, Some(&self.reply_address))
    }

    fn write_reply(&self, address: &str, id: &MessageId, reply: &Reply) -> Cmd {
        command!("PUBLISH", address, asena::write_reply(id, reply))
    }

    fn read(&self, entry: &Entry, is_request: bool) -> Result<Message, String> {
        let field = |name: &str| entry.text(name);
        let id = field(OWN_ID).map_or_else(|| entry.id.into(), MessageId::from);
        let mut message = asena::read(field, id, entry.id.millis, entry.field("d").cloned())?;
        if !is_request {
            return Ok(Message::Event(message));
        }
        asena::read_call(field, self.call_timeout, &mut message);
        let address = field("r").filter(|address| !address.is_empty());
        let address = address.map(|address| checked_address(address, &self.reply_prefix));
        Ok(Message::Request(message, address.transpose()?))
    }

    fn read_reply(&self, body: &Bytes) -> Result<(MessageId, Reply), String> {
        asena::read_reply(body)
    }

    fn reply_address(&self) -> &str {
        &self.reply_address
    }

    fn replay_fault(&self, entry: &Entry) -> Option<Error> {
        entry.field("r").map(|_| super::letters::is_a_call())
    }
}
