//! Reading an app's inbox, our hand-overs, and the calls that we moved ahead.

use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::{
    Envelope, MessageId, Result, SmolStr,
    transport::{DeadLetter, Feed, Lane, Reply, Room},
};
use tokio::sync::watch;

use super::{
    codec::{Codec, LETTERS},
    in_order::InOrder,
};
use crate::{
    clock::BrokerClock,
    consumer::{Arrival, EntryFormat, LeasedStream, Origin},
    fleet::{
        ClaimIdle,
        entries::{self, ENTRIES_PER_READ, Message},
        letters,
    },
    script::Call,
    shared::Shared,
    wire::{Entry, Fields},
    writer::{Destination, Encoding},
};

/// How much of an inbox is read for lanes that are full, to reach the messages behind it.
const OVERFLOW: Room = Room { messages: 2048, bytes: 8 << 20 };

#[derive(Clone)]
pub(super) struct BunSaneEntries {
    pub shared: Arc<Shared>,
    pub codec: Arc<Codec>,
    pub feed: Feed,
    /// If events are handled one at a time, they go here and not to their lane.
    pub in_order: Option<InOrder>,
    /// It is `None` for the streams of our own, which have only our replicas in their groups.
    pub inbox: Option<Inbox>,
}

#[derive(Clone)]
pub(super) struct Inbox {
    pub claim_idle: ClaimIdle,
    pub request_lanes: Vec<Lane>,
    pub has_event_handlers: bool,
    /// Tells the mover of calls whether the inbox waits for room.
    pub is_waiting: watch::Sender<bool>,
}

#[async_trait]
impl EntryFormat for BunSaneEntries {
    fn deliver(
        &self,
        stream: &Arc<LeasedStream>,
        arrivals: &mut dyn Iterator<Item = Arrival>,
        _: &BrokerClock,
    ) -> usize {
        let read = |entry: &Entry| {
            let mut message = self.codec.read(entry)?;
            if let Message::Event(event) = &mut message {
                event.target = Some(self.shared.identity.service.clone());
            }
            Ok(message)
        };
        let push_events = |events| match &self.in_order {
            Some(in_order) => in_order.push(events),
            None => self.feed.events().push(events),
        };
        entries::deliver(
            stream,
            arrivals.map(with_history_of_original),
            &self.feed,
            read,
            push_events,
        )
    }

    fn reply(&self, address: SmolStr, id: &MessageId, reply: &Reply) -> (Destination, Encoding) {
        let command = self.codec.write_reply(&self.shared.identity.service, &address, id, reply);
        (Destination::Replies(address), command.into())
    }

    async fn dead_letter(&self, origin: Origin<'_>, letter: &DeadLetter) -> Result<Fields> {
        let stored = letters::stored_fields(&self.shared.servers, &origin).await?;
        let original = stored.unwrap_or_else(|| self.rewrite(&letter.envelope));
        let notes = LETTERS.notes(&origin, letter);
        Ok([notes, LETTERS.without_notes(original), letters::error_notes(letter)].concat())
    }

    fn room(&self, stream: &LeasedStream, events_room: Option<Room>) -> Option<Room> {
        let room = match &self.inbox {
            Some(inbox) if !inbox.request_lanes.is_empty() => inbox.room(stream, events_room),
            _ => events_room,
        };
        let Some(in_order) = &self.in_order else { return room };
        // No events are read just to reach the calls behind them, since those are moved ahead.
        let room = events_room.and(room.zip(in_order.room())).map(|(room, own)| room.min(own));
        if let Some(Inbox { is_waiting, .. }) = &self.inbox {
            let waits = room.is_none();
            is_waiting.send_if_modified(|waited| std::mem::replace(waited, waits) != waits);
        }
        room
    }

    fn keeps_order(&self) -> bool {
        self.in_order.is_some()
    }

    fn most_small_entries(&self) -> usize {
        ENTRIES_PER_READ
    }

    fn add_group_rules(&self, call: Call) -> Call {
        match &self.inbox {
            Some(inbox) => inbox.claim_idle.add_group_rules(call),
            None => call,
        }
    }
}

impl BunSaneEntries {
    /// The fields for an event whose entry is gone.
    fn rewrite(&self, event: &Envelope) -> Fields {
        // Bytes that failed the check of their signature must not be given a good one.
        if event.is_undecodable() {
            return letters::raw_fields(event);
        }
        let mut addressed = event.clone();
        addressed.target = Some(self.shared.identity.service.clone());
        self.codec.write_event(&addressed, true).unwrap_or_else(|_| letters::raw_fields(event))
    }
}

impl Inbox {
    /// The next entry may be for any lane. So the room is what every lane has. If that is less than
    /// some lane has, we read for that lane, as long as the others overflow by only so much.
    fn room(&self, stream: &LeasedStream, events_room: Option<Room>) -> Option<Room> {
        let mut in_all = events_room;
        // An app with no event handlers does not wait for events, so their room is no reason to read.
        let mut in_emptiest = if self.has_event_handlers { events_room } else { None };
        for room in self.request_lanes.iter().map(Lane::room) {
            in_all = in_all.zip(room).map(|(least, room)| least.min(room));
            in_emptiest = larger(in_emptiest, room);
        }
        let overflow = OVERFLOW.less(stream.pending.size());
        larger(in_all, in_emptiest.zip(overflow).map(|(room, overflow)| room.min(overflow)))
    }
}

fn larger(one: Option<Room>, other: Option<Room>) -> Option<Room> {
    one.into_iter().chain(other).max_by_key(|room| room.messages)
}

/// An entry that was handed back as a copy carries what was known of the original.
fn with_history_of_original(mut arrival: Arrival) -> Arrival {
    if arrival.record.is_none()
        && let Some(json) = arrival.entry.field("postroad_record")
    {
        arrival.record = serde_json::from_slice(json).ok();
    }
    let earlier = arrival.entry.number("postroad_takeovers").unwrap_or(0);
    arrival.takeovers = arrival.takeovers.saturating_add(earlier);
    arrival
}
