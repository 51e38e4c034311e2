//! A reader's health, and getting it to fetch again soon after an outage.

use std::{
    collections::BTreeSet,
    fmt::Display,
    time::{Duration, Instant},
};

use postroad_core::{SmolStr, transport::Vital};
use rdkafka::{
    consumer::Consumer as _,
    error::{KafkaResult, RDKafkaErrorCode::*},
};

use crate::client::Consumer;

const PATIENCE: Duration = Duration::from_secs(1);
/// How often leaders are asked for while a partition has none.
const LEADER_QUERY: Duration = Duration::from_millis(200);

/// Derives a reader's health from its errors.
pub(crate) struct Pulse {
    vital: Vital,
    ping: SmolStr,
    is_down: bool,
    /// When to ask again for leaders that were missing.
    next_query: Option<Instant>,
}

impl Pulse {
    /// `ping` is the topic to ask about for a reader that has none.
    pub fn new(vital: Vital, ping: String) -> Self {
        Self { vital, ping: ping.into(), is_down: false, next_query: None }
    }

    pub fn down(&mut self, cause: impl Display) -> Duration {
        self.is_down = true;
        self.vital.down(cause)
    }

    /// After an error, blocks for a moment to see whether the reader reaches the broker again.
    ///
    /// It asks about the reader's own `topics`. A client that has lost every broker forgets their
    /// leaders too, and fetches nothing until it hears of them.
    pub fn check<'a>(&mut self, reader: &Consumer, topics: impl Iterator<Item = &'a SmolStr>) {
        let trouble = reader.context().take_trouble();
        if trouble.is_none()
            && !self.is_down
            && self.next_query.is_none_or(|at| Instant::now() < at)
        {
            return;
        }
        match (trouble, self.are_led(reader, topics.collect())) {
            (Some((TopicAuthorizationFailed | BadCompression | NotImplemented, why)), _)
            | (Some((_, why)), Err(_)) => drop(self.down(why)),
            (None, Err(why)) => drop(self.down(why)),
            (_, Ok(are_led)) => {
                self.is_down = false;
                self.next_query = (!are_led).then(|| Instant::now() + LEADER_QUERY);
                self.vital.up();
            }
        }
    }

    /// Whether every partition of `topics` has a leader.
    fn are_led(&self, reader: &Consumer, topics: BTreeSet<&SmolStr>) -> KafkaResult<bool> {
        // rdkafka asks about one topic, or about all.
        let only = (topics.len() <= 1).then(|| topics.first().copied().unwrap_or(&self.ping));
        let found = reader.fetch_metadata(only.map(SmolStr::as_str), PATIENCE)?;
        let own =
            found.topics().iter().filter(|topic| topics.contains(&SmolStr::new(topic.name())));
        Ok(own.flat_map(|topic| topic.partitions()).all(|partition| partition.leader() >= 0))
    }
}
