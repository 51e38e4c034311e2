//! The list of a namespace's streams, by which readers find those that appear later.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Stream, Topic};
use crate::{Error, ErrorKind, Result};

/// Each topic costs every subscriber a reader, so an id in a first segment must not make millions.
const MAX_TOPICS_OF_A_KIND: usize = 1024;

/// Every stream that may hold events. A sender adds a stream before its first write to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// Random, and set when the directory is made. Another one means that the broker has lost its data.
    pub epoch: SmolStr,
    topics: BTreeMap<Topic, Listing>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Listing {
    shards: BTreeSet<u8>,
    /// Some of its history is gone.
    trimmed: bool,
}

impl Directory {
    pub const KEY: &str = "directory";

    pub fn contains(&self, stream: &Stream) -> bool {
        let Some(listing) = self.topics.get(&stream.topic) else { return false };
        stream.shard.is_none_or(|shard| listing.shards.contains(&shard))
    }

    /// Adds a stream. A topic's stream of events with no key comes with its first shard.
    pub fn add(&mut self, stream: &Stream) -> Result<()> {
        if !self.topics.contains_key(&stream.topic) {
            self.check_room_for(&stream.topic)?;
        }
        self.topics.entry(stream.topic.clone()).or_default().shards.extend(stream.shard);
        Ok(())
    }

    /// Adds the streams of the directory that a loss of data took, since senders still write to them.
    pub fn restore(&mut self, lost: &Self) {
        for (topic, listing) in &lost.topics {
            self.topics.entry(topic.clone()).or_default().shards.extend(&listing.shards);
        }
    }

    pub fn remove(&mut self, topic: &Topic) {
        self.topics.remove(topic);
    }

    pub fn topics(&self) -> impl Iterator<Item = Topic> {
        self.topics.keys().cloned()
    }

    pub fn streams_of(&self, topic: &Topic) -> Vec<Stream> {
        let Some(listing) = self.topics.get(topic) else { return Vec::new() };
        let shards = listing.shards.iter().copied().map(Some).chain([None]);
        shards.map(|shard| Stream { topic: topic.clone(), shard }).collect()
    }

    /// The streams of all topics that are `wanted`.
    pub fn streams_where(&self, wanted: impl Fn(&Topic) -> bool) -> Vec<Stream> {
        self.topics().filter(wanted).flat_map(|topic| self.streams_of(&topic)).collect()
    }

    pub fn is_trimmed(&self, topic: &Topic) -> bool {
        self.topics.get(topic).is_some_and(|listing| listing.trimmed)
    }

    pub fn mark_trimmed(&mut self, topic: &Topic) {
        if let Some(listing) = self.topics.get_mut(topic) {
            listing.trimmed = true;
        }
    }

    fn check_room_for(&self, new: &Topic) -> Result<()> {
        let kind = std::mem::discriminant(new);
        let alike = self.topics().filter(|topic| std::mem::discriminant(topic) == kind);
        if alike.count() < MAX_TOPICS_OF_A_KIND {
            return Ok(());
        }
        let (kinds, advice) = match new {
            Topic::Segment(_) => ("first segments", "put ids after a subject's first dot"),
            Topic::Inbox(_) => ("inboxes", "remove the services that are gone"),
            Topic::HandOver(..) | Topic::Unknown(_) => {
                ("hand-overs", "remove the patterns that are gone")
            }
        };
        let why = format_args!(
            "the namespace has {MAX_TOPICS_OF_A_KIND} {kinds} and takes no more, so {new} is \
             refused: {advice}"
        );
        Err(Error::new(ErrorKind::TooLarge, why).confined())
    }
}
