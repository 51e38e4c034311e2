//! A partition that this replica holds: the engine settles its records here.

mod calls;
mod waiting;

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use postroad_core::{
    Error, ErrorKind, Result,
    transport::{DeadLetter, Delivery, Feed, Lane, Lease, Progress, Receipt, Reply, Room, Settle},
};
use tokio::{sync::oneshot, time::Instant};

use super::{
    commit_state::CommitState,
    prefetch::Prefetch,
    tracker::{Admission, OffsetTracker},
};
use crate::{
    broker::Broker,
    client::{PartitionId, unavailable},
    record::{Content, Incoming},
    threads::ThreadWaker,
};
use calls::Caller;
use waiting::WaitingCalls;

/// The most records that are handed over at once. So few stay in the cache while the engine works.
const BATCH: usize = 256;

pub(super) struct Partition {
    pub id: PartitionId,
    pub content: Content,
    pub lease: Lease,
    /// Set if records are handed over one at a time. It wakes the fetcher when one is settled.
    pub serial_reader: Option<ThreadWaker>,
    broker: Arc<Broker>,
    feed: Feed,
    lane: Lane,
    /// Wakes the member's thread, so that it commits now.
    member: ThreadWaker,
    state: Mutex<State>,
    /// Offsets that are done, which the tracker has yet to hear of. They have a lock of their own,
    /// so that the engine never waits for the fetcher.
    finished: Arc<Mutex<Vec<i64>>>,
}

struct State {
    tracker: OffsetTracker,
    callers: HashMap<i64, Caller>,
    /// The tracker counts these as in flight, though the engine does not have them yet.
    waiting: WaitingCalls,
    /// Those that wait to hear that the next commit is stored.
    recorders: Vec<oneshot::Sender<()>>,
    /// Whether something waits for the next commit.
    is_urgent: bool,
    /// Whether the running calls stay with this replica, though the partition has moved.
    is_detached: bool,
}

/// A record that the engine is to have.
struct Admitted {
    offset: i64,
    incoming: Incoming,
    takeovers: u32,
    progress: Option<Box<Progress>>,
}

/// Why records that were read are not handed to the engine yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backpressure {
    /// The cause passes soon, or holds up all of the group's partitions alike.
    Shared,
    /// The cause is this partition's own, so other partitions could go on meanwhile.
    Own,
}

/// One partition's share of a commit.
pub(super) struct Commit {
    pub state: CommitState,
    recorders: Vec<oneshot::Sender<()>>,
}

impl Partition {
    pub fn new(
        id: PartitionId,
        content: Content,
        tracker: OffsetTracker,
        (broker, feed, member): (&Arc<Broker>, &Feed, &ThreadWaker),
    ) -> Self {
        let lane = match &content {
            Content::Requests(subject) => feed.requests(subject),
            _ => None,
        };
        let state = State {
            tracker,
            callers: HashMap::default(),
            waiting: WaitingCalls::default(),
            recorders: Vec::new(),
            is_urgent: false,
            is_detached: false,
        };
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

    /// Locks the state, and first brings it up to date with the records that have finished.
    fn lock_state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let finished = std::mem::take(&mut *self.finished.lock());
        for offset in finished {
            state.tracker.done(offset);
            state.callers.remove(&offset);
        }
        state
    }

    pub fn cursor(&self) -> i64 {
        self.lock_state().tracker.cursor()
    }

    /// See [`OffsetTracker::skip_to`].
    pub fn skip_to(&self, position: i64) {
        self.lock_state().tracker.skip_to(position);
    }

    /// See [`OffsetTracker::note_lapse`].
    pub fn note_lapse(&self) {
        self.lock_state().tracker.note_lapse();
    }

    pub fn is_idle(&self) -> bool {
        let state = self.lock_state();
        state.tracker.in_flight() == state.waiting.len()
    }

    pub fn is_urgent(&self) -> bool {
        self.lock_state().is_urgent
    }

    fn room(&self) -> Result<Room, Backpressure> {
        if self.lease.is_paused() || self.lease.is_recalled() {
            return Err(Backpressure::Own);
        }
        if self.content == Content::ServiceRequests {
            // Its calls first join the waiting ones, which have a limit of their own.
            return Ok(Room { messages: BATCH, bytes: usize::MAX });
        }
        let has_own_lane = matches!(self.content, Content::Requests(_));
        self.lane.room().ok_or(if has_own_lane { Backpressure::Own } else { Backpressure::Shared })
    }

    /// Whether it is worth fetching from `offset` again.
    pub fn would_take(&self, offset: i64) -> bool {
        self.room() != Err(Backpressure::Own) && self.lock_state().tracker.has_room_for(offset)
    }

