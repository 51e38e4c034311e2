//! Handling events one at a time, as BunSane does before 0.7.
//!
//! The format has no keys, so the engine would run all events at once. Instead they queue here, and
//! the engine gets the next one when the one before is settled. Nothing earlier shows that all of an
//! event's handlers have ended, and that no retry will run beside the next event.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use postroad_core::{
    Result,
    transport::{DeadLetter, Delivery, Feed, Lease, Progress, Receipt, Reply, Room, Settle},
};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use crate::shared::Shared;

/// How much is read ahead of the event that runs.
const PREFETCH: Room = Room { messages: 256, bytes: 8 << 20 };

/// The events that wait for their turn.
#[derive(Clone)]
pub(super) struct InOrder {
    events: mpsc::UnboundedSender<Delivery>,
    queued: Arc<Mutex<Room>>,
}

impl InOrder {
    /// Starts the task that feeds the engine. It notifies `room_freed` when more should be read.
    pub fn start(shared: &Shared, feed: Feed, room_freed: Arc<Notify>) -> Self {
        let (events, receiver) = mpsc::unbounded_channel();
        let queued = Arc::<Mutex<Room>>::default();
        let feeder = Feeder { events: receiver, queued: Arc::clone(&queued), room_freed };
        shared.spawn("handling BunSane events in order", async move {
            // At a stop the queue is dropped, which releases its events.
            tokio::select! {
                () = feed.stopped() => {}
                () = feeder.feed_one_by_one(&feed) => {}
            }
        });
        Self { events, queued }
    }

    pub fn room(&self) -> Option<Room> {
        PREFETCH.less(*self.queued.lock())
    }

    pub fn push(&self, events: Vec<Delivery>) {
        let mut queued = self.queued.lock();
        queued.messages += events.len();
        queued.bytes += events.iter().map(|event| event.envelope.size()).sum::<usize>();
        drop(queued);
        for event in events {
            // After a stop this drops the event, which releases it.
            let _ = self.events.send(event);
        }
    }
}

struct Feeder {
    events: mpsc::UnboundedReceiver<Delivery>,
    queued: Arc<Mutex<Room>>,
    room_freed: Arc<Notify>,
}

impl Feeder {
    async fn feed_one_by_one(mut self, feed: &Feed) {
        while let Some(mut event) = self.events.recv().await {
            self.free_room(event.envelope.size());
            let turn_ended = CancellationToken::new();
            event.receipt = Turn::watch(event.receipt, turn_ended.clone());
            feed.events().push(vec![event]);
            turn_ended.cancelled().await;
        }
    }

    fn free_room(&self, bytes: usize) {
        let mut queued = self.queued.lock();
        queued.messages -= 1;
        queued.bytes -= bytes;
        // A reader that was woken sooner would read one event at a time.
        if queued.messages <= PREFETCH.messages / 2 {
            self.room_freed.notify_one();
        }
    }
}

/// Stands between the engine and an event's own receipt, to see when the event's turn is over.
struct Turn {
    settler: Arc<dyn Settle>,
    /// It is taken when the event is settled.
    receipt: Mutex<Option<Receipt>>,
    ended: CancellationToken,
}

impl Turn {
    fn watch(receipt: Receipt, ended: CancellationToken) -> Receipt {
        let (settler, tag) = receipt.parts();
        let settler = Arc::clone(settler);
        Receipt::new(Arc::new(Self { settler, receipt: Some(receipt).into(), ended }), tag)
    }

    fn settle(&self, how: impl FnOnce(Receipt)) {
        let receipt = self.receipt.lock().take();
        if let Some(receipt) = receipt {
            how(receipt);
        }
        self.ended.cancel();
    }
}

#[async_trait]
impl Settle for Turn {
    fn lease(&self) -> &Lease {
        self.settler.lease()
    }

    fn done(&self, _: u64) {
        self.settle(Receipt::done);
    }

    fn reply(&self, _: u64, reply: Reply) {
        self.settle(|receipt| receipt.reply(reply));
    }

    fn release(&self, _: u64, progress: Option<Progress>) {
        self.settle(|receipt| receipt.release(progress));
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.settler.note(tag, progress);
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        self.settler.record(tag, progress).await
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        self.settler.dead_letter(tag, letter).await
    }
}
