//! What the broker knows of one namespace: its services, and which queue a message belongs in.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use postroad_core::{
    Envelope, Pattern, SmolStr, StartFrom, Subject,
    transport::{DeadLetter, Feed, Lane, Subscriptions},
};
use slab::Slab;
use tokio::{sync::mpsc, time::Instant};

use crate::{
    MemoryBroker,
    brake::Pause,
    history::{self, History},
    link::{Hold, Link},
    queue::{Message, Queue, QueueId, Reader},
};

#[derive(Default)]
pub(crate) struct Namespace {
    pub queues: Slab<Queue>,
    pub segments: HashMap<SmolStr, Segment>,
    pub services: BTreeMap<SmolStr, Service>,
    /// Every subject that was ever served: by anyone, and by each service.
    pub requests: HashMap<(Subject, Option<SmolStr>), QueueId>,
    /// By link id. A crashed one stays until its app stops.
    pub replicas: BTreeMap<u64, Replica>,
    pub dead_letters: HashMap<SmolStr, BTreeMap<u64, DeadLetter>>,
    pub tails: Vec<(Pattern, mpsc::Sender<Arc<Envelope>>)>,
}

/// What came of storing an event.
pub(crate) struct Stored {
    /// How many events that no service subscribes to were trimmed for it.
    pub trimmed: u64,
    pub pause: Option<Box<Pause>>,
}

/// The events whose subjects begin alike.
#[derive(Default)]
pub(crate) struct Segment {
    pub history: History,
    /// A queue for each service that subscribes.
    pub subscribers: Vec<QueueId>,
    pub has_warned: bool,
}

#[derive(Default)]
pub(crate) struct Service {
    /// False while it is only known as the target of events.
    pub has_listened: bool,
    pub patterns: BTreeSet<Pattern>,
    pub queues: BTreeMap<Source, QueueId>,
}

/// Where a service's events come from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Segment(SmolStr),
    Inbox,
    HandOver(Pattern),
}

/// A link that listens.
pub(crate) struct Replica {
    pub broker: MemoryBroker,
    pub link: Arc<Link>,
    pub feed: Feed,
    pub wanted: Subscriptions,
    /// The next to be dealt from first.
    pub reads: VecDeque<QueueId>,
}

impl Replica {
    fn read(&mut self, queues: &mut Slab<Queue>, queue: QueueId, lane: Lane) {
        let (broker, link) = (self.broker.clone(), Arc::clone(&self.link));
        let hold = Arc::new(Hold { broker, link, queue, lease: self.feed.lease() });
        queues[queue].readers.push_back(Reader { lane, hold });
        self.reads.push_back(queue);
    }

    fn read_if_wanted(&mut self, queues: &mut Slab<Queue>, source: &Source, queue: QueueId) {
        let is_wanted = match source {
            Source::Segment(name) => self.wanted.events.iter().any(|own| own.reaches(name)),
            Source::Inbox => true,
            Source::HandOver(pattern) => self.wanted.events.contains(pattern),
        };
        if is_wanted {
            self.read(queues, queue, self.feed.events().clone());
        }
    }

    pub fn runs_as(&self, service: &str) -> bool {
        self.link.identity.service == service && !self.link.has_crashed()
    }
}

impl Namespace {
    pub fn join(&mut self, mut replica: Replica) {
        let link = Arc::clone(&replica.link);
        let name = &link.identity.service;
        let service = self.services.entry(name.clone()).or_default();
        service.has_listened = true;
        service.patterns.extend(replica.wanted.events.iter().cloned());
        for (source, &queue) in &service.queues {
            replica.read_if_wanted(&mut self.queues, source, queue);
        }
        for subject in replica.wanted.requests.clone() {
            let Some(lane) = replica.feed.requests(&subject).cloned() else { continue };
            for target in [None, Some(name.clone())] {
                let queue = self.requests.entry((subject.clone(), target));
                let queue = *queue.or_insert_with(|| self.queues.insert(Queue::default()));
                replica.read(&mut self.queues, queue, lane.clone());
            }
        }
        let is_wanted =
            |segment: &&SmolStr| replica.wanted.events.iter().any(|p| p.reaches(segment));
        let segments: Vec<_> = self.segments.keys().filter(is_wanted).cloned().collect();
        self.replicas.insert(link.id, replica);
        for segment in segments {
            self.subscribe(name, &segment, link.identity.settings.start_from);
        }
    }

    /// The service's queue for `source`, which its replicas read from when it is made.
    pub fn queue(&mut self, service: &SmolStr, source: Source) -> QueueId {
        let queues = &mut self.services.entry(service.clone()).or_default().queues;
        *queues.entry(source).or_insert_with_key(|source| {
            let queue = self.queues.insert(Queue::default());
            for replica in self.replicas.values_mut().filter(|replica| replica.runs_as(service)) {
                replica.read_if_wanted(&mut self.queues, source, queue);
            }
            queue
        })
    }

    fn subscribe(&mut self, service: &SmolStr, segment: &SmolStr, from: StartFrom) {
        let queue = self.queue(service, Source::Segment(segment.clone()));
        let (name, segment) = (segment, self.segments.entry(segment.clone()).or_default());
        if !segment.subscribers.contains(&queue) {
            if let (StartFrom::Beginning, Some(oldest)) =
                (from, segment.history.oldest_since_trimming())
            {
                let reach = Duration::from_millis(Envelope::now().saturating_sub(oldest.timestamp));
                tracing::warn!(
                    "{service} gets only the last {reach:?} of {name}.*: older events were trimmed"
                );
            }
            segment.subscribers.push(queue);
            let now = Instant::now();
            for event in segment.history.iter().filter(|_| from == StartFrom::Beginning) {
                self.queues[queue].push(Message::new(Arc::new(event.clone()), now, None));
            }
        }
    }

