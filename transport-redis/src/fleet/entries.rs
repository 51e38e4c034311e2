//! Writing and reading entries that hold one message each: an event or a request.

use std::sync::Arc;

use postroad_compat::bunsane::no_handler;
use postroad_core::{
    Envelope, MessageId, SmolStr,
    transport::{Delivery, Feed, PendingCalls, Reply},
};
use redis::Cmd;
use tokio::time::Instant;

use crate::{
    consumer::{Arrival, Callers, DELIVERIES_AT_ONCE, LeasedStream, PendingEntry},
    wire::{self, Entry, Fields},
    writer::Encoding,
};

/// The most entries that one read takes of a backlog. They take longer to parse than native ones,
/// and gain from larger reads.
pub(crate) const ENTRIES_PER_READ: usize = 128;

/// The message in an entry.
pub(crate) enum Message {
    Event(Envelope),
    /// A request, and where its reply goes, if anywhere.
    Request(Envelope, Option<SmolStr>),
    /// It cannot be read, but is plainly for other services.
    ForOthers,
}

impl Message {
    pub fn into_envelope(self) -> Option<Envelope> {
        match self {
            Self::Event(message) | Self::Request(message, _) => Some(message),
            Self::ForOthers => None,
        }
    }
}

/// Writes a message as an entry with these fields, unless the stream is missing.
pub(crate) fn add_entry(stream: &str, fields: &Fields) -> Encoding {
    let size = fields.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
    let mut command = Cmd::with_capacity(4 + 2 * fields.len(), stream.len() + size + 16);
    command.arg("XADD").arg(stream).arg("NOMKSTREAM").arg("*");
    for (name, value) in fields {
        command.arg(&name[..]).arg(&value[..]);
    }
    command.into()
}

/// Returns `address` if it is `prefix` and a process's name. A reply goes to no other key or channel.
pub(crate) fn checked_address(address: &str, prefix: &str) -> Result<SmolStr, String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match address.strip_prefix(prefix) {
        Some(name) if (1..=128).contains(&name.len()) && name.bytes().all(is_plain) => {
            Ok(address.into())
        }
        _ => Err(format!("its reply address is not of the form {prefix}NAME")),
    }
}

/// Completes the call that a reply is for, if the reply could be read.
pub(crate) fn complete_call(calls: &PendingCalls, read: Result<(MessageId, Reply), String>) {
    match read {
        Ok((id, reply)) => calls.complete(&id, reply),
        Err(flaw) => tracing::warn!("a reply is ignored: {flaw}"),
    }
}

/// Hands each request to its lane, and the events to `push_events`. Returns how many entries there were.
pub(crate) fn deliver(
    stream: &Arc<LeasedStream>,
    arrivals: impl Iterator<Item = Arrival>,
    feed: &Feed,
    read: impl Fn(&Entry) -> Result<Message, String>,
    push_events: impl Fn(Vec<Delivery>),
) -> usize {
    let (mut events, mut total) = (Vec::new(), 0);
    for Arrival { entry, takeovers, record } in arrivals {
        total += 1;
        let message = read(&entry);
        let mut pending = PendingEntry::new(&entry, 1, record);
        if let Ok(Message::Request(request, Some(address))) = &message {
            let ids = vec![request.id.clone()];
            pending.callers = Some(Box::new(Callers { address: address.clone(), ids }));
        }
        let (is_open, progress) = (pending.open > 0, pending.record.progress.get(&0).cloned());
        let Some(tag) = stream.pending.insert(pending) else { continue };
        if !is_open {
            continue;
        }
        let receipt = stream.receipt(tag);
        let delivery_of = |message: Envelope, receipt| {
            let mut delivery = Delivery::new(message, receipt);
            delivery.takeovers = takeovers;
            delivery.progress = progress.map(Box::new);
            delivery
        };
        match message {
            Ok(Message::Event(event)) => events.push(delivery_of(event, receipt)),
            Ok(Message::Request(request, _)) => match feed.requests(&request.subject) {
                Some(lane) => lane.push(vec![delivery_of(request, receipt)]),
                None if request.deadline.is_some_and(|at| at <= Instant::now()) => receipt.done(),
                // A fleet's groups are named after their services.
                None => receipt.reply(Err(no_handler(&request.subject, &stream.source.group))),
            },
            Ok(Message::ForOthers) => receipt.done(),
            Err(flaw) => {
                let mut delivery = delivery_of(wire::undecodable(&entry, entry.id.into()), receipt);
                delivery.defect = Some(flaw.into());
                events.push(delivery);
            }
        }
        if events.len() >= DELIVERIES_AT_ONCE {
            push_events(std::mem::take(&mut events));
        }
    }
    push_events(events);
    total
}
