//! What a transport gives the consumer to read, and a stream of it that is being read.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use async_trait::async_trait;
use postroad_core::{
    MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, Feed, Lane, Lease, Progress, Receipt, Reply, Room, Settle},
};

use super::{
    acks::Acknowledger,
    pending::{PendingStream, Record},
};
use crate::{
    clock::BrokerClock,
    names::{Topic, TopicKeys},
    script::Call,
    shared::Shared,
    wire::{Entry, EntryId, Fields},
    writer::{Destination, Encoding, Writers},
};

/// So many deliveries are pushed together. They stay in the cache while the engine works through them.
pub(crate) const DELIVERIES_AT_ONCE: usize = 128;

/// An entry, and what is known of its earlier deliveries.
pub(crate) struct Arrival {
    pub entry: Entry,
    pub takeovers: u32,
    pub record: Option<Record>,
}

/// The entry in which an event was read.
pub(crate) struct Origin<'a> {
    pub stream: &'a str,
    pub id: EntryId,
}

/// What the entries of a source hold, and how its messages are answered and given up.
#[async_trait]
pub(crate) trait EntryFormat: Send + Sync {
    /// Adds the entries to the stream's pending ones, and hands their open messages to the engine.
    /// Returns how many messages they held. `clock` is that of the stream's server.
    fn deliver(
        &self,
        stream: &Arc<LeasedStream>,
        arrivals: &mut dyn Iterator<Item = Arrival>,
        clock: &BrokerClock,
    ) -> usize;

    fn reply(&self, address: SmolStr, id: &MessageId, reply: &Reply) -> (Destination, Encoding);

    async fn dead_letter(&self, origin: Origin<'_>, letter: &DeadLetter) -> Result<Fields>;

    /// How much of a topic's stream may be read, given the room that the engine has for events.
    fn room(&self, _stream: &LeasedStream, events_room: Option<Room>) -> Option<Room> {
        events_room
    }

    /// Whether entries that another holder left must be delivered before any newer one is read.
    fn keeps_order(&self) -> bool {
        false
    }

    /// The most entries that one read takes of a backlog whose entries hold few messages each.
    fn most_small_entries(&self) -> usize {
        64
    }

    /// Tells the operations `renew` and `claim` how to treat a group that has other programs in it.
    fn add_group_rules(&self, call: Call) -> Call {
        call
    }
}

/// Streams that are leased together: a topic, or the request streams of one first segment.
#[derive(Clone)]
pub(crate) struct Source {
    pub keys: TopicKeys,
    /// It is `None` for requests.
    pub topic: Option<Topic>,
    pub group: SmolStr,
    /// The streams that every replica reads, each with its lane. The shards are not among them.
    pub streams: Vec<(Arc<str>, Lane)>,
    pub format: Arc<dyn EntryFormat>,
    /// Whether a new service that starts from now skips what the topic holds.
    pub is_history: bool,
    /// The keys that are deleted some time after the source's last reader has stopped.
    pub expiring_keys: Vec<String>,
}

impl Source {
    pub fn of_topic(
        shared: &Shared,
        feed: &Feed,
        topic: Topic,
        format: Arc<dyn EntryFormat>,
    ) -> Self {
        let keys = shared.keys.topic(&topic);
        Self {
            streams: vec![(keys.stream().into(), feed.events().clone())],
            keys,
            // What was sent to the service itself is never skipped.
            is_history: topic.owner().is_none(),
            topic: Some(topic),
            group: shared.identity.service.clone(),
            format,
            expiring_keys: Vec::new(),
        }
    }

