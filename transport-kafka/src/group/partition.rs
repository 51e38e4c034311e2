//! A partition that this replica holds: the engine settles its records here.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use postroad_core::{
    Error, ErrorKind, MessageId, Result,
    transport::{DeadLetter, Delivery, Feed, Lane, Lease, Progress, Receipt, Reply, Room, Settle},
};
use tokio::{sync::oneshot, time::Instant};

use super::{
    bookmark::Bookmark,
    ledger::{Admission, Ledger},
    stash::Stash,
};
use crate::{
    broker::Broker,
    client::{PartitionId, unavailable},
    threads::Bell,
    wire::{Content, Incoming, ReplyAddress},
};

/// Small enough to stay in the cache while the engine works through it.
const BATCH: usize = 256;
/// Stands for a caller that waits for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) struct Partition {
    pub id: PartitionId,
    pub content: Content,
    pub lease: Lease,
    /// Set if records are handed over one at a time. It wakes the fetcher when one is settled.
    pub serial_reader: Option<Bell>,
    broker: Arc<Broker>,
    feed: Feed,
    lane: Lane,
    /// Asks the member to commit now.
    member: Bell,
    state: Mutex<State>,
    /// Offsets that are done, for the ledger to take up. The engine thus never waits for the fetcher.
    finished: Arc<Mutex<Vec<i64>>>,
}

struct State {
    ledger: Ledger,
    callers: HashMap<i64, Caller>,
    /// Told when the next commit is stored.
    recorders: Vec<oneshot::Sender<()>>,
    is_urgent: bool,
    is_written_off: bool,
}

struct Caller {
    request: MessageId,
    address: ReplyAddress,
    deadline: Option<Instant>,
}

/// A record that the engine is to have.
struct Admitted {
    offset: i64,
    incoming: Incoming,
    takeovers: u32,
    progress: Option<Box<Progress>>,
}

/// Why records that were read are not handed over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// It passes soon, or holds all of the group's partitions alike.
    Shared,
    /// Other partitions could go on meanwhile.
    Own,
}

/// One partition's share of a commit.
pub(super) struct Commit {
    pub mark: Bookmark,
    recorders: Vec<oneshot::Sender<()>>,
}

