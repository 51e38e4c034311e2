//! One replica's connection: what it has settled, and the task that feeds it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use postroad_core::{
    Error, ErrorKind, Result,
    transport::{DeadLetter, Feed, Identity, Lease, PendingCalls, Progress, Reply, Settle},
};
use tokio::sync::Notify;

use crate::{MemoryBroker, queue::QueueId};

pub(crate) struct Link {
    pub id: u64,
    pub identity: Identity,
    pub calls: PendingCalls,
    /// Wakes the [`pump`].
    pub wake: Notify,
    /// Settling takes only this lock, so it never waits for a sender and is safe under the broker's.
    unapplied: Mutex<Vec<Settlement>>,
    crashed: AtomicBool,
    closed: AtomicBool,
}

pub(crate) struct Settlement {
    pub queue: QueueId,
    pub tag: u64,
    pub verdict: Verdict,
}

pub(crate) enum Verdict {
    Done,
    Reply(Reply),
    Release(Option<Box<Progress>>),
    Note(Box<Progress>),
}

impl Link {
    pub fn new(id: u64, identity: Identity) -> Self {
        let (calls, wake, unapplied, crashed, closed) = Default::default();
        Self { id, identity, calls, wake, unapplied, crashed, closed }
    }

    pub fn namespace(&self) -> &str {
        &self.identity.settings.namespace
    }

    pub fn has_crashed(&self) -> bool {
        self.crashed.load(SeqCst)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn mark_crashed(&self) {
        self.crashed.store(true, SeqCst);
        self.calls.close();
    }

    pub fn mark_closed(&self) {
        self.closed.store(true, SeqCst);
        self.calls.close();
        self.wake.notify_one();
    }

    /// Exchanges the settlements that wait for an empty buffer.
    pub fn swap_settlements(&self, buffer: &mut Vec<Settlement>) {
        std::mem::swap(&mut *self.unapplied.lock(), buffer);
    }
}

/// A replica's hold on the messages of one queue.
pub(crate) struct Hold {
    pub broker: MemoryBroker,
    pub link: Arc<Link>,
    pub queue: QueueId,
    pub lease: Lease,
}

impl Hold {
    fn submit(&self, tag: u64, verdict: Verdict) {
        let mut unapplied = self.link.unapplied.lock();
        unapplied.push(Settlement { queue: self.queue, tag, verdict });
        let is_first = unapplied.len() == 1;
        drop(unapplied);
        if is_first {
            self.link.wake.notify_one();
        }
    }
}

#[async_trait]
impl Settle for Hold {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, tag: u64) {
        self.submit(tag, Verdict::Done);
    }

    fn reply(&self, tag: u64, reply: Reply) {
        let (mut state, verdict) = (self.broker.state.lock(), Verdict::Reply(reply));
        if state.is_down {
            return self.submit(tag, verdict);
        }
        state.apply(&self.link, Settlement { queue: self.queue, tag, verdict });
        state.report_if_settled();
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        self.submit(tag, Verdict::Release(progress.map(Box::new)));
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.submit(tag, Verdict::Note(Box::new(progress)));
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        let mut state = self.broker.state.lock();
        state.check_reachable(&self.link)?;
        self.note(tag, progress);
        state.apply_settlements(&self.link);
        Ok(())
    }

    async fn dead_letter(&self, _: u64, letter: &DeadLetter) -> Result<()> {
        let mut state = self.broker.state.lock();
        state.check_reachable(&self.link)?;
        if state.refuses_dead_letters {
            return Err(Error::new(ErrorKind::Unavailable, "the broker refuses dead letters"));
        }
        let position = state.next_number();
        let service = self.link.identity.service.clone();
        let letters = state.namespace(&self.link).dead_letters.entry(service).or_default();
        letters.insert(position, letter.clone());
        Ok(())
    }
}

/// Disconnects a link when dropped, so that a replica whose runtime has ended holds nothing.
pub(crate) struct Connection {
    pub broker: MemoryBroker,
    pub link: Arc<Link>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.broker.state.lock().disconnect(&self.link);
    }
}

/// Applies a replica's settlements and deals from its queues, until it is closed.
pub(crate) async fn pump(connection: Connection, feed: Feed) {
    let Connection { broker, link } = &connection;
    let mut room = feed.watch_room();
    let mut spent = Vec::new();
    while !link.is_closed() {
        let has_delivered = {
            let mut state = broker.state.lock();
            let has_delivered = state.serve(link);
            std::mem::swap(&mut state.spent, &mut spent);
            has_delivered
        };
        spent.clear();
        if has_delivered {
            tokio::task::coop::consume_budget().await;
            continue;
        }
        tokio::select! {
            biased;
            () = link.wake.notified() => {}
            () = room.changed() => {}
        }
    }
}
