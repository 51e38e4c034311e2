//! Keeping a key's set-aside events in the replica that has its other events.
//!
//! The engine runs a key's events one at a time only within a process, and a hand-over has shards of
//! its own. Its events came from its *origins*: the first segments that its pattern reaches, and the
//! inbox. So a replica reads a hand-over's shard only while it holds every shard of the origins that
//! can have the same keys, and gives up none of those until it has stopped.
//!
//! That needs every replica to have the pattern. Until then a hand-over is shared like any topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use postroad_core::{Pattern, transport::Settle};
use tokio::time::Instant;

use super::stream::LeasedStream;
use crate::names::Topic;

/// What this replica knows of the shards of all its topics, in whichever slot they are.
#[derive(Default)]
pub(super) struct Affinity(Mutex<State>);

/// Which of a topic's shards this replica is to have.
pub(super) enum Placement {
    /// Any, up to its share.
    Free,
    /// Those of its classes. A shard's class is its number modulo this count, and each class goes to
    /// the same replica in every topic.
    ByClass(u16),
    /// These shards of a hand-over, whose origins it holds.
    WithOrigins(BTreeSet<u16>),
}

#[derive(Default)]
struct State {
    origins: BTreeMap<Topic, TopicShards>,
    hand_overs: BTreeMap<Pattern, TopicShards>,
    /// The patterns that some running replica lacks.
    mixed: BTreeSet<Pattern>,
}

#[derive(Default)]
struct TopicShards {
    /// It is `None` until the topic's first renewal.
    count: Option<u16>,
    /// Whether a shard has unsettled events. It is known only for a hand-over.
    has_backlog: bool,
    /// The stream that was last taken for each shard. Its lease says whether it is still ours.
    taken: BTreeMap<u16, Weak<LeasedStream>>,
}

impl TopicShards {
    /// The shards that can have a key of `shard`, which is one of `of` in another topic.
    fn sharing_keys(&self, shard: u16, of: u16) -> impl Iterator<Item = Option<Arc<LeasedStream>>> {
        let count = self.count.unwrap_or(0);
        let classes = gcd(count, of).max(1);
        (shard % classes..count).step_by(classes.into()).map(|own| self.taken.get(&own)?.upgrade())
    }
}

impl Affinity {
    /// Notes a topic that this replica is about to read.
    pub fn add(&self, topic: &Topic) {
        self.0.lock().entry(topic);
    }

    /// Notes what a renewal found. Returns whether a backlog has begun or ended.
    pub fn update(&self, topic: &Topic, count: u16, has_backlog: bool) -> bool {
        let mut state = self.0.lock();
        let shards = state.entry(topic);
        shards.count = Some(count);
        std::mem::replace(&mut shards.has_backlog, has_backlog) != has_backlog
    }

    /// Notes the patterns that some running replica lacks. Returns whether they have changed.
    pub fn set_mixed(&self, patterns: BTreeSet<Pattern>) -> bool {
        let mut state = self.0.lock();
        let has_changed = state.mixed != patterns;
        state.mixed = patterns;
        has_changed
    }

    /// Notes a shard that was just taken. Returns whether a hand-over's shard may follow it.
    pub fn take(&self, topic: &Topic, shard: u16, stream: &Arc<LeasedStream>) -> bool {
        let mut state = self.0.lock();
        state.entry(topic).taken.insert(shard, Arc::downgrade(stream));
        // Another slot may have recalled an origin's shard while this one was being taken.
        if let Topic::HandOver(_, pattern) = topic
            && !state.mixed.contains(pattern)
            && !state.may_read(pattern, shard)
        {
            stream.lease().recall();
        }
        state.hand_overs_of(topic).any(|hand_over| hand_over.has_backlog)
    }

    /// Recalls the hand-overs' shards that share keys with a recalled one, which is one of `of` in
    /// `topic`. Returns whether they have all drained.
    pub fn recall_followers(&self, topic: &Topic, shard: u16, of: u16) -> bool {
        let (state, mut are_drained) = (self.0.lock(), true);
        let followers = state.hand_overs_of(topic).flat_map(|own| own.sharing_keys(shard, of));
        for stream in followers.flatten() {
            stream.lease().recall();
            are_drained &= stream.is_idle() || stream.lease().is_lost(Instant::now());
        }
        are_drained
    }

    pub fn placement(&self, topic: &Topic) -> Placement {
        let state = self.0.lock();
        match topic {
            Topic::HandOver(_, pattern) if state.mixed.contains(pattern) => Placement::Free,
            Topic::HandOver(_, pattern) => {
                let count = state.hand_overs.get(pattern).and_then(|own| own.count).unwrap_or(0);
                let readable = (0..count).filter(|&shard| state.may_read(pattern, shard));
                Placement::WithOrigins(readable.collect())
            }
            _ => state.classes(topic).map_or(Placement::Free, Placement::ByClass),
        }
    }
}

impl State {
    fn entry(&mut self, topic: &Topic) -> &mut TopicShards {
        match topic {
            Topic::HandOver(_, pattern) => self.hand_overs.entry(pattern.clone()).or_default(),
            _ => self.origins.entry(topic.clone()).or_default(),
        }
    }

    /// The hand-overs whose patterns every replica has.
    fn unmixed(&self) -> impl Iterator<Item = (&Pattern, &TopicShards)> {
        self.hand_overs.iter().filter(|(pattern, _)| !self.mixed.contains(pattern))
    }

    fn hand_overs_of(&self, origin: &Topic) -> impl Iterator<Item = &TopicShards> {
        self.unmixed().filter(|(pattern, _)| is_origin(origin, pattern)).map(|(_, shards)| shards)
    }

    fn origins_of(&self, pattern: &Pattern) -> impl Iterator<Item = &TopicShards> {
        self.origins.iter().filter(|(topic, _)| is_origin(topic, pattern)).map(|(_, shards)| shards)
    }

    fn may_read(&self, pattern: &Pattern, shard: u16) -> bool {
        let Some(&TopicShards { count: Some(of), has_backlog: true, .. }) =
            self.hand_overs.get(pattern)
        else {
            return false;
        };
        let now = Instant::now();
        let is_held = |stream: Option<Arc<LeasedStream>>| {
            stream.is_some_and(|stream| stream.lease().is_held(now))
        };
        self.origins_of(pattern)
            .all(|origin| origin.count.is_some() && origin.sharing_keys(shard, of).all(is_held))
    }

    /// The number of classes, if `origin` must be placed by class. That is so while a hand-over has a
    /// backlog whose shards each share keys with several others, which one replica must then hold.
    fn classes(&self, origin: &Topic) -> Option<u16> {
        let (mut classes, mut is_needed) = (0, false);
        for (pattern, hand_over) in self.unmixed().filter(|(_, own)| own.has_backlog) {
            let own_count = hand_over.count.unwrap_or(0);
            let counts = self.origins_of(pattern).filter_map(|origin| origin.count);
            let counts = Vec::from_iter(counts.filter(|&count| count > 0));
            if !matches!(counts[..], [only] if own_count % only == 0) {
                classes = counts.into_iter().fold(gcd(classes, own_count), gcd);
                is_needed |= is_origin(origin, pattern);
            }
        }
        is_needed.then_some(classes.max(1))
    }
}

/// Whether events of `topic` can be set aside for `pattern`.
fn is_origin(topic: &Topic, pattern: &Pattern) -> bool {
    match topic {
        Topic::Segment(segment) => pattern.reaches(segment),
        Topic::Inbox(_) | Topic::AllEvents => true,
        Topic::HandOver(..) => false,
    }
}

fn gcd(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { gcd(b, a % b) }
}
