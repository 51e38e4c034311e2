//! One message on its way to Redis.

use std::sync::Arc;

use postroad_core::{
    Bytes, Envelope, MessageId, Result, SmolStr, Subject,
    transport::{Reply, Settle},
};
use redis::Cmd;
use tokio::{sync::oneshot, time::Instant};

use super::Failure;
use crate::{
    connection::Slot,
    hub::Hub,
    names::{Family, slot_of, slot_of_tag},
    wire::{Batch, EntryId},
};

/// Where a message goes, short of its shard.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Events(Family),
    Requests(Subject, Option<SmolStr>),
    /// The reply stream of this replica.
    Replies(SmolStr),
}

impl Place {
    pub(super) fn slot(&self, hub: &Hub) -> Slot {
        match self {
            _ if !hub.servers.is_cluster() => 0,
            Self::Events(family) => family.slot(),
            Self::Requests(subject, _) => slot_of_tag(subject.first_segment()),
            Self::Replies(replica) => slot_of(&hub.names.replies(replica)),
        }
    }
}

pub(crate) enum Content {
    /// With the sender, until it has been told the outcome.
    Event(Envelope, Option<oneshot::Sender<Result<EntryId, Failure>>>),
    /// Its caller waits in the table of calls.
    Request(Envelope),
    /// With the request to settle afterwards.
    Reply(MessageId, Reply, Arc<dyn Settle>, u64),
}

pub(crate) struct Write {
    pub place: Place,
    pub content: Content,
    /// When the publish timeout ends.
    pub expires: Instant,
    /// In a dialect, the command that writes this message alone. Without one it joins a batch.
    pub(super) alone: Option<Arc<Cmd>>,
    pub(super) has_ended: bool,
}

impl Write {
    pub fn new(hub: &Hub, place: Place, content: Content, alone: Option<Cmd>) -> Self {
        let expires = Instant::now() + hub.identity.settings.publish_timeout;
        Self { place, content, expires, alone: alone.map(Arc::new), has_ended: false }
    }

    pub(super) fn size(&self) -> usize {
        match &self.content {
            Content::Event(message, _) | Content::Request(message) => message.size(),
            Content::Reply(_, reply, ..) => reply.as_ref().map_or(0, |payload| payload.len()),
        }
    }

    pub(super) fn key(&self) -> Option<&Bytes> {
        match &self.content {
            Content::Event(event, _) => event.key.as_ref(),
            _ => None,
        }
    }

    /// Whether the call's caller has stopped waiting, so that its request must not be sent now.
    pub(super) fn is_abandoned(&self, hub: &Hub) -> bool {
        matches!(&self.content, Content::Request(request) if !hub.calls.is_waiting(&request.id))
    }

    pub(super) fn encode(&self, batch: &mut Batch) {
        match &self.content {
            Content::Event(message, _) | Content::Request(message) => batch.push_message(message),
            Content::Reply(id, reply, ..) => batch.push_reply(id, reply),
        }
    }

    /// Tells whoever waits for the write, the first time that it is called.
    pub(super) fn end(&mut self, hub: &Hub, outcome: Result<EntryId, Failure>) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        match (&mut self.content, outcome) {
            (Content::Event(_, sender), outcome) => drop(sender.take().map(|to| to.send(outcome))),
            (Content::Request(_), Ok(_)) => {}
            (Content::Request(request), Err(Failure { error, .. })) => {
                hub.calls.complete(&request.id, Err(error))
            }
            // The call has run, so it is done even if its reply is lost.
            (Content::Reply(id, _, request, tag), outcome) => {
                if let Err(Failure { error, .. }) = outcome {
                    tracing::warn!(?id, "a reply could not be written: {error}");
                }
                request.done(*tag);
            }
        }
    }
}