    /// The sources for the calls to `subjects` that are addressed to one of `targets`.
    pub fn of_requests(
        shared: &Shared,
        feed: &Feed,
        subjects: &[Subject],
        targets: &[Option<&str>],
        group: &str,
        format: Arc<dyn EntryFormat>,
    ) -> Vec<Self> {
        let mut by_segment = BTreeMap::new();
        for subject in subjects {
            let Some(lane) = feed.requests(subject) else { continue };
            let source = by_segment.entry(subject.first_segment()).or_insert_with(|| {
                let keys = shared.keys.namespace().calls(subject);
                Self {
                    expiring_keys: vec![keys.replicas(group), keys.progress(group)],
                    keys,
                    topic: None,
                    group: group.into(),
                    streams: Vec::new(),
                    format: Arc::clone(&format),
                    is_history: false,
                }
            });
            for &target in targets {
                source.streams.push((shared.keys.requests(subject, target).into(), lane.clone()));
            }
        }
        by_segment.into_values().collect()
    }

    pub fn stream_keys(&self) -> Vec<&str> {
        self.streams.iter().map(|(key, _)| &**key).collect()
    }
}

/// One stream under one lease. The engine settles the stream's messages through it.
pub(crate) struct LeasedStream {
    pub source: Arc<Source>,
    pub pending: Arc<PendingStream>,
    pub lane: Lane,
    /// The last read did not reach the stream's end, or there has been no read for a while.
    pub(super) has_backlog: AtomicBool,
    pub(super) is_being_read: AtomicBool,
    /// No events are wanted of it yet, since a replica that may have died has earlier ones.
    pub(super) awaits_predecessor: AtomicBool,
    acks: Arc<Acknowledger>,
    writers: Arc<Writers>,
    this: Weak<Self>,
}

impl LeasedStream {
    pub(super) fn new(
        source: Arc<Source>,
        key: Arc<str>,
        lane: Lane,
        lease: Lease,
        acks: Arc<Acknowledger>,
        writers: Arc<Writers>,
    ) -> Arc<Self> {
        let pending = PendingStream::new(
            key,
            lease,
            source.topic.clone(),
            source.group.clone(),
            source.keys.progress(&source.group),
            Arc::clone(&acks.changed),
        );
        Arc::new_cyclic(|this| Self {
            source,
            pending,
            lane,
            has_backlog: true.into(),
            is_being_read: false.into(),
            awaits_predecessor: false.into(),
            acks,
            writers,
            this: this.clone(),
        })
    }

    pub fn key(&self) -> &str {
        &self.pending.key
    }

    pub fn receipt(self: &Arc<Self>, tag: u64) -> Receipt {
        Receipt::new(Arc::clone(self) as _, tag)
    }

    /// Has the reader look for the entries of its earlier name before it reads on, if their order
    /// matters. Otherwise the next renewal finds them.
    pub(super) fn claim_first_if_ordered(&self) {
        self.pending.has_unclaimed.fetch_or(self.source.format.keeps_order(), SeqCst);
    }

    /// Whether no read is in flight, and Redis knows of every entry that it is settled.
    pub(super) fn is_idle(&self) -> bool {
        !self.is_being_read.load(SeqCst) && self.pending.size().messages == 0
    }
}

#[async_trait]
impl Settle for LeasedStream {
    fn lease(&self) -> &Lease {
        &self.pending.lease
    }

    fn done(&self, tag: u64) {
        self.pending.done(tag);
    }

    fn reply(&self, tag: u64, reply: Reply) {
        match self.pending.caller(tag).zip(self.this.upgrade()) {
            Some(((address, id), this)) => {
                let route = self.source.format.reply(address, &id, &reply);
                self.writers.add_reply(route, id, reply, this, tag);
            }
            None => self.done(tag),
        }
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        self.pending.release(tag, progress);
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.pending.save_progress(tag, progress);
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        self.pending.save_progress(tag, progress);
        self.acks.flush().await
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        let origin =
            Origin { stream: self.key(), id: self.pending.entry_id(tag).unwrap_or_default() };
        let fields = self.source.format.dead_letter(origin, letter);
        self.acks.write_dead_letter(letter.envelope.size(), fields).await
    }
}