impl Partition {
    pub fn new(
        id: PartitionId,
        content: Content,
        ledger: Ledger,
        (broker, feed, member): (&Arc<Broker>, &Feed, &Bell),
    ) -> Self {
        let lane = match &content {
            Content::Requests(subject) => feed.requests(subject),
            _ => None,
        };
        let (callers, recorders) = Default::default();
        let state = State { ledger, callers, recorders, is_urgent: false, is_written_off: false };
        Self {
            id,
            lane: lane.unwrap_or(feed.events()).clone(),
            content,
            lease: feed.lease(),
            serial_reader: None,
            broker: Arc::clone(broker),
            feed: feed.clone(),
            member: member.clone(),
            state: Mutex::new(state),
            finished: Arc::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let finished = std::mem::take(&mut *self.finished.lock());
        for offset in finished {
            state.ledger.done(offset);
            state.callers.remove(&offset);
        }
        state
    }

    pub fn cursor(&self) -> i64 {
        self.state().ledger.cursor()
    }

    /// See [`Ledger::skip_to`].
    pub fn skip_to(&self, position: i64) {
        self.state().ledger.skip_to(position);
    }

    /// See [`Ledger::note_lapse`].
    pub fn note_lapse(&self) {
        self.state().ledger.note_lapse();
    }

    pub fn is_idle(&self) -> bool {
        self.state().ledger.in_hand() == 0
    }

    pub fn is_urgent(&self) -> bool {
        self.state().is_urgent
    }

    fn room(&self) -> Result<Room, Hold> {
        if self.lease.is_paused() || self.lease.is_recalled() {
            return Err(Hold::Own);
        }
        let has_own_lane = matches!(self.content, Content::Requests(_));
        self.lane.room().ok_or(if has_own_lane { Hold::Own } else { Hold::Shared })
    }

    /// Whether it is worth fetching from `offset` again.
    pub fn would_take(&self, offset: i64) -> bool {
        self.room() != Err(Hold::Own) && self.state().ledger.has_room_for(offset)
    }

    /// Hands the engine as many of `records` as it may have, and says why if some are left.
    pub fn deliver(self: &Arc<Self>, records: &mut Stash) -> Result<(), Hold> {
        let room = self.room()?;
        let most = records.len().min(room.messages).min(BATCH);
        let (mut batch, mut defective, mut bytes) = (Vec::with_capacity(most), Vec::new(), 0);
        let mut state = self.state();
        // Under the lock, so that nothing is handed over once the member has seen it idle.
        let mut outcome = if self.lease.is_recalled() { Err(Hold::Own) } else { Ok(()) };
        while outcome.is_ok()
            && batch.len() < most
            && bytes < room.bytes
            && let Some(offset) = records.first_offset()
        {
            if self.serial_reader.is_some() && state.ledger.in_hand() > 0 {
                outcome = Err(Hold::Shared);
                break;
            }
            match state.ledger.admit(offset) {
                Admission::Skip => drop(records.pop()),
                Admission::Deliver { takeovers, progress } => {
                    let Some(mut incoming) = records.pop() else { break };
                    state.ledger.note_read(offset, incoming.timestamp);
                    state.callers.extend(self.caller(&mut incoming).map(|caller| (offset, caller)));
                    let admitted = Admitted { offset, incoming, takeovers, progress };
                    if admitted.incoming.defect.is_some() && self.content != Content::Events {
                        defective.push(self.delivery(admitted));
                    } else {
                        bytes += admitted.incoming.envelope.size();
                        batch.push(admitted);
                    }
                }
                Admission::Full => outcome = Err(Hold::Own),
                Admission::AwaitCommit => {
                    outcome = Err(Hold::Shared);
                    if !std::mem::replace(&mut state.is_urgent, true) {
                        self.member.ring();
                    }
                }
            }
        }
        drop(state);
        let partition = Arc::clone(self);
        self.lane.push_with(Room { messages: batch.len(), bytes }, move || {
            batch.into_iter().map(|admitted| partition.delivery(admitted)).collect()
        });
        self.feed.events().push(defective);
        outcome
    }

    /// Who waits for the answer, if it is a request. Sets the deadline by the broker's clock.
    fn caller(&self, Incoming { envelope, call, .. }: &mut Incoming) -> Option<Caller> {
        let call = call.take()?;
        let by_broker = call.expires_at.map(|expiry| {
            let left = expiry.saturating_sub(self.broker.clock.best_guess()).max(0);
            Instant::now() + Duration::from_millis(left.unsigned_abs()).min(LONGEST_WAIT)
        });
        envelope.deadline = by_broker.or(envelope.deadline);
        Some(Caller {
            request: envelope.id.clone(),
            address: call.reply_to,
            deadline: envelope.deadline,
        })
    }

    fn delivery(self: &Arc<Self>, admitted: Admitted) -> Delivery {
        let Admitted { offset, incoming, takeovers, progress } = admitted;
        let receipt = Receipt::new(Arc::clone(self) as Arc<dyn Settle>, offset as u64);
        let mut delivery = Delivery::new(incoming.envelope, receipt);
        (delivery.takeovers, delivery.progress) = (takeovers, progress);
        if incoming.newer_format {
            delivery.newer_format = true;
        } else {
            delivery.defect = incoming.defect;
        }
        delivery
    }

    /// Prepares the last commit. With `write_off`, running calls stay with this replica.
    pub fn close(&self, write_off: bool) {
        let mut state = self.state();
        if write_off {
            state.is_written_off = true;
            state.ledger.write_off();
        }
        state.ledger.close();
    }

    pub fn begin_commit(&self, always: bool) -> Option<Commit> {
        let mut state = self.state();
        state.is_urgent = false;
        let mark = state.ledger.changes(always)?;
        Some(Commit { mark, recorders: std::mem::take(&mut state.recorders) })
    }

    pub fn end_commit(&self, commit: Commit, is_stored: bool) {
        self.state().ledger.committed(&commit.mark, is_stored);
        for recorder in commit.recorders.into_iter().filter(|_| is_stored) {
            let _ = recorder.send(());
        }
    }

    /// Writes a reply, again if need be while its caller waits, and then runs `afterwards`.
    fn answer(&self, caller: Caller, reply: Reply, afterwards: impl FnOnce() + Send + 'static) {
        let broker = Arc::clone(&self.broker);
        let Caller { request, address, deadline } = caller;
        let write = move |broker: &Arc<Broker>| {
            let (place, record) = broker.wire.reply(&request, &address, reply.clone());
            broker.write(place, record)
        };
        let mut written = write(&broker);
        self.broker.spawn_task("sending a reply", async move {
            while let Err(error) = written.await {
                let is_awaited = deadline.is_some_and(|deadline| Instant::now() < deadline);
                if !is_awaited
                    || broker.closed.is_cancelled()
                    || error.kind() == ErrorKind::TooLarge
                {
                    tracing::warn!("a reply is lost: {error}");
                    break;
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
                written = write(&broker);
            }
            afterwards();
        });
    }
}

// Nothing may run under a lease whose partition is gone.
impl Drop for Partition {
    fn drop(&mut self) {
        self.lease.revoke();
    }
}

#[async_trait]
impl Settle for Partition {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, tag: u64) {
        self.finished.lock().push(tag as i64);
        if let Some(reader) = &self.serial_reader {
            reader.ring();
        }
    }

    fn reply(&self, tag: u64, reply: Reply) {
        let Some(caller) = self.state().callers.remove(&(tag as i64)) else {
            return self.done(tag);
        };
        let finished = Arc::clone(&self.finished);
        self.answer(caller, reply, move || finished.lock().push(tag as i64));
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        let offset = tag as i64;
        let mut state = self.state();
        progress.into_iter().for_each(|progress| state.ledger.note(offset, progress));
        state.ledger.release(offset);
        let orphan = state.callers.remove(&offset).filter(|_| state.is_written_off);
        drop(state);
        if let Some(caller) = orphan {
            let why = "the responder gave the call up while its partition moved";
            self.answer(caller, Err(Error::new(ErrorKind::Shutdown, why)), || {});
        }
        // A log cannot give one record again, so the partition is let go and claimed anew.
        if self.lease.is_held(Instant::now()) {
            self.lease.recall();
            self.member.ring();
        }
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.state().ledger.note(tag as i64, progress);
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        let (recorder, stored) = oneshot::channel();
        {
            let mut state = self.state();
            state.ledger.note(tag as i64, progress);
            state.recorders.push(recorder);
            state.is_urgent = true;
        }
        self.member.ring();
        let limit = self.broker.identity.settings.publish_timeout;
        let stored = tokio::time::timeout(limit, stored).await.ok().and_then(Result::ok);
        stored.ok_or_else(|| unavailable("commit", "Kafka did not confirm it"))
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        let (topic, partition) = &self.id;
        let record = self.broker.wire.dead_letter(&format!("{topic}:{partition}:{tag}"), letter);
        let place = self.broker.wire.names.dead_letters(&self.broker.identity.service);
        self.broker.write(place, record).await.map(drop)
    }
}
