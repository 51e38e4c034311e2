//! Turning entries into deliveries.

use std::sync::Arc;

use postroad_core::{
    Bytes, Envelope, SmolStr,
    transport::{Delivery, Receipt},
};

use super::{
    foreign,
    holding::{Held, Holding, Record},
    site::Site,
};
use crate::{
    names::Family,
    wire::{self, Entry},
};

/// Small enough to stay in the cache while the engine works through it.
pub(super) const DELIVERIES_AT_ONCE: usize = 128;

/// An entry, and what is known of its earlier deliveries.
pub(super) struct Arrival {
    pub entry: Entry,
    pub takeovers: u32,
    pub record: Option<Record>,
}

impl Arrival {
    pub fn fresh(entry: Entry) -> Self {
        Self { entry, takeovers: 0, record: None }
    }
}

/// Hands the entries' unfinished messages to the engine. Returns how many messages they held.
pub(super) fn unpack(
    site: &Site,
    holding: &Arc<Holding>,
    arrivals: impl Iterator<Item = Arrival>,
) -> usize {
    if let Some(peer) = site.hub.peer_of(&holding.source.keys) {
        return foreign::unpack(site, peer, holding, arrivals);
    }
    let (mut deliveries, mut total) = (Vec::new(), 0);
    for Arrival { entry, takeovers, record } in arrivals {
        let (messages, reply_to) = match decode(site, holding, &entry) {
            Ok(decoded) => decoded,
            Err(flaw) => {
                total += 1;
                // It keeps its place among the events.
                holding.lane.push(std::mem::take(&mut deliveries));
                push_unreadable(site, holding, Arrival { entry, takeovers, record }, flaw);
                continue;
            }
        };
        total += messages.len();
        let mut held = Held::new(&entry, messages.len(), record);
        let mut progress = held.record.progress.clone();
        let settled = Record { done: held.record.done, ..Record::default() };
        let is_open = |position| settled.is_open(position);
        let ids = || messages.iter().map(|request| request.id.clone()).collect();
        held.calls = reply_to.map(|replica| Box::new((replica, ids())));
        let Some(first_tag) = holding.hold(held) else { continue };
        deliveries.reserve(messages.len());
        for (position, message) in messages.into_iter().enumerate().filter(|(at, _)| is_open(*at)) {
            let receipt = Receipt::new(Arc::clone(holding) as _, first_tag + position as u64);
            let mut delivery = Delivery::new(message, receipt);
            delivery.takeovers = takeovers;
            delivery.progress = progress.remove(&(position as u8)).map(Box::new);
            deliveries.push(delivery);
        }
        if deliveries.len() >= DELIVERIES_AT_ONCE {
            holding.lane.push(std::mem::take(&mut deliveries));
        }
    }
    holding.lane.push(deliveries);
    total
}

/// Delivers a stand-in for an entry that is damaged, or that only a later release can read.
fn push_unreadable(site: &Site, holding: &Arc<Holding>, arrival: Arrival, flaw: String) {
    let Arrival { entry, takeovers, record } = arrival;
    let is_newer = flaw == wire::NEWER_FORMAT;
    // A newer replica's record is about messages that this one cannot tell apart.
    let held = Held::new(&entry, 1, if is_newer { None } else { record });
    let is_open = held.open > 0;
    let Some(tag) = holding.hold(held) else { return };
    if !is_open {
        return;
    }
    let mut stand_in = wire::undecodable(&entry, entry.message_id(&holding.key));
    if is_newer && !holding.source.stream_keys().contains(&&*holding.key) {
        // In a shard it has keys, and any later event may share one.
        stand_in.key = Some(Bytes::new());
    }
    let mut delivery = Delivery::new(stand_in, Receipt::new(Arc::clone(holding) as _, tag));
    (delivery.takeovers, delivery.newer_format) = (takeovers, is_newer);
    if !is_newer {
        delivery.defect = Some(flaw.into());
    }
    site.feed.events().push(vec![delivery]);
}

/// The entry's messages, and for requests the replica to answer.
fn decode(
    site: &Site,
    holding: &Holding,
    entry: &Entry,
) -> Result<(Vec<Envelope>, Option<SmolStr>), String> {
    let Some(family) = &holding.source.family else {
        let (requests, reply_to) = wire::decode_requests(entry, site.clock.now())?;
        return Ok((requests, Some(reply_to)));
    };
    let mut events = wire::decode_events(entry, &holding.key)?;
    match family {
        // A foreign producer's entry does not say so itself.
        Family::Inbox(service) => {
            events.iter_mut().for_each(|event| event.target = Some(service.clone()))
        }
        Family::Segment(segment) => {
            // It would reach only some of its subscribers, and the others would never know.
            if let Some(misplaced) =
                events.iter().find(|event| event.subject.first_segment() != segment)
            {
                return Err(format!(
                    "{} does not belong in the stream of {segment}",
                    misplaced.subject
                ));
            }
        }
        Family::HandOver(..) | Family::Fleet => {}
    }
    Ok((events, None))
}
