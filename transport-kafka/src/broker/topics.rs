//! Looking up, creating and deleting topics.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::executor::block_on;
use postroad_core::{Error, ErrorKind, Result, SmolStr};
use rdkafka::{
    ClientContext, Offset,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::Client,
    consumer::Consumer as _,
    error::{KafkaError, RDKafkaErrorCode as Code},
};

use super::Broker;
use crate::{
    client::{
        self, Consumer, LOOKUP_TIMEOUT, Observer, PartitionId, Role, look_up, partition_list,
        unavailable,
    },
    config::invalid,
    names::Place,
    threads::Detached,
};

/// Beyond this many topics, one listing of all is cheaper than asking for each.
const FEW: usize = 16;
/// A cluster limits the partitions that one request may create.
const CREATED_AT_ONCE: usize = 100;
/// How long the news of a topic may take to reach every broker.
const SPREAD: Duration = Duration::from_millis(500);
const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Room for the envelope's headers and the record's framing.
const RECORD_OVERHEAD: usize = 64 << 10;
const HOUR: &str = "3600000";

pub(super) type Admin = Detached<AdminClient<Observer>>;

/// Topics and their numbers of partitions.
pub(crate) type Listing = BTreeMap<SmolStr, i32>;

/// How many partitions `topic` has, or `None` if there is no such topic.
pub(super) fn partitions<C: ClientContext>(client: &Client<C>, topic: &str) -> Result<Option<i32>> {
    look_up(|patience| ask_partitions(client, topic, patience))
}

