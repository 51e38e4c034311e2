//! What stream entries hold. `docs/redis-format.md` is the specification.

mod batch;
mod entry;

use std::time::Duration;

use bytes::Bytes;
use postroad_core::{Envelope, MessageId, SmolStr, Subject, transport::DeadLetter};
use tokio::time::Instant;

pub(crate) use batch::{Batch, MAX_BATCH, NEWER_FORMAT, check_lengths, decode_replies};
pub(crate) use entry::{Entry, EntryId, Fields, entries, streams};

/// The field that holds a batch.
pub(crate) const BATCH: &str = "postroad";
/// On requests, the replica whose reply stream the answers go to.
pub(crate) const REPLY_TO: &str = "reply";
/// On requests, when the caller wrote them, by its estimate of the broker's clock.
pub(crate) const SENT_AT: &str = "sent";

/// The events of an entry. `stream` makes the id of one that has none.
pub(crate) fn decode_events(entry: &Entry, stream: &str) -> Result<Vec<Envelope>, String> {
    match entry.field(BATCH) {
        Some(batch) => batch::decode_messages(batch.clone(), None),
        None => decode_plain(entry, stream).map(|event| vec![event]),
    }
}

/// The requests of an entry, and the replica to answer. `broker_now` is in Unix milliseconds.
pub(crate) fn decode_requests(
    entry: &Entry,
    broker_now: Option<u64>,
) -> Result<(Vec<Envelope>, SmolStr), String> {
    /// The caller's estimate counts only where it shows that the write was held up on its way.
    const ESTIMATE_ERROR_MILLIS: u64 = 1000;

    // An id is all that a request may say, so a reply can go to no key outside the namespace.
    let is_replica = |text: &&str| text.len() == 16 && text.bytes().all(|b| b.is_ascii_hexdigit());
    let reply_to = entry.text(REPLY_TO).filter(is_replica);
    let batch = entry.field(BATCH).ok_or("it has no postroad field")?;
    let sent = entry.number::<u64>(SENT_AT).map(|sent| sent.saturating_add(ESTIMATE_ERROR_MILLIS));
    let written = sent.map_or(entry.id.millis, |sent| sent.min(entry.id.millis));
    let age = Duration::from_millis(broker_now.map_or(0, |now| now.saturating_sub(written)));
    // The batch comes first, since a newer format may have another kind of reply address.
    let requests = batch::decode_messages(batch.clone(), Some((Instant::now(), age)));
    match (requests, reply_to) {
        (Ok(requests), Some(reply_to)) => Ok((requests, reply_to.into())),
        (Err(flaw), reply_to) if reply_to.is_some() || flaw == NEWER_FORMAT => Err(flaw),
        _ => Err("its reply field is no replica id".into()),
    }
}

/// An entry as a person or another language writes it: `subject`, `data`, and optional fields.
fn decode_plain(entry: &Entry, stream: &str) -> Result<Envelope, String> {
    let subject = entry.text("subject").ok_or("it has neither a postroad nor a subject field")?;
    let subject = Subject::new(subject).map_err(|error| error.message().to_owned())?;
    let id = entry.text("id").filter(|id| !id.is_empty());
    let id = id.map_or_else(|| entry.message_id(stream), MessageId::from);
    let source = entry.text("source").unwrap_or_default().into();
    let payload = entry.field("data").cloned().unwrap_or_default();
    let mut event = Envelope::received(id, subject, source, entry.id.millis, Some(payload));
    event.key = entry.field("key").cloned();
    check_lengths(&event)?;
    Ok(event)
}

/// Stands in for an entry that does not decode, with its bytes as the payload.
pub(crate) fn undecodable(entry: &Entry, id: MessageId) -> Envelope {
    let bytes = match &entry.fields[..] {
        [(_, only)] => only.clone(),
        fields => {
            let lines = fields.iter().flat_map(|(name, value)| [name, &b"="[..], value, b"\n"]);
            lines.collect::<Vec<_>>().concat().into()
        }
    };
    Envelope::undecodable(id, bytes)
}

/// The fields of a dead letter's entry.
pub(crate) fn encode_dead_letter(letter: &DeadLetter) -> Fields {
    let mut batch = Batch::default();
    batch.push_message(&letter.envelope);
    let text = |text: &str| text.as_bytes().to_vec();
    let fields = [
        ("subject", text(&letter.envelope.subject)),
        ("handler", text(letter.handler.as_deref().unwrap_or_default())),
        ("error", text(&letter.error)),
        ("attempts", text(&letter.attempts.to_string())),
        ("failed_at", text(&letter.failed_at.to_string())),
        (BATCH, batch.bytes().to_vec()),
    ];
    fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// A letter that was damaged is still listed, so that it can be seen and purged.
pub(crate) fn decode_dead_letter(entry: &Entry, stream: &str) -> DeadLetter {
    let batch = entry.field(BATCH).cloned().unwrap_or_else(Bytes::new);
    let event = batch::decode_messages(batch, None).ok().and_then(|mut events| events.pop());
    let event = event.unwrap_or_else(|| undecodable(entry, entry.message_id(stream)));
    let mut letter = DeadLetter::new(event, entry.text("error").unwrap_or_default());
    letter.handler = entry.text("handler").filter(|name| !name.is_empty()).map(SmolStr::new);
    letter.attempts = entry.number("attempts").unwrap_or(0);
    letter.failed_at = entry.number("failed_at").unwrap_or(entry.id.millis);
    letter
}
