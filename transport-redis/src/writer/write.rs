//! One message on its way to Redis.

use std::sync::{Arc, Weak};

use postroad_core::{
    Bytes, Envelope, Error, MessageId, Result, SmolStr, Subject,
    transport::{Reply, Settle},
};
use redis::Cmd;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    names::{Topic, slot_of_tag},
    shared::Shared,
    slot::{Slot, slot_of},
    wire::{Batch, EntryId},
};

/// Where a message goes. An event's shard is chosen later, once the topic's shard count is known.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    Events(Topic),
    /// The request stream of this subject and target.
    Requests(Subject, Option<SmolStr>),
    /// The reply stream of this address.
    Replies(SmolStr),
    /// A channel on which a reply is published.
    Channel(SmolStr),
}

impl Destination {
    pub(super) fn slot(&self, shared: &Shared) -> Slot {
        if !shared.servers.is_cluster() {
            return 0;
        }
        match self {
            Self::Events(topic) => topic.slot(),
            Self::Requests(subject, _) => slot_of_tag(subject.first_segment()),
            Self::Replies(address) => slot_of(&shared.keys.replies(address)),
            Self::Channel(name) => slot_of(name),
        }
    }
}

/// How a message is written.
#[derive(Clone)]
pub(crate) enum Encoding {
    /// It shares an entry with its neighbours in the queue.
    Batch,
    /// This command writes it.
    Command(Arc<Cmd>),
}

impl From<Cmd> for Encoding {
    fn from(command: Cmd) -> Self {
        Self::Command(Arc::new(command))
    }
}

pub(super) type Outcome = Result<EntryId, Failure>;

/// Why a write failed.
#[derive(Clone)]
pub(crate) struct Failure {
    pub error: Error,
    /// Its count tells how many clones are still on their way to a sender.
    unseen: Arc<()>,
}

impl Failure {
    /// A handle that has a strong count until every sender has seen the failure.
    pub(super) fn watch(&self) -> Weak<()> {
        Arc::downgrade(&self.unseen)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, unseen: Arc::default() }
    }
}

pub(super) enum Content {
    /// The sender is taken when it is told the outcome.
    Event(Envelope, Option<oneshot::Sender<Outcome>>),
    /// Its caller waits in the table of calls.
    Request(Envelope),
    /// `settler` and `tag` stand for the request, which is done once the reply is written.
    Reply { id: MessageId, reply: Reply, settler: Arc<dyn Settle>, tag: u64 },
}

pub(super) struct Write {
    pub destination: Destination,
    pub content: Content,
    pub encoding: Encoding,
    /// When the publish timeout ends.
    pub expires: Instant,
    pub has_ended: bool,
}

impl Write {
    pub fn new(
        shared: &Shared,
        destination: Destination,
        content: Content,
        encoding: Encoding,
    ) -> Self {
        let expires = Instant::now() + shared.identity.settings.publish_timeout;
        Self { destination, content, encoding, expires, has_ended: false }
    }

    pub fn size(&self) -> usize {
        match &self.content {
            Content::Event(message, _) | Content::Request(message) => message.size(),
            Content::Reply { reply, .. } => reply.as_ref().map_or(0, |payload| payload.len()),
        }
    }

    pub fn key(&self) -> Option<&Bytes> {
        match &self.content {
            Content::Event(event, _) => event.key.as_ref(),
            _ => None,
        }
    }

    /// Whether the call's caller has stopped waiting, so that its request must not be sent now.
    pub fn is_abandoned(&self, shared: &Shared) -> bool {
        matches!(&self.content, Content::Request(request) if !shared.calls.is_waiting(&request.id))
    }

    pub fn add_to(&self, batch: &mut Batch) {
        match &self.content {
            Content::Event(message, _) | Content::Request(message) => batch.push_message(message),
            Content::Reply { id, reply, .. } => batch.push_reply(id, reply),
        }
    }

    /// Tells the outcome to whoever waits for the write. Only the first call has an effect.
    pub fn end(&mut self, shared: &Shared, outcome: Outcome) {
        if self.has_ended {
            return;
        }
        self.has_ended = true;
        match &mut self.content {
            Content::Event(_, sender) => {
                if let Some(sender) = sender.take() {
                    let _ = sender.send(outcome);
                }
            }
            Content::Request(request) => {
                if let Err(Failure { error, .. }) = outcome {
                    shared.calls.complete(&request.id, Err(error));
                }
            }
            // The call has run, so it is done even if its reply is lost.
            Content::Reply { id, settler, tag, .. } => {
                if let Err(Failure { error, .. }) = outcome {
                    tracing::warn!(?id, "a reply could not be written: {error}");
                }
                settler.done(*tag);
            }
        }
    }
}
