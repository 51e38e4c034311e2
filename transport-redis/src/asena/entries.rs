//! Reading the fleet's streams, and our private ones.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use postroad_compat::asena;
use postroad_core::{
    Envelope, MessageId, Pattern, Result, SmolStr,
    transport::{DeadLetter, Feed, Reply},
};

use super::codec::{self, LETTERS};
use crate::{
    clock::BrokerClock,
    connection::command,
    consumer::{Arrival, EntryFormat, LeasedStream, Origin},
    fleet::{
        ClaimIdle,
        entries::{self, ENTRIES_PER_READ, Message},
        letters::{self, ORIGIN_GROUP, ORIGIN_STREAM, note},
    },
    native::NativeEntries,
    script::Call,
    shared::Shared,
    wire::{Entry, Fields},
    writer::{Destination, Encoding},
};

/// The entries of the fleet's stream of events, and of its request streams.
pub(super) struct AsenaEntries {
    pub shared: Arc<Shared>,
    pub feed: Feed,
    pub patterns: Vec<Pattern>,
    pub reply_prefix: String,
    pub claim_idle: ClaimIdle,
}

#[async_trait]
impl EntryFormat for AsenaEntries {
    fn deliver(
        &self,
        stream: &Arc<LeasedStream>,
        arrivals: &mut dyn Iterator<Item = Arrival>,
        _: &BrokerClock,
    ) -> usize {
        let call_timeout = self.shared.identity.settings.call_timeout;
        let read = |entry: &Entry| match stream.source.topic {
            Some(_) => self.read_event(entry),
            None => codec::read_request(entry, &self.reply_prefix, call_timeout),
        };
        entries::deliver(stream, arrivals, &self.feed, read, |events| {
            self.feed.events().push(events)
        })
    }

    fn reply(&self, channel: SmolStr, id: &MessageId, reply: &Reply) -> (Destination, Encoding) {
        let command = command!("PUBLISH", &*channel, asena::write_reply(id, reply));
        (Destination::Channel(channel), command.into())
    }

    async fn dead_letter(&self, origin: Origin<'_>, letter: &DeadLetter) -> Result<Fields> {
        let stored = letters::stored_fields(&self.shared.servers, &origin).await?;
        let original = stored.unwrap_or_else(|| rewrite(&letter.envelope));
        Ok(letter_fields(original, &self.shared.identity.service, &origin, letter))
    }

    fn most_small_entries(&self) -> usize {
        ENTRIES_PER_READ
    }

    fn add_group_rules(&self, call: Call) -> Call {
        self.claim_idle.add_group_rules(call)
    }
}

impl AsenaEntries {
    fn read_event(&self, entry: &Entry) -> Result<Message, String> {
        match codec::read_event(entry) {
            Ok(event) => Ok(Message::Event(event)),
            // Asena allows subjects that we do not. Every service reads them, and most have no use for them.
            Err(_) if self.is_for_others(entry) => Ok(Message::ForOthers),
            Err(flaw) => Err(flaw),
        }
    }

    fn is_for_others(&self, entry: &Entry) -> bool {
        let segment = entry.text(codec::SUBJECT).and_then(|subject| subject.split('.').next());
        segment.is_some_and(|first| !self.patterns.iter().any(|pattern| pattern.reaches(first)))
    }
}

/// The entries of an inbox or a hand-over. They are native, but their dead letters go to the fleet.
pub(super) struct PrivateEntries {
    pub native: NativeEntries,
    pub service: SmolStr,
}

#[async_trait]
impl EntryFormat for PrivateEntries {
    fn deliver(
        &self,
        stream: &Arc<LeasedStream>,
        arrivals: &mut dyn Iterator<Item = Arrival>,
        clock: &BrokerClock,
    ) -> usize {
        self.native.deliver(stream, arrivals, clock)
    }

    fn reply(&self, address: SmolStr, id: &MessageId, reply: &Reply) -> (Destination, Encoding) {
        self.native.reply(address, id, reply)
    }

    async fn dead_letter(&self, origin: Origin<'_>, letter: &DeadLetter) -> Result<Fields> {
        Ok(letter_fields(rewrite(&letter.envelope), &self.service, &origin, letter))
    }
}

fn letter_fields(
    original: Fields,
    service: &str,
    origin: &Origin<'_>,
    letter: &DeadLetter,
) -> Fields {
    let mut fields = LETTERS.without_notes(original);
    fields.extend([note(ORIGIN_STREAM, origin.stream), note(ORIGIN_GROUP, service)]);
    fields.extend(LETTERS.notes(origin, letter));
    fields.extend(letters::error_notes(letter));
    fields
}

/// The fields for an event whose entry is gone, or was not in Asena's format.
fn rewrite(event: &Envelope) -> Fields {
    if event.is_undecodable() {
        return letters::raw_fields(event);
    }
    // Asena's payload may be any text, though we send only JSON. So it is put in afterwards.
    let mut bare = event.clone();
    bare.target = None;
    bare.payload = Some(Bytes::new());
    let Ok(mut fields) = codec::write_event(&bare, true) else { return letters::raw_fields(event) };
    for (name, value) in &mut fields {
        if name == codec::PAYLOAD.as_bytes() {
            *value = event.body().clone();
        }
    }
    fields
}