    /// Hands the engine as many of `records` as it may have, and says why if some are left.
    pub fn deliver(self: &Arc<Self>, records: &mut Prefetch) -> Result<(), Backpressure> {
        let room = self.room()?;
        let most = records.len().min(room.messages).min(BATCH);
        let (mut batch, mut defective, mut bytes) = (Vec::with_capacity(most), Vec::new(), 0);
        let mut state = self.lock_state();
        // This is checked under the lock, so that nothing is handed over once the member has seen
        // the partition idle.
        let mut outcome = if self.lease.is_recalled() { Err(Backpressure::Own) } else { Ok(()) };
        while outcome.is_ok()
            && batch.len() < most
            && bytes < room.bytes
            && let Some(offset) = records.first_offset()
        {
            if self.serial_reader.is_some() && state.tracker.in_flight() > 0
                || state.waiting.is_full()
            {
                outcome = Err(Backpressure::Shared);
                break;
            }
            match state.tracker.admit(offset) {
                Admission::Skip => drop(records.pop()),
                Admission::Deliver { mut takeovers, progress } => {
                    let Some(mut incoming) = records.pop() else { break };
                    state.tracker.note_read(offset, incoming.timestamp);
                    if incoming.call.as_ref().is_some_and(|call| call.may_have_run) {
                        takeovers = takeovers.max(1);
                    }
                    state
                        .callers
                        .extend(self.take_caller(&mut incoming).map(|caller| (offset, caller)));
                    let admitted = Admitted { offset, incoming, takeovers, progress };
                    if admitted.incoming.defect.is_some() && self.content != Content::Events {
                        defective.push(self.delivery(admitted));
                    } else if self.content == Content::ServiceRequests {
                        state.waiting.push(admitted);
                    } else {
                        bytes += admitted.incoming.envelope.size();
                        batch.push(admitted);
                    }
                }
                Admission::Full if !state.waiting.is_empty() => outcome = Err(Backpressure::Shared),
                Admission::Full => outcome = Err(Backpressure::Own),
                Admission::AwaitCommit => {
                    outcome = Err(Backpressure::Shared);
                    if !std::mem::replace(&mut state.is_urgent, true) {
                        self.member.wake();
                    }
                }
            }
        }
        drop(state);
        self.push(&self.lane, Room { messages: batch.len(), bytes }, batch);
        self.feed.events().push(defective);
        outcome
    }

    /// The state must not be locked, since a lane that has closed releases the batch at once.
    fn push(self: &Arc<Self>, lane: &Lane, size: Room, batch: Vec<Admitted>) {
        let partition = Arc::clone(self);
        lane.push_with(size, move || {
            batch.into_iter().map(|admitted| partition.delivery(admitted)).collect()
        });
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

    /// Prepares the last commit. With `detach`, running calls stay with this replica.
    pub fn close(&self, detach: bool) {
        let mut state = self.lock_state();
        for offset in state.waiting.clear() {
            state.tracker.release(offset);
            state.callers.remove(&offset);
        }
        if detach {
            state.is_detached = true;
            state.tracker.detach();
        }
        state.tracker.close();
    }

    pub fn begin_commit(&self, always: bool) -> Option<Commit> {
        let mut state = self.lock_state();
        state.is_urgent = false;
        let changed = state.tracker.take_changes(always)?;
        Some(Commit { state: changed, recorders: std::mem::take(&mut state.recorders) })
    }

    pub fn end_commit(&self, commit: Commit, is_stored: bool) {
        self.lock_state().tracker.committed(&commit.state, is_stored);
        if is_stored {
            for recorder in commit.recorders {
                let _ = recorder.send(());
            }
        }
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
            reader.wake();
        }
    }

    fn reply(&self, tag: u64, reply: Reply) {
        let Some(caller) = self.lock_state().callers.remove(&(tag as i64)) else {
            return self.done(tag);
        };
        let finished = Arc::clone(&self.finished);
        self.answer(caller, reply, move || finished.lock().push(tag as i64));
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        let offset = tag as i64;
        let mut state = self.lock_state();
        if let Some(progress) = progress {
            state.tracker.note(offset, progress);
        }
        state.tracker.release(offset);
        let (caller, is_detached) = (state.callers.remove(&offset), state.is_detached);
        drop(state);
        // No other replica will run a call that was detached, so its caller gets an error.
        if is_detached && let Some(caller) = caller {
            let why = "the responder gave the call up while its partition moved";
            self.answer(caller, Err(Error::new(ErrorKind::Shutdown, why)), || {});
        }
        // A log cannot give one record again, so the partition is let go and claimed anew.
        if self.lease.is_held(Instant::now()) {
            self.lease.recall();
            self.member.wake();
        }
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.lock_state().tracker.note(tag as i64, progress);
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        let (recorder, stored) = oneshot::channel();
        {
            let mut state = self.lock_state();
            state.tracker.note(tag as i64, progress);
            state.recorders.push(recorder);
            state.is_urgent = true;
        }
        self.member.wake();
        let limit = self.broker.identity.settings.publish_timeout;
        let stored = tokio::time::timeout(limit, stored).await.ok().and_then(Result::ok);
        stored.ok_or_else(|| unavailable("commit", "Kafka did not confirm it"))
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        let (topic, partition) = &self.id;
        let record = self.broker.format.dead_letter(&format!("{topic}:{partition}:{tag}"), letter);
        let place = self.broker.format.dead_letter_place(&self.broker.identity.service);
        self.broker.write(place, record).await.map(drop)
    }
}
