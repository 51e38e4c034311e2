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
    batches: VecDeque<Parcel>,
    offered: Room,
    /// In `batches`.
    queued: Room,
    closed: bool,
    changes: Changes,
}

/// A batch that the engine has yet to take. Dropping it releases its messages.
struct Parcel {
    size: Room,
    unpack: Option<Box<dyn FnOnce() -> Vec<Delivery> + Send>>,
}

impl Parcel {
    fn unpack(&mut self) -> Vec<Delivery> {
        self.unpack.take().map(|unpack| unpack()).unwrap_or_default()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.unpack();
    }
}

impl fmt::Debug for Parcel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.size.fmt(f)
    }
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
        if state.closed { None } else { state.offered.less(state.queued) }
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
        let bytes = batch.iter().map(|delivery| delivery.envelope.size()).sum();
        self.push_with(Room { messages: batch.len(), bytes }, || batch);
    }

    /// As [`push`](Self::push), for deliveries of this `size` that `unpack` makes on the engine's
    /// thread. A reader with a thread of its own gains by it: allocators are slow to free what
    /// another thread has allocated.
    pub fn push_with(&self, size: Room, unpack: impl FnOnce() -> Vec<Delivery> + Send + 'static) {
        if size.messages == 0 {
            return;
        }
        let parcel = Parcel { size, unpack: Some(Box::new(unpack)) };
        let mut state = self.0.state.lock();
        if state.closed {
            return;
        }
        state.queued.messages += size.messages;
        state.queued.bytes += size.bytes;
        state.batches.push_back(parcel);
        drop(state);
        self.0.arrival.notify_one();
    }

    /// The oldest batch. It goes on counting against the room until the next `offer`.
    pub(crate) fn take(&self) -> Option<Vec<Delivery>> {
        let mut state = self.0.state.lock();
        let mut parcel = state.batches.pop_front()?;
        state.queued.messages -= parcel.size.messages;
        state.queued.bytes -= parcel.size.bytes;
        state.offered = state.offered.less(parcel.size).unwrap_or_default();
        let Changes(changes) = state.changes.clone();
        // A change may settle a delivery, which calls into the transport.
        drop(state);
        Some(changes.iter().fold(parcel.unpack(), |batch, change| change(batch)))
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
