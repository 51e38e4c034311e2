//! Looking up topics, their offsets, and groups.

use std::{
    cell::Cell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use postroad_core::{Result, SmolStr};
use rdkafka::{
    ClientContext, Offset,
    client::Client,
    consumer::Consumer as _,
    error::{KafkaError, RDKafkaErrorCode as Code},
    groups::GroupList,
};

use super::{Broker, admin::ADMIN_TIMEOUT};
use crate::{
    client::{
        Consumer, LOOKUP_TIMEOUT, PartitionId, failed_to, look_up, look_up_within, partition_list,
        unavailable,
    },
    config::invalid,
};

/// How long it usually takes until every broker knows of a new topic.
const PROPAGATION: Duration = Duration::from_millis(500);
/// The least time that a client gets to learn the leaders again, after a lookup has failed.
const LEAST_REFRESH: Duration = Duration::from_secs(1);

/// The usual time limit for a listing of groups, which needs an answer from every node.
pub(crate) const GROUPS_TIMEOUT: Duration = Duration::from_secs(9);

/// How often the topics are listed if only new partitions are to be expected.
pub(crate) const QUIET_LISTING: Duration = Duration::from_secs(30);

/// Topics and their numbers of partitions.
pub(crate) type Listing = BTreeMap<SmolStr, i32>;

/// How many partitions `topic` has, or `None` if there is no such topic.
pub(super) fn partitions<C: ClientContext>(client: &Client<C>, topic: &str) -> Result<Option<i32>> {
    look_up(|timeout| ask_partitions(client, topic, timeout))
}

fn ask_partitions<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    timeout: Duration,
) -> Result<Option<i32>> {
    let what = format_args!("look up {topic}");
    let metadata =
        client.fetch_metadata(Some(topic), timeout).map_err(|why| failed_to(what, why))?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    match found.error().map(Code::from) {
        None if found.partitions().is_empty() => Err(unavailable(what, "it has no partitions yet")),
        None => Ok(Some(found.partitions().len() as i32)),
        Some(Code::UnknownTopicOrPartition) => Ok(None),
        Some(why @ Code::TopicAuthorizationFailed) => {
            Err(invalid(format_args!("this Kafka user may not use the topic {topic}"))
                .with_source(why))
        }
        Some(why) => Err(failed_to(what, why)),
    }
}

/// For each partition its first offset, its end, or its first offset from a time in milliseconds.
/// A partition with nothing from that time gives `None`.
pub(crate) fn offsets_at(
    client: &Consumer,
    partitions: &[PartitionId],
    at: Offset,
) -> Result<Vec<Option<i64>>> {
    if partitions.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |why: &dyn std::fmt::Display| unavailable("look up offsets", why);
    let is_leader_starting = Cell::new(false);
    let refused = |why: KafkaError| {
        if why.rdkafka_error_code() == Some(Code::NotLeaderForPartition) {
            is_leader_starting.set(true);
        }
        failed_to("look up offsets", why)
    };
    let ask = |timeout| -> Result<Vec<_>> {
        let asked = partition_list(partitions.iter().map(|id| (id, at)));
        let found = client.offsets_for_times(asked, timeout).map_err(refused)?;
        let offsets = found.elements().into_iter().map(|found| {
            found.error().map_err(refused)?;
            let offset = found.offset().to_raw().filter(|&offset| offset >= 0);
            if offset.is_none() && !matches!(at, Offset::Offset(_)) {
                return Err(failed(&"none came"));
            }
            Ok(offset)
        });
        offsets.collect()
    };
    let began = Instant::now();
    // An outer error is tried again, and an inner one is final.
    let round = |timeout: Duration| {
        let asked = Instant::now();
        let error = match ask(timeout) {
            Ok(offsets) => return Ok(Ok(offsets)),
            Err(error) => error,
        };
        // The client goes by what it last heard of a topic, until it is made to ask again.
        for ids in partitions.chunk_by(|a, b| a.0 == b.0) {
            let (topic, left) = (&ids[0].0, timeout.saturating_sub(asked.elapsed()));
            // A frozen leader uses up all the time, and is the one that the client must forget.
            let left = left.max(LEAST_REFRESH);
            if ask_partitions(client.client(), topic, left)?.is_none()
                && began.elapsed() > PROPAGATION
            {
                return Ok(Err(failed(&format_args!("there is no topic {topic}"))));
            }
        }
        Err(error)
    };
    loop {
        match look_up(round) {
            // A busy broker names itself the leader many seconds before it has opened a new log.
            Err(_) if is_leader_starting.take() && began.elapsed() < ADMIN_TIMEOUT => {}
            outcome => return outcome?,
        }
    }
}

impl Broker {
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        partitions(self.lookup().client(), topic)
    }

    /// Whether `topic` is certain not to exist. A busy node may not have heard of a new one yet.
    pub fn has_vanished(&self, topic: &str) -> bool {
        matches!(self.partitions(topic), Ok(None)) && !self.is_known_to_controller(topic)
    }

    pub fn list_topics(&self) -> Result<Listing> {
        let all = look_up(|timeout| {
            let all = self.lookup().fetch_metadata(None, timeout);
            all.map_err(|why| failed_to("list Kafka's topics", why))
        })?;
        let topics = all.topics().iter().filter(|topic| !topic.partitions().is_empty());
        Ok(topics.map(|topic| (topic.name().into(), topic.partitions().len() as i32)).collect())
    }

    /// Describes one group, or all. Each try may take `timeout`.
    pub fn list_groups(&self, only: Option<&str>, timeout: Duration) -> Result<GroupList> {
        look_up_within(timeout.min(LOOKUP_TIMEOUT), |_| {
            let groups = self.lookup().fetch_group_list(only, timeout);
            groups.map_err(|why| failed_to("list Kafka's groups", why))
        })
    }

    /// The first offset and the end of each partition.
    pub fn bounds(&self, partitions: &[PartitionId]) -> Result<Vec<std::ops::Range<i64>>> {
        let starts = offsets_at(&self.lookup(), partitions, Offset::Beginning)?;
        let ends = offsets_at(&self.lookup(), partitions, Offset::End)?;
        let bounds = starts.into_iter().zip(ends).map(|(start, end)| Some(start?..end?));
        bounds.collect::<Option<_>>().ok_or_else(|| unavailable("look up offsets", "none came"))
    }

    /// A new topic is listed a moment before its partitions take writes, and a producer's first
    /// batch must not be refused. One partition that stays leaderless does not bar the others.
    pub(super) fn await_leaders(&self, topic: &SmolStr, partitions: i32) {
        let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
        let _ = offsets_at(&self.lookup(), &ids, Offset::End);
    }
}