    fn open_segment(&mut self, name: &SmolStr) {
        self.segments.insert(name.clone(), Segment::default());
        let wants = |service: &Service| service.patterns.iter().any(|own| own.reaches(name));
        let services = self.services.iter().filter(|(_, service)| wants(service));
        for service in services.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.subscribe(&service, name, StartFrom::Beginning);
        }
    }

    pub fn store(&mut self, event: Arc<Envelope>, history_limit: Option<usize>) -> Stored {
        let now = Instant::now();
        if let Some(service) = &event.target {
            let inbox = self.queue(service, Source::Inbox);
            self.queues[inbox].push(Message::new(event, now, None));
            return Stored { trimmed: 0, pause: self.queues[inbox].pause() };
        }
        let name = event.subject.first_segment();
        let Some(segment) = self.segments.get_mut(name) else {
            self.open_segment(&name.into());
            return self.store(event, history_limit);
        };
        self.tails.retain(|(pattern, tail)| {
            !tail.is_closed()
                && (!pattern.matches(&event.subject) || tail.try_send(Arc::clone(&event)).is_ok())
        });
        let Some((&last, others)) = segment.subscribers.split_last() else {
            let trimmed = segment.history.push(&event, history_limit, true);
            if trimmed > 0 && !std::mem::replace(&mut segment.has_warned, true) {
                tracing::warn!(
                    "no service subscribes to {name}.*, so its oldest events are dropped"
                );
            }
            return Stored { trimmed, pause: None };
        };
        segment.history.push(&event, history_limit, false);
        for &queue in others {
            self.queues[queue].push(Message::new(Arc::clone(&event), now, None));
        }
        self.queues[last].push(Message::new(event, now, None));
        let pause = segment.subscribers.iter().find_map(|&queue| self.queues[queue].pause());
        Stored { trimmed: 0, pause }
    }

    /// Stores `event` for the replicas with `pattern`, and returns how many events were trimmed.
    pub fn hand_over(
        &mut self,
        service: &SmolStr,
        pattern: &Pattern,
        event: Envelope,
        history_limit: Option<usize>,
    ) -> u64 {
        let queue = self.queue(service, Source::HandOver(pattern.clone()));
        let (queue, event) =
            (&mut self.queues[queue], Message::new(Arc::new(event), Instant::now(), None));
        if !queue.readers.is_empty() {
            queue.push(event);
            return 0;
        }
        let trimmed = queue.push_stranded(event, history::limits(history_limit, true));
        if trimmed > 0 && !std::mem::replace(&mut queue.has_trimmed, true) {
            tracing::warn!(
                "no replica of {service} listens to {pattern}, so its oldest events are dropped"
            );
        }
        trimmed
    }

    /// Forgets the patterns that `is_removed` picks, and drops the queues that only they fed.
    /// With `whole` the service goes too.
    pub fn forget(&mut self, name: &str, is_removed: impl Fn(&Pattern) -> bool, whole: bool) {
        let Some(service) = self.services.get_mut(name) else { return };
        service.patterns.retain(|pattern| !is_removed(pattern));
        // A queue that a replica still knows stays, since its id would be used again.
        let is_known = |queue: &QueueId| self.replicas.values().any(|r| r.reads.contains(queue));
        service.queues.retain(|source, queue| {
            let is_needed = match source {
                Source::Segment(name) => service.patterns.iter().any(|own| own.reaches(name)),
                Source::Inbox => !whole,
                Source::HandOver(pattern) => service.patterns.contains(pattern),
            };
            if is_needed || !self.queues[*queue].readers.is_empty() {
                return true;
            }
            if let Source::Segment(name) = source
                && let Some(segment) = self.segments.get_mut(name)
            {
                segment.subscribers.retain(|subscriber| subscriber != queue);
            }
            if is_known(queue) {
                self.queues[*queue].clear();
            } else {
                self.queues.remove(*queue);
            }
            false
        });
        if whole && service.queues.is_empty() {
            self.services.remove(name);
        }
    }

    /// Keeps only what running replicas would make again.
    pub fn lose_data(&mut self) {
        self.queues.iter_mut().for_each(|(_, queue)| queue.clear());
        self.segments.values_mut().for_each(|segment| segment.history = History::default());
        self.dead_letters.clear();
        self.requests.retain(|_, queue| !self.queues[*queue].readers.is_empty());
        for service in self.services.keys().cloned().collect::<Vec<_>>() {
            if !self.replicas.values().any(|replica| replica.runs_as(&service)) {
                self.forget(&service, |_| true, true);
            }
        }
    }

    /// The event patterns of the service's running replicas.
    pub fn live_patterns(&self, service: &str) -> Vec<Pattern> {
        let replicas = self.replicas.values().filter(|replica| replica.runs_as(service));
        let patterns: BTreeSet<_> = replicas.flat_map(|replica| &replica.wanted.events).collect();
        patterns.into_iter().cloned().collect()
    }
}
