//! The traits that an adapter's author implements.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Frame;
use crate::{
    Error, Result,
    cluster::{Address, Position, Store},
    transport::{Identity, Room},
};

/// How much to read at most. A read may give one message that is larger than `bytes` by itself.
pub type Capacity = Room;

/// Knows where a broker is, and connects to it.
#[async_trait]
pub trait Connector: Send + Sync + 'static {
    /// The kind of broker, such as `nats`. Traces report it as `messaging.system`.
    fn name(&self) -> &'static str;

    /// Connects, and creates what the namespace `identity.settings.namespace` lacks.
    ///
    /// It is called at the start, and again whenever the broker stops answering. Several replicas may
    /// call it at once. An error of the kind `InvalidConfig` fails the start without another try.
    async fn connect(&self, identity: &Identity) -> Result<Box<dyn Broker>>;
}

/// A connection to one namespace of a broker. Its methods are called at the same time as each other,
/// and any of their futures may be dropped at a time limit. It need not reconnect by itself.
///
/// An address exists as soon as it is named, and keeps its messages until [`Inspect`] removes them.
#[async_trait]
pub trait Broker: Store + Inspect + 'static {
    /// Appends the frames in order, and returns once all are durable.
    ///
    /// One replica has one call under way for an address, but other replicas write to it too. A reader
    /// must never see a position before every lower one that the address will ever have.
    ///
    /// A call has at most 1,024 frames, and at most 1 MiB before its last one.
    async fn publish(&self, to: &Address, frames: &[Frame]) -> Result<(), PublishError>;

    /// Refuses a frame that [`publish`](Self::publish) could not store, so that it fails alone.
    fn check(&self, _to: &Address, _frame: &Frame) -> Result<()> {
        Ok(())
    }

    /// The next messages after the position `after`, in order. Reading changes nothing.
    ///
    /// While there are none it may [`Wait`] for one.
    async fn read(
        &self,
        from: &Address,
        after: Position,
        capacity: Capacity,
        wait: Wait,
    ) -> Result<Vec<Stored>>;

    /// Joins a group of readers that share the address's messages, and creates the group if it is new.
    /// A group stays until [`Inspect::delete_group`].
    async fn subscribe(
        &self,
        to: &Address,
        how: &SubscribeOptions,
    ) -> Result<Box<dyn Subscription>>;

    /// The broker's clock, in Unix milliseconds.
    async fn now(&self) -> Result<u64>;

    /// How much history to keep. Override it if your users can choose.
    fn history(&self) -> History {
        History::default()
    }
}

/// One reader in a group. Its methods may run at the same time as each other.
///
/// A [`Tag`] stays valid in a later subscription to the same group, also on a new connection. A replica
/// drops its last subscription to a group only once it holds nothing there, or has died.
#[async_trait]
pub trait Subscription: Send + Sync {
    /// Takes messages that no reader holds, and holds them for [`SubscribeOptions::hold`].
    ///
    /// Those that were released, or whose hold has run out, come first. While there are none it may
    /// [`Wait`] for one. If the group is gone it fails, and `Managed` subscribes again.
    async fn fetch(&self, capacity: Capacity, wait: Wait) -> Result<Vec<Received>>;

    /// Returns once these messages are held for another [`SubscribeOptions::hold`] from now.
    async fn extend(&self, tags: &[Tag]) -> Result<()>;

    /// Returns once the broker has these outcomes. One may be given twice, or for a message that has
    /// been trimmed. `Done` counts whichever delivery its tag names.
    async fn settle(&self, outcomes: &[(Tag, Outcome)]) -> Result<()>;
}

/// Counting and removing, for `status`, dead letters and trimming. Removing what is absent succeeds.
#[async_trait]
pub trait Inspect: Send + Sync {
    /// How many messages the address has after the position `after`.
    async fn count(&self, address: &Address, after: Position) -> Result<u64>;

    /// The position of the address's latest message, or 0 if it never had one. Once it is trimmed
    /// empty, either answer will do.
    ///
    /// It is never asked of an address on which [`delete`](Self::delete) is used.
    async fn last(&self, address: &Address) -> Result<Position>;

    /// How far a group has got, or `None` if there is no such group.
    async fn group(&self, address: &Address, group: &str) -> Result<Option<GroupState>>;

    /// Removes the address's messages up to and including a position, settled or not.
    ///
    /// An address of [`Replies`](super::AddressKind::Replies) that is trimmed up to
    /// [`LAST_POSITION`](super::LAST_POSITION) may be forgotten altogether, positions and all.
    async fn trim(&self, address: &Address, up_to: Position) -> Result<()>;

    /// Removes one message from an address that has no group.
    async fn delete(&self, address: &Address, position: Position) -> Result<()>;

