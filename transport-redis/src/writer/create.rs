//! Creating a topic before its first event is written.
//!
//! Entries are added with `NOMKSTREAM`, so that no stream exists without the registry knowing.

use foldhash::HashMap;
use futures::future::join_all;
use postroad_core::{Error, ErrorKind};

use super::{barrier::Scope, round::Writer, write::Destination};
use crate::{
    connection::Fault,
    names::Topic,
    script::{Call, results},
    upkeep::Upkeep,
};

results! {
    struct Created {
        /// The topic's shard count. If it is not the one that was asked for, nothing was created.
        shards: u16,
        /// Whether a stream was missing that the topic had before.
        is_data_lost: bool,
    }
}

impl Writer {
    pub async fn create_missing_topics(&mut self, upkeep: &Upkeep) {
        let mut missing = HashMap::<Topic, bool>::default();
        for write in &self.round {
            if let Destination::Events(topic) = &write.destination
                && self.shard_of(topic, write).is_none()
            {
                *missing.entry(topic.clone()).or_default() |= write.key().is_some();
            }
        }
        if missing.is_empty() {
            return;
        }
        let creations =
            join_all(missing.iter().map(|(topic, &is_keyed)| create(upkeep, topic, is_keyed)));
        let created = self.expire_during(creations).await;
        for (topic, outcome) in missing.into_keys().zip(created) {
            match outcome {
                Ok(Some(shards)) => {
                    self.topics.insert(topic, shards);
                }
                Ok(None) => {
                    let error = too_many(&topic, upkeep.shared.config.max_segments);
                    let destination = Destination::Events(topic);
                    let refused = (0..self.round.len())
                        .filter(|&at| self.round[at].destination == destination);
                    self.fail(&refused.collect::<Vec<_>>(), Scope::Topic, error);
                }
                Err(fault) => {
                    // Its unkeyed events must not overtake the keyed ones that wait.
                    self.topics.remove(&topic);
                    self.last_fault = Some(fault);
                }
            }
        }
    }
}

/// Creates the topic's streams and gives its shard count, or `None` if there are too many topics.
async fn create(upkeep: &Upkeep, topic: &Topic, is_keyed: bool) -> Result<Option<u16>, Fault> {
    let Upkeep { shared, registry, losses, .. } = upkeep;
    let recorded = registry.current().topics.get(topic).copied();
    if recorded.is_none() && !registry.admit(topic).await? {
        return Ok(None);
    }
    let keys = shared.keys.topic(topic);
    let mut shards = match recorded.unwrap_or(0) {
        0 if is_keyed => shared.config.shards,
        recorded => recorded,
    };
    let created = loop {
        let call = Call::new("create")
            .key("meta", &keys.meta())
            .keys("streams", keys.all_streams(shards))
            .text("shards", shards);
        let created: Created = shared.servers.query(keys.stream(), call.build()).await?;
        if created.shards == shards {
            break created;
        }
        shards = created.shards;
    };
    if created.is_data_lost {
        losses.report(format_args!("a stream of {} is gone", keys.stream()));
    }
    if recorded.unwrap_or(0) != shards {
        registry.record_topics(&[topic], shards).await?;
    }
    // This process's own readers need not wait for the next poll.
    registry.poll_soon();
    Ok(Some(shards))
}

fn too_many(topic: &Topic, most: u32) -> Error {
    let error = match topic {
        Topic::Segment(segment) => Error::new(
            ErrorKind::InvalidSubject,
            format_args!(
                "the first segment {segment} is new, and Redis has {most} already, each with \
                 streams of its own: keep ids out of first segments, as in user.updated with the \
                 key 42, or raise the option max_segments"
            ),
        ),
        _ => Error::new(
            ErrorKind::InvalidTarget,
            format_args!(
                "the {topic} is new, and Redis has {most} of its kind already: free some with \
                 `postroad service remove`, or raise the option max_segments"
            ),
        ),
    };
    error.confined()
}
