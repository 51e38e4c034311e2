//! Writing events, requests and replies.
//!
//! Each of the three has a queue for each slot, and each queue has one round trip in flight. What
//! queues behind it shares the next round trip, and a lone message goes at once. So a Cluster node
//! that does not answer holds up only its own slots.

mod barrier;
mod create;
mod outcome;
mod pack;
mod pipeline;
mod queue;
mod round;
mod write;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{FutureExt, future::Map};
use parking_lot::Mutex;
use postroad_core::{
    Envelope, Error, ErrorKind, MessageId, Result,
    transport::{Reply, Settle},
};
use tokio::sync::oneshot::{self, error::RecvError};

pub(crate) use write::{Destination, Encoding};

use crate::{
    names::Topic,
    slot::CLUSTER_SLOTS,
    upkeep::Upkeep,
    wire::{self, EntryId},
};
use queue::Queue;
use round::Writer;
use write::{Content, Outcome, Write};

/// The outcome of a queued event. It holds no envelope, which keeps the futures around it small.
pub(crate) type Confirmation =
    Map<oneshot::Receiver<Outcome>, fn(Result<Outcome, RecvError>) -> Result<EntryId>>;

/// The queues of one slot. Each is made by its first write.
#[derive(Default)]
struct SlotQueues {
    events: OnceLock<Arc<Queue>>,
    requests: OnceLock<Arc<Queue>>,
    replies: OnceLock<Arc<Queue>>,
}

pub(crate) struct Writers {
    upkeep: Arc<Upkeep>,
    by_slot: Box<[SlotQueues]>,
    /// Every queue so far, or `None` once the transport has closed.
    all: Mutex<Option<Vec<Arc<Queue>>>>,
}

impl Writers {
    pub fn new(upkeep: Arc<Upkeep>) -> Self {
        let slots = if upkeep.shared.servers.is_cluster() { CLUSTER_SLOTS } else { 1 };
        Self {
            upkeep,
            by_slot: (0..slots).map(|_| SlotQueues::default()).collect(),
            all: Some(Vec::new()).into(),
        }
    }

    /// Queues an event. It is refused if it would pass one whose failure its sender has yet to see.
    pub fn add_event(
        &self,
        topic: Topic,
        event: Envelope,
        encoding: Encoding,
    ) -> Result<Confirmation> {
        check_lengths(&event)?;
        let (sender, outcome) = oneshot::channel();
        self.push(Destination::Events(topic), Content::Event(event, Some(sender)), encoding)?;
        Ok(outcome.map(|outcome| match outcome {
            Ok(outcome) => outcome.map_err(|failure| failure.error),
            Err(_) => Err(queue::closed()),
        }))
    }

    /// Queues a request whose call is registered. If the write fails, the call gets the error.
    pub fn add_request(&self, request: Envelope, encoding: Encoding) -> Result<()> {
        check_lengths(&request)?;
        let destination = Destination::Requests(request.subject.clone(), request.target.clone());
        self.push(destination, Content::Request(request), encoding)
    }

    /// Queues the reply to the call `id`. Afterwards `settler` is told that the request `tag` is done.
    pub fn add_reply(
        &self,
        (destination, encoding): (Destination, Encoding),
        id: MessageId,
        reply: Reply,
        settler: Arc<dyn Settle>,
        tag: u64,
    ) {
        // Once the transport has closed, the request stays pending for another replica.
        let _ = self.push(destination, Content::Reply { id, reply, settler, tag }, encoding);
    }

    fn push(&self, destination: Destination, content: Content, encoding: Encoding) -> Result<()> {
        let shared = &self.upkeep.shared;
        let slot = destination.slot(shared);
        let queues = &self.by_slot[usize::from(slot)];
        let queue = match destination {
            Destination::Events(_) => &queues.events,
            Destination::Requests(..) => &queues.requests,
            Destination::Replies(_) | Destination::Channel(_) => &queues.replies,
        };
        let queue = queue.get_or_init(|| {
            let queue = Arc::new(Queue::default());
            match &mut *self.all.lock() {
                Some(all) => all.push(Arc::clone(&queue)),
                None => queue.close(),
            }
            let writer = Writer::new(Arc::clone(&self.upkeep), slot, Arc::clone(&queue));
            shared.spawn("a Redis writer", writer.keep_writing());
            queue
        });
        queue.push(Write::new(shared, destination, content, encoding))
    }

    /// Waits until all that was queued has been written or has failed.
    pub async fn flushed(&self) {
        while self.all.lock().iter().flatten().any(|queue| queue.is_busy()) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn close(&self) {
        let all = self.all.lock().take();
        all.iter().flatten().for_each(|queue| queue.close());
    }
}

fn check_lengths(message: &Envelope) -> Result<()> {
    wire::check_lengths(message).map_err(|flaw| Error::new(ErrorKind::TooLarge, flaw))
}
