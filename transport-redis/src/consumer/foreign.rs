//! Reading a peer's streams, in which one entry is one message: an event or a request.

use std::sync::Arc;

use postroad_core::{
    Envelope,
    transport::{Delivery, Lane, Receipt, Room},
};
use tokio::time::Instant;

use super::{
    holding::{Held, Holding},
    site::Site,
    unpack::{Arrival, DELIVERIES_AT_ONCE},
};
use crate::{
    dialect::{self, Message, Peer},
    names::Family,
    wire::{self, Entry},
};

/// How much of a BunSane inbox is taken in hand for full lanes, to reach what is behind it.
const OVERFLOW: Room = Room { messages: 2048, bytes: 8 << 20 };

/// How much to read of an inbox that holds both events and requests.
pub(super) fn room_in_mixed(site: &Site, holding: &Holding) -> Option<Room> {
    let (events, routes) = (site.feed.events().room(), &holding.source.request_lanes);
    let rooms = || routes.iter().map(Lane::room);
    let least = events.and_then(|room| rooms().try_fold(room, |a, b| Some(a.min(b?))));
    let waits_for_events = !holding.source.patterns.is_empty();
    let by_messages = |room: &Room| room.messages;
    let most =
        rooms().chain([events.filter(|_| waits_for_events)]).flatten().max_by_key(by_messages);
    // A lane with one slot, as that of events is in an app with only requests, must not set the pace.
    let overflow = most.and_then(|most| Some(OVERFLOW.less(holding.load())?.min(most)));
    least.into_iter().chain(overflow).max_by_key(by_messages)
}

/// Hands the entries to their lanes. Returns how many there were.
pub(super) fn unpack(
    site: &Site,
    peer: &dyn Peer,
    holding: &Arc<Holding>,
    arrivals: impl Iterator<Item = Arrival>,
) -> usize {
    let (family, service) = (&holding.source.family, &site.hub.identity.service);
    let (mut events, mut total) = (Vec::new(), 0);
    for Arrival { entry, takeovers, record } in arrivals {
        // An entry that was handed back as a copy carries what was known of the original.
        let record =
            record.or_else(|| serde_json::from_slice(entry.field("postroad_record")?).ok());
        let takeovers = takeovers.saturating_add(entry.number("postroad_takeovers").unwrap_or(0));
        total += 1;
        let read = peer.read(&entry, family.is_none());
        let mut held = Held::new(&entry, 1, record);
        if let Ok(Message::Request(request, Some(address))) = &read {
            held.calls = Some(Box::new((address.clone(), vec![request.id.clone()])));
        }
        let (is_open, progress) = (held.open > 0, held.record.progress.get(&0).cloned());
        let Some(tag) = holding.hold(held).filter(|_| is_open) else { continue };
        let receipt = Receipt::new(Arc::clone(holding) as _, tag);
        let deliver = |message: Envelope, receipt| {
            let mut delivery = Delivery::new(message, receipt);
            (delivery.takeovers, delivery.progress) = (takeovers, progress.map(Box::new));
            delivery
        };
        match read {
            Ok(Message::Event(mut event)) => {
                event.target = (*family != Some(Family::Fleet)).then(|| service.clone());
                events.push(deliver(event, receipt));
            }
            Ok(Message::Request(request, _)) => match site.feed.requests(&request.subject) {
                Some(lane) => lane.push(vec![deliver(request, receipt)]),
                None if request.deadline.is_some_and(|at| at <= Instant::now()) => receipt.done(),
                None => receipt.reply(Err(dialect::no_handler(&request.subject, service))),
            },
            Err(_) if is_for_others(holding, &entry) => receipt.done(),
            Err(flaw) => {
                let mut delivery = deliver(wire::undecodable(&entry, entry.id.into()), receipt);
                delivery.defect = Some(flaw.into());
                events.push(delivery);
            }
        }
        if events.len() >= DELIVERIES_AT_ONCE {
            site.feed.events().push(std::mem::take(&mut events));
        }
    }
    site.feed.events().push(events);
    total
}

/// Asena allows subjects that we do not. Every service reads them, and most have no use for them.
fn is_for_others(holding: &Holding, entry: &Entry) -> bool {
    let segment = entry.text("p").and_then(|subject| subject.split('.').next());
    let is_wanted = |segment| holding.source.patterns.iter().any(|own| own.reaches(segment));
    holding.source.family == Some(Family::Fleet) && segment.is_some_and(|first| !is_wanted(first))
}
