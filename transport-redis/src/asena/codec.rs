//! Asena's entries, which have a field for each part of the envelope.

use std::time::Duration;

use bytes::Bytes;
use postroad_compat::asena;
use postroad_core::{Envelope, MessageId, Result};

use crate::{
    fleet::{
        entries::{Message, checked_address},
        letters::LetterFormat,
    },
    wire::{Entry, Fields},
};

pub(super) const SUBJECT: &str = "p";
pub(super) const PAYLOAD: &str = "d";
pub(super) const REPLY_TO: &str = "r";
/// The field for an id that the sender chose. Asena has it only on Kafka, and ignores it here.
const OWN_ID: &str = "mid";

pub(super) const LETTERS: LetterFormat =
    LetterFormat { system: "Asena", original_id: "origin_id", failed_at: "dlq_ts" };

/// Without `keeps_id`, receivers know the event by the id of its entry.
pub(super) fn write_event(event: &Envelope, keeps_id: bool) -> Result<Fields> {
    let mut fields = write(event, None)?;
    if keeps_id {
        fields.push((OWN_ID.into(), event.id.to_string().into()));
    }
    Ok(fields)
}

pub(super) fn write_request(request: &Envelope, reply_channel: &str) -> Result<Fields> {
    write(request, Some(reply_channel))
}

fn write(message: &Envelope, reply_to: Option<&str>) -> Result<Fields> {
    let asena::Encoded { payload, fields } = asena::write(message, reply_to)?;
    let mut fields: Fields =
        fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    fields.insert(1, (PAYLOAD.into(), Bytes::copy_from_slice(payload.as_bytes())));
    Ok(fields)
}

pub(crate) fn read_event(entry: &Entry) -> Result<Envelope, String> {
    let id = entry.text(OWN_ID).map_or_else(|| entry.id.into(), MessageId::from);
    asena::read(|name| entry.text(name), id, entry.id.millis, entry.field(PAYLOAD).cloned())
}

/// A request that gives no timeout gets `call_timeout`. Its reply channel must begin with `reply_prefix`.
pub(crate) fn read_request(
    entry: &Entry,
    reply_prefix: &str,
    call_timeout: Duration,
) -> Result<Message, String> {
    let mut request = read_event(entry)?;
    asena::read_call(|name| entry.text(name), call_timeout, &mut request);
    let channel = match entry.text(REPLY_TO) {
        None | Some("") => None,
        Some(channel) => Some(checked_address(channel, reply_prefix)?),
    };
    Ok(Message::Request(request, channel))
}
