//! What both kinds of reader share: waiting for room, and collecting what the engine has settled.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use foldhash::HashMap;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{Capacity, Frame, connection::LARGEST_READ, replica::Replica};
use crate::{
    Envelope, Error, ErrorKind, MessageId, Result,
    cluster::{Address, Destination, Position},
    transport::{DeadLetter, Feed, Lane, Lease, Progress, Reply, Settle},
};

/// Waits until more may be read under `lease`. Gives `None` once nothing more ever may.
pub(super) async fn wait_for_room(feed: &Feed, lane: &Lane, lease: &Lease) -> Option<Capacity> {
    let (mut room_changes, mut lease_changes) = (feed.watch_room(), feed.watch_leases());
    while !feed.is_stopped() && lease.is_held(Instant::now()) {
        if !lease.is_paused()
            && let Some(room) = lane.room()
        {
            return Some(room.min(LARGEST_READ));
        }
        tokio::select! {
            () = room_changes.changed() => {}
            _ = lease_changes.changed() => {}
            () = feed.stopped() => {}
        }
    }
    None
}

/// The id of a message that came without one. It is the same at each delivery.
pub(super) fn id_at(address: &Address, position: Position) -> MessageId {
    format!("{address}:{position}").as_str().into()
}

/// What the engine has said about a reader's messages, and the broker does not have yet.
#[derive(Default)]
pub(super) struct Settlements {
    pub done: Vec<Position>,
    pub released: Vec<Position>,
    pub progress: BTreeMap<Position, Progress>,
    /// Those who wait until the broker has all of this.
    pub waiters: Vec<oneshot::Sender<()>>,
    /// Every message is settled or released, and no more will be read.
    pub is_last: bool,
}

impl Settlements {
    fn is_empty(&self) -> bool {
        self.done.is_empty()
            && self.released.is_empty()
            && self.progress.is_empty()
            && self.waiters.is_empty()
            && !self.is_last
    }

    pub fn wake_waiters(&mut self) {
        for waiter in self.waiters.drain(..) {
            let _ = waiter.send(());
        }
    }
}

/// Carries settlements from the engine to the reader's task, which writes them in batches.
#[derive(Default)]
pub(super) struct Mailbox {
    unread: Mutex<Settlements>,
    arrival: Notify,
}

impl Mailbox {
    /// Adds what has arrived to `pending`, and waits for as long as that leaves it empty.
    pub async fn collect(&self, pending: &mut Settlements) {
        loop {
            let new = self.take();
            pending.done.extend(new.done);
            pending.released.extend(new.released);
            pending.progress.extend(new.progress);
            pending.waiters.extend(new.waiters);
            pending.is_last |= new.is_last;
            if !pending.is_empty() {
                return;
            }
            self.arrival.notified().await;
        }
    }

    /// Waits until the engine has let go of every message, and drops what it said of them.
    pub async fn discard_all(&self) {
        // Those who wait for a write learn that it will not come.
        while !self.take().is_last {
            self.arrival.notified().await;
        }
    }

    /// What has arrived. Once that is the last, it says so every time.
    fn take(&self) -> Settlements {
        let mut unread = self.unread.lock();
        let rest = Settlements { is_last: unread.is_last, ..Settlements::default() };
        std::mem::replace(&mut *unread, rest)
    }

    fn post(&self, add: impl FnOnce(&mut Settlements)) {
        let mut unread = self.unread.lock();
        let was_empty = unread.is_empty();
        add(&mut unread);
        let must_wake = was_empty || unread.is_last;
        drop(unread);
        if must_wake {
            self.arrival.notify_one();
        }
    }
}

/// Settles the messages that one reader holds under one lease. A message's tag is its position.
///
/// The reader and every receipt share it, so it is dropped just when there is nothing left to settle.
pub(super) struct Settler {
    replica: Replica,
    lease: Lease,
    /// Replies that are being written share it too.
    sender: Arc<Sender>,
    callers: Mutex<HashMap<Position, Caller>>,
}

struct Sender(Arc<Mailbox>);

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.post(|settlements| settlements.is_last = true);
    }
}

/// Who waits for the reply to a request.
struct Caller {
    replica: SmolStr,
    request: MessageId,
    deadline: Option<Instant>,
}

impl Settler {
    pub fn new(replica: &Replica, lease: &Lease, mailbox: &Arc<Mailbox>) -> Arc<Self> {
        Arc::new(Self {
            replica: replica.clone(),
            lease: lease.clone(),
            sender: Arc::new(Sender(Arc::clone(mailbox))),
            callers: Mutex::default(),
        })
    }

    pub fn expect_reply(&self, position: Position, replica: SmolStr, request: &Envelope) {
        let caller = Caller { replica, request: request.id.clone(), deadline: request.deadline };
        self.callers.lock().insert(position, caller);
    }

    /// The reader's task may not have seen a crash yet, so nothing said after one reaches it.
    fn post(&self, add: impl FnOnce(&mut Settlements)) {
        if !self.replica.crashed.is_cancelled() {
            self.sender.0.post(add);
        }
    }

    /// Returns once the broker has all that was settled and read so far.
    pub async fn flush(&self) -> Result<()> {
        let (waiter, flushed) = oneshot::channel();
        self.post(|settlements| settlements.waiters.push(waiter));
        flushed.await.map_err(|_| lease_lost())
    }
}

fn lease_lost() -> Error {
    Error::new(ErrorKind::Unavailable, "this replica has lost its lease")
}

#[async_trait]
impl Settle for Settler {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, position: Position) {
        self.callers.lock().remove(&position);
        self.post(|settlements| settlements.done.push(position));
    }

    fn reply(&self, position: Position, reply: Reply) {
        let Some(caller) = self.callers.lock().remove(&position) else {
            return self.done(position);
        };
        if self.replica.crashed.is_cancelled() {
            return;
        }
        // A reply is worth writing for as long as its caller waits.
        let limit = match caller.deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => self.replica.identity().settings.publish_timeout,
        };
        let (publisher, sender) = (Arc::clone(&self.replica.publisher), Arc::clone(&self.sender));
        self.replica.connection.tasks.start_now("a reply", async move {
            let (to, frame) =
                (Destination::Replies(caller.replica), Frame::reply(caller.request, reply));
            let limit = limit.max(Duration::from_millis(1));
            if let Err(error) = publisher.publish_within(limit, &to, frame).await {
                tracing::debug!("could not write a reply: {error}");
            }
            sender.0.post(|settlements| settlements.done.push(position));
        });
    }

    fn release(&self, position: Position, progress: Option<Progress>) {
        self.callers.lock().remove(&position);
        self.post(|settlements| {
            settlements.progress.extend(progress.map(|progress| (position, progress)));
            settlements.released.push(position);
        });
    }

    fn note(&self, position: Position, progress: Progress) {
        self.post(|settlements| drop(settlements.progress.insert(position, progress)));
    }

    async fn record(&self, position: Position, progress: Progress) -> Result<()> {
        self.note(position, progress);
        self.flush().await
    }

    async fn dead_letter(&self, _: Position, letter: &DeadLetter) -> Result<()> {
        if self.replica.crashed.is_cancelled() {
            return Err(lease_lost());
        }
        let to = Destination::DeadLetters(self.replica.identity().service.clone());
        self.replica.publisher.publish(&to, Frame::dead_letter(letter.clone())).await
    }
}
