//! The one file to which every process appends what it does.
//!
//! The order of its lines is the order in which things happened, so no check of order needs a clock.

use std::{
    fmt,
    fs::File,
    io::{BufReader, Read, Write},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{Fault, actor::Role};

/// Lines have one length that divides a page, so that SIGKILL cannot tear one.
const LINE: usize = 64;
const FILE: &str = "history";

/// Tells processes apart. The harness is 0.
pub type ActorId = u32;

/// Milliseconds since the stage was set.
pub type Millis = u64;

/// What a lane sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Events whose key is the lane.
    Keyed,
    /// Events with no key.
    Unkeyed,
    /// Keyed events that go through the outbox.
    Row,
    /// Calls.
    Call,
    /// Events that billing has no handler for after a rollback. Their keys promise no order.
    Reversal,
}

/// Names a message by its lane, which sends in order, and its place there.
///
/// Its decimal digits are the actor, the kind (1), the lane (3) and the place (7).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tag(pub u64);

impl Tag {
    const PLACES: u64 = 10_000_000;

    /// The first message of a lane.
    pub fn first(actor: ActorId, kind: Kind, lane: u64) -> Self {
        Self((u64::from(actor) * 10_000 + kind as u64 * 1000 + lane) * Self::PLACES)
    }

    /// The message that comes `places` later in the lane.
    pub fn after(self, places: usize) -> Self {
        Self(self.0 + places as u64)
    }

    /// The first message of its lane.
    pub fn lane(self) -> Self {
        Self(self.0 - self.0 % Self::PLACES)
    }

    /// How many messages are before it in its lane.
    pub fn place(self) -> usize {
        (self.0 % Self::PLACES) as usize
    }

    /// What its lane sends.
    pub fn kind(self) -> Kind {
        let kinds = [Kind::Keyed, Kind::Unkeyed, Kind::Row, Kind::Call, Kind::Reversal];
        kinds[(self.0 / Self::PLACES / 1000 % 10) as usize]
    }

    /// Its key, if it has one whose order must hold.
    pub fn key(self) -> Option<u64> {
        matches!(self.kind(), Kind::Keyed | Kind::Row).then_some(self.0 / Self::PLACES)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a handler's run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// It succeeded.
    Handled,
    /// It failed, and has attempts left.
    Failed,
    /// It failed for good.
    GaveUp,
    /// Its future was dropped.
    Cancelled,
}

/// Something that happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    /// A process is about to start.
    Spawned(ActorId, Role),
    /// It is about to get SIGKILL.
    Killed(ActorId),
    /// It has died of that.
    Gone(ActorId),
    /// It is about to get SIGSTOP.
    Frozen(ActorId),
    /// It has had SIGCONT.
    Thawed(ActorId),
    /// It panicked, or ended by itself.
    Crashed(ActorId),
    /// The writer's runtime has stood still for so long.
    Stalled(Millis),
    /// Whether the writer is now ready and names no stall. It is not while it starts.
    Healthy(bool),
    /// The writer has counted a loss of data.
    LossReported,
    /// The writer has had SIGTERM, and reports its health no more.
    Stopping,
    /// Whether billing is sure to have a replica with the pattern of reversals from now on.
    PatternRuns(bool),
    /// A fault is about to begin.
    Fault(Fault),
    /// Nothing more is done to keep it up.
    Lifted(Fault),
    /// An emit or a transaction's commit returned `Ok`.
    Confirmed(Tag),
    /// A handler began this attempt.
    Started(Tag, u32),
    /// It ended.
    Ended(Tag, End),
    /// A request's handler ran.
    Served(Tag),
    /// The first call got the reply to the second.
    Answered(Tag, Tag),
    /// A call timed out or could not be sent.
    Unanswered(Tag),
    /// The writer has handled so many events, of which it records nothing else.
    Counted(u64),
    /// At the end: the transaction that emitted this is in the database.
    Committed(Tag),
    /// At the end: an inbox's handler left this row. Rows come in the order of their insertion.
    Effect(Tag),
    /// At the end: the service has this dead letter.
    DeadLetter(Role, Tag),
    /// At the end: the broker or the outbox still holds so many events for this service.
    Pending(Role, u64),
}

/// A line of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// When it was written.
    pub at: Millis,
    /// Who wrote it.
    pub actor: ActorId,
    /// What happened.
    pub fact: Fact,
}

/// Appends to the history.
#[derive(Clone, Debug)]
pub struct Recorder {
    file: Arc<File>,
    origin: SystemTime,
    actor: ActorId,
}

impl Recorder {
    pub(super) fn open(directory: &Path, origin: SystemTime, actor: ActorId) -> Self {
        let file = File::options().create(true).append(true).open(directory.join(FILE));
        Self { file: Arc::new(file.expect("open the history")), origin, actor }
    }

    /// The present, as the history counts it.
    pub fn now(&self) -> Millis {
        self.origin.elapsed().unwrap_or_default().as_millis() as Millis
    }

    /// Returns once the kernel has the line, which then outlives this process.
    pub fn record(&self, fact: Fact) {
        let mut line = [b' '; LINE];
        line[LINE - 1] = b'\n';
        serde_json::to_writer(&mut line[..LINE - 1], &(self.now(), self.actor, fact))
            .expect("a fact fits in a line");
        (&*self.file).write_all(&line).expect("write the history");
    }
}

/// Reads the history. After its end it gives what has been added since.
#[derive(Debug)]
pub struct Reader(BufReader<File>);

impl Reader {
    pub(super) fn open(directory: &Path) -> Self {
        Self(BufReader::new(File::open(directory.join(FILE)).expect("open the history")))
    }
}

impl Iterator for Reader {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        let mut line = [0; LINE];
        self.0.read_exact(&mut line).ok()?;
        let (at, actor, fact) = serde_json::from_slice(&line).expect("a whole line of history");
        Some(Entry { at, actor, fact })
    }
}
