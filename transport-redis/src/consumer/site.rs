//! All that a replica reads in one slot.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use postroad_core::{
    Pattern, Result, SmolStr, Subject,
    transport::{Feed, Lane, Subscriptions},
};
use tokio::sync::watch;

use super::{holding::Holding, keeper::Keeper, ledger::Ledger, reader};
use crate::{
    clock::BrokerClock,
    connection::Slot,
    hub::Hub,
    names::{Family, FamilyKeys},
};

/// Streams that one reader takes together, which must share a group name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Events,
    Shards,
    Requests,
}

/// Streams that are leased together: a family, or the request streams of one first segment.
pub(super) struct Source {
    pub keys: FamilyKeys,
    /// `None` for requests.
    pub family: Option<Family>,
    pub group: SmolStr,
    /// Those that every replica reads, so not the shards.
    pub streams: Vec<(Arc<str>, Lane)>,
    /// The replica's event patterns, where the stream is a peer's.
    pub patterns: Vec<Pattern>,
    /// The lanes of the requests that come among the events, as in BunSane's inbox.
    pub request_lanes: Vec<Lane>,
}

impl Source {
    pub fn of_events(hub: &Hub, family: Family, wanted: &Subscriptions, feed: &Feed) -> Self {
        let keys = hub.names.family(&family);
        let streams = vec![(keys.stream().into(), feed.events().clone())];
        let patterns = if keys.is_foreign() { wanted.events.clone() } else { Vec::new() };
        let is_mixed = keys.is_foreign() && matches!(family, Family::Inbox(_));
        let lanes = wanted.requests.iter().filter_map(|subject| feed.requests(subject));
        let request_lanes = lanes.filter(|_| is_mixed).cloned().collect();
        let group = hub.identity.service.clone();
        Self { keys, family: Some(family), group, streams, patterns, request_lanes }
    }

    pub fn of_requests(hub: &Hub, subjects: &[Subject], feed: &Feed) -> Vec<Self> {
        let mut by_segment = BTreeMap::new();
        for (subject, lane) in
            subjects.iter().filter_map(|subject| Some((subject, feed.requests(subject)?)))
        {
            for stream in hub.names.served_requests(subject, &hub.identity.service) {
                let source = by_segment.entry(subject.first_segment()).or_insert_with(|| Self {
                    keys: hub.names.calls(subject),
                    family: None,
                    group: hub.names.responders(&hub.identity.service).into(),
                    streams: Vec::new(),
                    patterns: Vec::new(),
                    request_lanes: Vec::new(),
                });
                source.streams.push((stream.into(), lane.clone()));
            }
        }
        by_segment.into_values().collect()
    }

    /// The class of `streams`.
    pub fn class(&self) -> Class {
        if self.family.is_some() { Class::Events } else { Class::Requests }
    }

    pub fn stream_keys(&self) -> Vec<&str> {
        self.streams.iter().map(|(key, _)| &**key).collect()
    }
}

/// What the keeper and one reader share.
#[derive(Default)]
pub(super) struct Post {
    /// Raised when entries may have gone to the present consumer name unseen. The keeper then
    /// finds them under a name that is no longer in use, like those of a dead replica.
    epoch: AtomicU32,
    /// What is pending under an earlier epoch was held under a lease that was lost.
    lease_epoch: AtomicU32,
    pub holdings: watch::Sender<Arc<[Arc<Holding>]>>,
}

pub(super) struct Site {
    pub hub: Arc<Hub>,
    pub slot: Slot,
    pub feed: Feed,
    pub ledger: Arc<Ledger>,
    pub clock: BrokerClock,
    posts: [Post; 3],
    /// Sources that the keeper has yet to take on.
    pub added: Mutex<Vec<Source>>,
    pub keeper: tokio::sync::Mutex<Keeper>,
    is_started: AtomicBool,
}

impl Site {
    pub fn new(hub: Arc<Hub>, slot: Slot, feed: Feed) -> Arc<Self> {
        let ledger = Arc::new(Ledger::new(Arc::clone(&hub), slot));
        let (clock, posts, added, keeper, is_started) = Default::default();
        Arc::new(Self { hub, slot, feed, ledger, clock, posts, added, keeper, is_started })
    }

    pub fn add(&self, source: Source) {
        self.added.lock().push(source);
        self.ledger.poke.notify_one();
    }

    pub fn start(self: &Arc<Self>) {
        if self.is_started.swap(true, SeqCst) {
            return;
        }
        self.hub.spawn("renewing leases in Redis", Arc::clone(self).keep());
        self.hub.spawn("acknowledging to Redis", Arc::clone(&self.ledger).keep_flushing());
        for class in [Class::Events, Class::Shards, Class::Requests] {
            self.hub.spawn("a Redis reader", reader::keep_reading(Arc::clone(self), class));
        }
    }

    pub fn post(&self, class: Class) -> &Post {
        &self.posts[class as usize]
    }

    pub fn consumer(&self, class: Class) -> String {
        format!("pr-{}-{}", self.hub.identity.replica, self.post(class).epoch.load(SeqCst))
    }

    /// The group through which `consumer` reads the class.
    pub fn group(&self, class: Class, consumer: &str) -> SmolStr {
        match class {
            Class::Events => self.hub.identity.service.clone(),
            Class::Shards => format!("{}@{consumer}", self.hub.identity.service).into(),
            Class::Requests => self.hub.names.responders(&self.hub.identity.service).into(),
        }
    }

    pub fn change_consumer(&self, class: Class) {
        self.post(class).epoch.fetch_add(1, SeqCst);
        self.ledger.poke.notify_one();
    }

    /// Changes the consumer, so that its entries come back as ones that may have run.
    pub fn note_lost_lease(&self, class: Class) {
        self.change_consumer(class);
        let post = self.post(class);
        post.lease_epoch.store(post.epoch.load(SeqCst), SeqCst);
    }

    /// The first epoch of the present lease.
    pub fn lease_epoch(&self, class: Class) -> u32 {
        self.post(class).lease_epoch.load(SeqCst)
    }

    pub async fn tend(&self) -> Result<()> {
        self.keeper.lock().await.tend(self).await
    }

    pub async fn leave(&self) -> Result<()> {
        self.keeper.lock().await.leave(self).await
    }
}
