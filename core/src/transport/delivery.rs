//! A message that was read, and the right to settle it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Lease, Reply};
use crate::{Envelope, Error, ErrorKind, Result};

/// A message on its way from a transport to the engine. Dropping it means redelivery.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message.
    pub envelope: Arc<Envelope>,
    /// Settles it.
    pub receipt: Receipt,
    /// How far earlier deliveries got, if the transport has a record of that.
    pub progress: Option<Box<Progress>>,
    /// How many replicas died while they held it. Clean stops and rebalances do not count.
    pub takeovers: u32,
    /// Why it does not decode. Push such a delivery as an event; it becomes a dead letter.
    pub defect: Option<Box<str>>,
    /// Set in place of `defect` if only a later release can read it. The engine reports a stall, and
    /// holds it until it can give it back. Push it as an event; its envelope may be a stand-in.
    ///
    /// Later events with its key and lease wait with it. Give it an empty key if its key is unknown.
    pub newer_format: bool,
}

impl Delivery {
    /// A first delivery.
    pub fn new(envelope: impl Into<Arc<Envelope>>, receipt: Receipt) -> Self {
        Self {
            envelope: envelope.into(),
            receipt,
            progress: None,
            takeovers: 0,
            defect: None,
            newer_format: false,
        }
    }
}

/// What has happened to an unsettled event. A transport stores it and gives it back unread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    /// The most failed runs that any one handler has had.
    pub attempts: u32,
    /// Each handler that has failed or finished, under a key that the engine derives from its route.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub handlers: BTreeMap<SmolStr, HandlerProgress>,
    /// The names of finished handlers, in a record that release 0.1.0 wrote.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub finished: Vec<SmolStr>,
    /// A run was cut off before it ended.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    /// Patterns that were handed a copy of their own, so that their handlers do not run for this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_copies: Vec<SmolStr>,
    /// The handler that was started alone and has not come back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub solo: Option<SoloRun>,
}

/// How far one handler got with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HandlerProgress {
    /// It has failed this many runs.
    Failed(u32),
    /// It has succeeded, or its dead letter is written.
    Finished,
}

/// The record that tells a message that kills its process from its neighbours.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SoloRun {
    /// The handler that was started.
    pub handler: SmolStr,
    /// How often in a row.
    pub starts: u32,
}

/// An event that a service gave up on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The event as it was delivered.
    pub envelope: Envelope,
    /// The handler that failed, or `None` if none could run.
    pub handler: Option<SmolStr>,
    /// The last error, at most 4 KiB.
    pub error: String,
    /// How often the handler ran.
    pub attempts: u32,
    /// When the service gave up, in Unix milliseconds.
    pub failed_at: u64,
}

impl DeadLetter {
    /// A letter that fails now, for an event that no handler has run for.
    pub fn new(envelope: Envelope, error: impl Into<String>) -> Self {
        Self {
            envelope,
            handler: None,
            error: error.into(),
            attempts: 0,
            failed_at: Envelope::now(),
        }
    }
}

/// Settles the messages of one batch, stream or partition, each known by a tag.
///
/// Exactly one of [`done`](Self::done), [`reply`](Self::reply) and [`release`](Self::release) is
/// called for each delivery, also after its lease was lost. They must not block: queue the write.
#[async_trait]
pub trait Settle: Send + Sync + 'static {
    /// The lease under which the messages are held.
    fn lease(&self) -> &Lease;

    /// The message needs no more work.
    fn done(&self, tag: u64);

    /// Sends `reply` to the request's caller, after which the request is done.
    fn reply(&self, tag: u64, reply: Reply);

    /// Gives the message back at no attempt's cost. `None` leaves its progress as it was.
    fn release(&self, tag: u64, progress: Option<Progress>);

    /// Stores the event's progress soon, so that it survives a takeover. By default it does not.
    fn note(&self, _tag: u64, _progress: Progress) {}

    /// Returns once the broker has the event's progress, and every earlier `done`.
    ///
    /// Only a transport that counts [`takeovers`](Delivery::takeovers) needs it.
    async fn record(&self, _tag: u64, _progress: Progress) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this transport stores no progress"))
    }

    /// Returns once the broker has the dead letter. The engine tries again after an error.
    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()>;
}

/// The right to settle one message, once. Dropping it releases the message.
pub struct Receipt {
    settler: Arc<dyn Settle>,
    tag: u64,
    settled: bool,
}

impl Receipt {
    /// The receipt of the message that `settler` knows by `tag`.
    pub fn new(settler: Arc<dyn Settle>, tag: u64) -> Self {
        Self { settler, tag, settled: false }
    }

    /// The lease under which the message is held.
    pub fn lease(&self) -> &Lease {
        self.settler.lease()
    }

    /// The settler and tag, for what does not settle the message.
    pub fn parts(&self) -> (&Arc<dyn Settle>, u64) {
        (&self.settler, self.tag)
    }

    /// See [`Settle::done`].
    pub fn done(mut self) {
        self.settled = true;
        self.settler.done(self.tag);
    }

    /// See [`Settle::reply`].
    pub fn reply(mut self, reply: Reply) {
        self.settled = true;
        self.settler.reply(self.tag, reply);
    }

    /// See [`Settle::release`].
    pub fn release(mut self, progress: Option<Progress>) {
        self.settled = true;
        self.settler.release(self.tag, progress);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if !self.settled {
            self.settler.release(self.tag, None);
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receipt").field(&self.tag).finish()
    }
}
