//! The channel from a transport to the engine, which says how much it has room for.

use std::{collections::VecDeque, fmt, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::{Delivery, Lease, Subscriptions};
use crate::Subject;

/// The engine's end of a [`Feed`].
#[derive(Debug)]
pub struct Deliveries(pub(crate) Feed);

impl Deliveries {
    /// A channel with a lane for events and one for each request subject. `listen` keeps the feed
    /// and returns the deliveries. There is no room until the engine has started.
    pub fn channel(wanted: &Subscriptions) -> (Feed, Self) {
        let room = watch::Sender::new(());
        let lane = || {
            Lane(Arc::new(LaneInner {
                state: Mutex::default(),
                arrival: Notify::new(),
                room: room.clone(),
            }))
        };
        let feed = Feed(Arc::new(FeedInner {
            events: lane(),
            requests: wanted.requests.iter().map(|subject| (subject.clone(), lane())).collect(),
            room,
            leases: watch::Sender::new(()),
            stop: CancellationToken::new(),
        }));
        (feed.clone(), Self(feed))
    }

    /// Passes each batch through `change` on its way to the engine, for a transport that wraps another.
    #[must_use]
    pub fn map(
        self,
        change: impl Fn(Vec<Delivery>) -> Vec<Delivery> + Send + Sync + 'static,
    ) -> Self {
        let change: Arc<Change> = Arc::new(change);
        for lane in self.0.0.requests.values().chain([self.0.events()]) {
            lane.0.state.lock().changes.0.push(Arc::clone(&change));
        }
        self
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// A transport's end of the channel to the engine.
#[derive(Clone, Debug)]
pub struct Feed(Arc<FeedInner>);

#[derive(Debug)]
struct FeedInner {
    events: Lane,
    requests: HashMap<Subject, Lane>,
    room: watch::Sender<()>,
    leases: watch::Sender<()>,
    stop: CancellationToken,
}

impl Feed {
    /// The lane of all events.
    pub fn events(&self) -> &Lane {
        &self.0.events
    }

    /// The lane of one request subject, if it was wanted.
    pub fn requests(&self, subject: &Subject) -> Option<&Lane> {
        self.0.requests.get(subject)
    }

    /// A new lease, which does not run out until it is first renewed.
    pub fn lease(&self) -> Lease {
        Lease::new(self.0.leases.clone())
    }

    /// Wakes a reader that serves several lanes or leases.
    pub fn watch_room(&self) -> RoomWatch {
        RoomWatch(self.0.room.subscribe())
    }

    /// Whether the app is stopping. Read no more then, but keep leases and replies alive.
    pub fn is_stopped(&self) -> bool {
        self.0.stop.is_cancelled()
    }

    /// Waits until [`is_stopped`](Self::is_stopped).
    pub async fn stopped(&self) {
        self.0.stop.cancelled().await;
    }

    pub(crate) fn stop(&self) {
        for lane in self.0.requests.values().chain([&self.0.events]) {
            lane.close();
        }
        self.0.stop.cancel();
    }

    pub(crate) fn watch_leases(&self) -> watch::Receiver<()> {
        self.0.leases.subscribe()
    }
}

/// Tells when a full lane has room again, or a paused lease may be read again.
#[derive(Debug)]
pub struct RoomWatch(watch::Receiver<()>);

impl RoomWatch {
    /// Returns at once if that has happened since the last call.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// How much more the engine wants. One batch may go over it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// In messages.
    pub messages: usize,
    /// In bytes.
    pub bytes: usize,
}

impl Room {
    /// The room that both have.
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        Self { messages: self.messages.min(other.messages), bytes: self.bytes.min(other.bytes) }
    }

    /// What is left once `used` is taken, if anything.
    pub fn less(self, used: Self) -> Option<Self> {
        let messages = self.messages.checked_sub(used.messages).filter(|&left| left > 0)?;
        let bytes = self.bytes.checked_sub(used.bytes).filter(|&left| left > 0)?;
        Some(Self { messages, bytes })
    }
}

/// Deliveries that compete for the same handler slots.
#[derive(Clone, Debug)]
pub struct Lane(Arc<LaneInner>);

#[derive(Debug)]
struct LaneInner {
    state: Mutex<LaneState>,
    arrival: Notify,
    room: watch::Sender<()>,
}

#[derive(Debug, Default)]
struct LaneState {
    batches: VecDeque<Vec<Delivery>>,
    offered: Room,
    /// In `batches`.
    queued: Room,
    closed: bool,
    changes: Changes,
}

type Change = dyn Fn(Vec<Delivery>) -> Vec<Delivery> + Send + Sync;

/// What [`Deliveries::map`] was given, innermost first.
#[derive(Clone, Default)]
struct Changes(Vec<Arc<Change>>);

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.len().fmt(f)
    }
}

impl Lane {
    /// How much to read now, or `None` to leave the backlog in the broker.
    pub fn room(&self) -> Option<Room> {
        let state = self.0.state.lock();
        state.offered.less(state.queued).filter(|_| !state.closed)
    }

    /// Waits for room. After [`Feed::stopped`] none ever comes.
    pub async fn wait_for_room(&self) -> Room {
        let mut watch = RoomWatch(self.0.room.subscribe());
        loop {
            match self.room() {
                Some(room) => return room,
                None => watch.changed().await,
            }
        }
    }

    /// Hands deliveries to the engine, in order. Once the feed has stopped they are released at
    /// once, so hold no lock that [`Settle::release`](super::Settle::release) takes.
    pub fn push(&self, batch: Vec<Delivery>) {
        let size = measure(&batch);
        let mut state = self.0.state.lock();
        if state.closed || batch.is_empty() {
            return;
        }
        state.queued.messages += size.messages;
        state.queued.bytes += size.bytes;
        state.batches.push_back(batch);
        drop(state);
        self.0.arrival.notify_one();
    }

    /// The oldest batch. It goes on counting against the room until the next `offer`.
    pub(crate) fn take(&self) -> Option<Vec<Delivery>> {
        let mut state = self.0.state.lock();
        let batch = state.batches.pop_front()?;
        let size = measure(&batch);
        state.queued.messages -= size.messages;
        state.queued.bytes -= size.bytes;
        state.offered = state.offered.less(size).unwrap_or_default();
        let Changes(changes) = state.changes.clone();
        // A change may settle a delivery, which calls into the transport.
        drop(state);
        Some(changes.iter().fold(batch, |batch, change| change(batch)))
    }

    pub(crate) async fn arrival(&self) {
        self.0.arrival.notified().await;
    }

    pub(crate) fn offer(&self, room: Room) {
        let mut state = self.0.state.lock();
        let was_full = state.offered.less(state.queued).is_none();
        state.offered = room;
        let has_room = room.less(state.queued).is_some();
        drop(state);
        if was_full && has_room {
            self.announce_room();
        }
    }

    pub(crate) fn announce_room(&self) {
        self.0.room.send_replace(());
    }

    fn close(&self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        let unread = std::mem::take(&mut state.batches);
        // Releasing calls into the transport, which may be pushing.
        drop(state);
        drop(unread);
    }
}

fn measure(batch: &[Delivery]) -> Room {
    let bytes = batch.iter().map(|delivery| delivery.envelope.size()).sum();
    Room { messages: batch.len(), bytes }
}