    /// Removes a group. The address's messages stay.
    async fn delete_group(&self, address: &Address, group: &str) -> Result<()>;

    /// Removes all messages, groups and stored values of the namespace.
    async fn delete_namespace(&self) -> Result<()>;
}

/// Why a [`Broker::publish`] failed, which decides whether it is tried again.
#[derive(Debug)]
#[non_exhaustive]
pub enum PublishError {
    /// None of the frames is stored. All are sent again.
    NotSent(Error),
    /// Some frames may be stored, but none without the earlier ones of its [key](Frame::key). Events are
    /// sent again, and requests are not.
    Unconfirmed(Error),
    /// The broker has refused at least one frame. None is sent again.
    Refused(Error),
}

/// An error that says no more leaves open what is stored.
impl From<Error> for PublishError {
    fn from(error: Error) -> Self {
        Self::Unconfirmed(error)
    }
}

/// A message as an address holds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// Its place in the address.
    pub position: Position,
    /// When it was stored, in Unix milliseconds by the broker's clock.
    pub stored_at: u64,
    /// What was published.
    pub frame: Frame,
}

impl Stored {
    /// The message that was stored at `position`, at this time by the broker's clock.
    pub fn new(position: Position, stored_at: u64, frame: Frame) -> Self {
        Self { position, stored_at, frame }
    }
}

/// A message that a [`Subscription`] now holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// The message.
    pub message: Stored,
    /// Names this delivery of it.
    pub tag: Tag,
}

impl Received {
    /// The delivery of `message` that is its group's `delivery`th, counting from 1.
    pub fn new(message: Stored, delivery: u32) -> Self {
        Self { tag: Tag { position: message.position, delivery, receipt: Bytes::new() }, message }
    }

    /// Adds whatever else the broker needs to extend or settle this delivery.
    #[must_use]
    pub fn with_receipt(mut self, receipt: Bytes) -> Self {
        self.tag.receipt = receipt;
        self
    }
}

/// One delivery of a message to a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tag {
    /// The message's position.
    pub position: Position,
    /// How often the group has had the message, this time included.
    pub delivery: u32,
    /// What was given to [`Received::with_receipt`].
    pub receipt: Bytes,
}

/// What becomes of a message that a reader held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The group never gets it again.
    Done,
    /// Any reader of the group may fetch it at once.
    Released,
}

/// Which group to join, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscribeOptions {
    /// The group's name within the address, spelled as one word of an [`Address`].
    pub group: String,
    /// A new group begins with the message after this position.
    pub after: Position,
    /// How long a reader holds a message after it has fetched or extended it.
    pub hold: Duration,
}

impl SubscribeOptions {
    /// The options for joining `group`, which begins with the first message if it is new.
    pub fn new(group: impl Into<String>, hold: Duration) -> Self {
        Self { group: group.into(), after: 0, hold }
    }
}

/// How far a group has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupState {
    /// Every message up to this position is done, or came before the group's beginning.
    pub settled_to: Position,
    /// How many messages were fetched and are not done.
    pub in_flight: u64,
    /// How many were never fetched.
    pub unread: u64,
}

/// How much of a first segment's events is kept once every service has handled them, for services
/// that have yet to start. Whichever limit is reached first applies.
///
/// Events that no service subscribes to, or that wait for a pattern with no replica, get ten times as much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// Default: 100,000.
    pub events: u64,
    /// Default: 32 MiB. It is reckoned from the size of recent events.
    pub bytes: u64,
}

impl History {
    /// This many events, within the default number of bytes.
    pub fn of_events(events: u64) -> Self {
        Self { events, ..Self::default() }
    }
}

impl Default for History {
    fn default() -> Self {
        Self { events: 100_000, bytes: 32 << 20 }
    }
}

/// How long a read that finds nothing may wait for a message.
///
/// Waiting is optional. A read that gives nothing at once is repeated about twenty times a second.
#[derive(Clone, Debug)]
pub struct Wait {
    deadline: Instant,
    stop: CancellationToken,
}

impl Wait {
    pub(super) fn new(limit: Duration, stop: &CancellationToken) -> Self {
        Self { deadline: Instant::now() + limit, stop: stop.clone() }
    }

    /// A wait that is over already.
    pub fn none() -> Self {
        Self::new(Duration::ZERO, &CancellationToken::new())
    }

    /// The time that is left, for a broker that does the waiting itself.
    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Returns when the time is up, or sooner if the app is stopping.
    pub async fn over(&self) {
        if !self.time_left().is_zero() {
            self.stop.run_until_cancelled(tokio::time::sleep_until(self.deadline)).await;
        }
    }
}