fn ask_partitions<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    patience: Duration,
) -> Result<Option<i32>> {
    let failed = |why: &dyn std::fmt::Display| unavailable(format_args!("look up {topic}"), why);
    let metadata = client.fetch_metadata(Some(topic), patience).map_err(|why| failed(&why))?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    match found.error().map(Code::from) {
        None if found.partitions().is_empty() => Err(failed(&"it has no partitions yet")),
        None => Ok(Some(found.partitions().len() as i32)),
        Some(Code::UnknownTopicOrPartition) => Ok(None),
        Some(Code::TopicAuthorizationFailed) => {
            Err(invalid(format_args!("this Kafka user may not use the topic {topic}")))
        }
        Some(why) => Err(failed(&why)),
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
        failed(&why)
    };
    let ask = |patience| -> Result<Vec<_>> {
        let asked = partition_list(partitions.iter().map(|id| (id, at)));
        let found = client.offsets_for_times(asked, patience).map_err(refused)?;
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
    // The inner error is final.
    let round = |patience: Duration| {
        let asked = Instant::now();
        let error = match ask(patience) {
            Ok(offsets) => return Ok(Ok(offsets)),
            Err(error) => error,
        };
        // The client goes by what it last heard of a topic, until it is made to ask again.
        for ids in partitions.chunk_by(|a, b| a.0 == b.0) {
            let (topic, left) = (&ids[0].0, patience.saturating_sub(asked.elapsed()));
            if left.is_zero() {
                break;
            }
            if ask_partitions(client.client(), topic, left)?.is_none() && began.elapsed() > SPREAD {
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
        partitions(self.lookup.client(), topic)
    }

    pub fn list_topics(&self) -> Result<Listing> {
        let all = look_up(|patience| {
            let all = self.lookup.fetch_metadata(None, patience);
            all.map_err(|why| unavailable("list Kafka's topics", why))
        })?;
        let topics = all.topics().iter().filter(|topic| !topic.partitions().is_empty());
        Ok(topics.map(|topic| (topic.name().into(), topic.partitions().len() as i32)).collect())
    }

    /// The first offset and the end of each partition.
    pub fn bounds(&self, partitions: &[PartitionId]) -> Result<Vec<std::ops::Range<i64>>> {
        let starts = offsets_at(&self.lookup, partitions, Offset::Beginning)?;
        let ends = offsets_at(&self.lookup, partitions, Offset::End)?;
        let bounds = starts.into_iter().zip(ends).map(|(start, end)| Some(start?..end?));
        bounds.collect::<Option<_>>().ok_or_else(|| unavailable("look up offsets", "none came"))
    }

    /// A new topic is listed a moment before its partitions take writes, and a producer's first
    /// batch must not be refused. One partition that stays leaderless does not bar the others.
    pub(super) fn await_leaders(&self, topic: &SmolStr, partitions: i32) {
        let ids: Vec<_> = (0..partitions).map(|partition| (topic.clone(), partition)).collect();
        let _ = offsets_at(&self.lookup, &ids, Offset::End);
    }

    /// Creates those of `places` that are missing, and lists them all.
    pub fn ensure(&self, places: &[Place]) -> Result<Listing> {
        let mut missing: Vec<_> = places.iter().map(|p| (self.wire.names.topic(p), p)).collect();
        let mut found = Listing::new();
        let mut created_at = None;
        loop {
            let all = if missing.len() > FEW { Some(self.list_topics()?) } else { None };
            for (name, _) in &missing {
                let count = match &all {
                    Some(all) => all.get(name).copied(),
                    None => self.partitions(name)?,
                };
                found.extend(count.map(|count| (name.clone(), count)));
            }
            missing.retain(|(name, _)| !found.contains_key(name));
            let Some((first, _)) = missing.first() else { return Ok(found) };
            match created_at {
                None => {
                    missing.chunks(CREATED_AT_ONCE).try_for_each(|topics| self.create(topics))?;
                    created_at = Some(Instant::now());
                }
                Some(at) if at.elapsed() > LOOKUP_TIMEOUT => {
                    return Err(unavailable(format_args!("create {first}"), "it has not appeared"));
                }
                Some(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn create(&self, topics: &[(SmolStr, &Place)]) -> Result<()> {
        for (name, place) in topics {
            let why = match place {
                Place::External(_) => "external topics are never created",
                Place::Named(_) => "it is another service's to create",
                _ if !self.config.create_topics => "create_topics is off",
                _ => continue,
            };
            return Err(invalid(format_args!("the topic {name} does not exist, and {why}")));
        }
        // A batch of small records has up to a megabyte, however low the app's limit is.
        let largest = self.identity.settings.max_message_size.max(1 << 20) + RECORD_OVERHEAD;
        let sizes = [largest, largest.max(64 << 20)].map(|size| size.to_string());
        let wanted: Vec<_> =
            topics.iter().map(|(name, place)| self.describe(name, place, &sizes)).collect();
        let results = block_on(self.admin()?.create_topics(&wanted, &admin_options()));
        for result in results.map_err(|why| unavailable("create topics", why))? {
            match result {
                Ok(_) | Err((_, Code::TopicAlreadyExists)) => {}
                Err((name, why)) => {
                    let passes = matches!(
                        why,
                        Code::RequestTimedOut | Code::NotController | Code::ThrottlingQuotaExceeded
                    );
                    return Err(Error::new(
                        if passes { ErrorKind::Unavailable } else { ErrorKind::InvalidConfig },
                        format_args!(
                            "the topic {name} does not exist, and Kafka refused to create it: {why}"
                        ),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Topics that take events from elsewhere, external ones too, have the `roomy` size limit.
    fn describe<'a>(&self, name: &'a str, place: &Place, sizes: &'a [String; 2]) -> NewTopic<'a> {
        const COMPACT: (&str, &str) = ("cleanup.policy", "compact");
        let [usual, roomy] = sizes;
        let (events, requests) = (self.config.event_partitions, self.config.request_partitions);
        let (partitions, size, settings): (_, _, &[_]) = match place {
            Place::Requests(..) | Place::Replies(_) => {
                (requests, usual, &[("retention.ms", HOUR), ("segment.ms", HOUR)])
            }
            Place::DeadLetters(_) => (1, roomy, &[COMPACT, ("retention.ms", "-1")]),
            Place::FleetLetters => (1, roomy, &[("retention.ms", "-1")]),
            Place::Homes => (1, usual, &[("retention.ms", "-1"), ("retention.bytes", "-1")]),
            Place::Routes(_) => {
                (1, usual, &[COMPACT, ("segment.ms", "600000"), ("delete.retention.ms", HOUR)])
            }
            Place::Inbox(_) | Place::HandOver(..) => (events, roomy, &[]),
            _ => (events, usual, &[]),
        };
        let replication = TopicReplication::Fixed(self.config.replication.map_or(-1, i32::from));
        let mut topic = NewTopic::new(name, partitions.into(), replication)
            .set("message.timestamp.type", "LogAppendTime")
            .set("max.message.bytes", size);
        topic.config.extend(settings);
        topic
    }

    /// Deletes those that exist.
    pub fn delete(&self, topics: &[&str], groups: &[&str]) -> Result<()> {
        let (admin, options) = (self.admin()?, admin_options());
        let mut results = Vec::new();
        if !topics.is_empty() {
            let deleted = block_on(admin.delete_topics(topics, &options));
            results.extend(deleted.map_err(|why| unavailable("delete topics", why))?);
            self.forget_topics(topics);
        }
        if !groups.is_empty() {
            let deleted = block_on(admin.delete_groups(groups, &options));
            results.extend(deleted.map_err(|why| unavailable("delete groups", why))?);
        }
        for (name, why) in results.into_iter().filter_map(Result::err) {
            // Kafka drops a group that has lost its topics, once a dead member has timed out.
            if !matches!(
                why,
                Code::UnknownTopicOrPartition | Code::GroupIdNotFound | Code::NonEmptyGroup
            ) {
                return Err(unavailable(format_args!("delete {name}"), why));
            }
        }
        // Brokers learn of a deletion a moment after the controller has confirmed it.
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
        for topic in topics {
            while self.partitions(topic)?.is_some() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    }

    fn admin(&self) -> Result<Arc<Admin>> {
        let mut kept = self.admin.lock();
        if let Some(admin) = &*kept {
            return Ok(Arc::clone(admin));
        }
        let settings = &self.identity.settings;
        let admin = client::create(&self.config, settings, Role::Lookup, Observer::default())?;
        Ok(Arc::clone(kept.insert(Arc::new(Detached::new(admin)))))
    }

    /// An admin client is not kept, because nothing can empty its queue of errors.
    pub(super) fn retire_admin(&self) {
        self.admin.lock().take_if(|admin| Arc::strong_count(admin) == 1);
    }
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(ADMIN_TIMEOUT)).operation_timeout(Some(ADMIN_TIMEOUT))
}
