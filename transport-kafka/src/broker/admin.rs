//! Creating, describing and deleting topics.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::executor::block_on;
use postroad_core::{Error, ErrorKind, Result, SmolStr};
use rdkafka::{
    admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    error::RDKafkaErrorCode as Code,
};

use super::{Broker, Listing};
use crate::{
    client::{LOOKUP_TIMEOUT, Observer, Role, failed_to, unavailable},
    config::invalid,
    names::Place,
    threads::Detached,
};

/// Beyond this many topics, one listing of all is cheaper than asking for each.
const FEW: usize = 16;
/// A cluster limits the partitions that one request may create.
const CREATED_AT_ONCE: usize = 100;
/// How long a busy cluster may take to make a change, or to tell all its nodes of it.
pub(super) const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Room for the envelope's headers and the record's framing.
const RECORD_OVERHEAD: usize = 64 << 10;
const HOUR: &str = "3600000";
/// A topic with this many copies still has two when a node stops.
const SAFE_COPIES: i32 = 3;

pub(super) type Admin = Detached<AdminClient<Observer>>;

impl Broker {
    /// Creates those of `places` that are missing, and lists them all.
    pub fn ensure(&self, places: &[Place]) -> Result<Listing> {
        let mut missing: Vec<_> = places.iter().map(|p| (self.format.topic(p), p)).collect();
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
                Some(at) if at.elapsed() > ADMIN_TIMEOUT || self.closed.is_cancelled() => {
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
            if self.is_known_to_controller(name) {
                return Err(unavailable(
                    format_args!("find {name}"),
                    "a node has yet to hear of it",
                ));
            }
            return Err(invalid(format_args!("the topic {name} does not exist, and {why}")));
        }
        // A batch of small records has up to a megabyte, however low the app's limit is.
        let largest = self.identity.settings.max_message_size.max(1 << 20) + RECORD_OVERHEAD;
        let sizes = [largest, largest.max(64 << 20)].map(|size| size.to_string());
        let mut copies = self.config.replication.map_or_else(|| self.default_copies(), i32::from);
        let results = loop {
            let wanted: Vec<_> = topics
                .iter()
                .map(|(name, place)| self.describe(name, place, &sizes, copies))
                .collect();
            let results = block_on(self.admin()?.create_topics(&wanted, &admin_options()));
            let results = results.map_err(|why| failed_to("create topics", why))?;
            // Only the controller knows how many nodes there are, as those that are down are not listed.
            let has_too_few_nodes = results
                .iter()
                .any(|result| matches!(result, Err((_, Code::InvalidReplicationFactor))));
            if !has_too_few_nodes || self.config.replication.is_some() || copies == 1 {
                break results;
            }
            copies -= 1;
        };
        for result in results {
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
                    )
                    .with_source(why));
                }
            }
        }
        Ok(())
    }

    /// Kafka's own default is one copy, so the brokers' setting counts only where it is higher.
    fn default_copies(&self) -> i32 {
        let nodes = self.cluster.nodes();
        let configured = match nodes.first() {
            Some(&node) if nodes.len() > SAFE_COPIES as usize => {
                self.setting(ResourceSpecifier::Broker(node), "default.replication.factor")
            }
            _ => None,
        };
        configured.unwrap_or(SAFE_COPIES).max(SAFE_COPIES)
    }

    /// The largest batch that `topic` takes, if Kafka tells this user.
    pub(super) fn size_limit(&self, topic: &str) -> Option<usize> {
        self.setting(ResourceSpecifier::Topic(topic), "max.message.bytes")
    }

    fn setting<T: std::str::FromStr>(&self, of: ResourceSpecifier<'_>, name: &str) -> Option<T> {
        let options = AdminOptions::new().request_timeout(Some(LOOKUP_TIMEOUT));
        let described = block_on(self.admin().ok()?.describe_configs([&of], &options)).ok()?;
        described.first()?.as_ref().ok()?.get(name)?.value.as_ref()?.parse().ok()
    }

    /// Whether the controller has a topic that a node does not know. Nodes hear of it later.
    ///
    /// The only way to ask is a trial of creating it, so for a user who may not do that it is false.
    pub(super) fn is_known_to_controller(&self, topic: &str) -> bool {
        if !self.cluster.has_several_nodes() {
            return false;
        }
        let Ok(admin) = self.admin() else { return false };
        let trial = NewTopic::new(topic, 1, TopicReplication::Fixed(-1));
        let options = AdminOptions::new().request_timeout(Some(LOOKUP_TIMEOUT)).validate_only(true);
        let results = block_on(admin.create_topics([&trial], &options));
        matches!(results.as_deref(), Ok([Err((_, Code::TopicAlreadyExists))]))
    }

    /// Topics that take events from elsewhere, external ones too, have the `roomy` size limit.
    fn describe<'a>(
        &self,
        name: &'a str,
        place: &Place,
        sizes: &'a [String; 2],
        copies: i32,
    ) -> NewTopic<'a> {
        const COMPACT: (&str, &str) = ("cleanup.policy", "compact");
        let [usual, roomy] = sizes;
        let (events, requests) = (self.config.event_partitions, self.config.request_partitions);
        let (partitions, size, settings): (_, _, &[_]) = match place {
            _ if place.is_for_requests() || matches!(place, Place::Replies(_)) => {
                (requests, usual, &[("retention.ms", HOUR), ("segment.ms", HOUR)])
            }
            Place::DeadLetters(_) => (1, roomy, &[COMPACT, ("retention.ms", "-1")]),
            Place::SharedDeadLetters => (1, roomy, &[("retention.ms", "-1")]),
            Place::RequestOwners => {
                (1, usual, &[("retention.ms", "-1"), ("retention.bytes", "-1")])
            }
            Place::Routes(_) | Place::Store => {
                (1, usual, &[COMPACT, ("segment.ms", "600000"), ("delete.retention.ms", HOUR)])
            }
            Place::Inbox(_) | Place::HandOver(..) => (events, roomy, &[]),
            _ => (events, usual, &[]),
        };
        let mut topic = NewTopic::new(name, partitions.into(), TopicReplication::Fixed(copies))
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
            results.extend(deleted.map_err(|why| failed_to("delete topics", why))?);
            self.forget_topics(topics);
        }
        if !groups.is_empty() {
            let deleted = block_on(admin.delete_groups(groups, &options));
            results.extend(deleted.map_err(|why| failed_to("delete groups", why))?);
        }
        for (name, why) in results.into_iter().filter_map(Result::err) {
            // Kafka drops a group that has lost its topics, once a dead member has timed out.
            if !matches!(
                why,
                Code::UnknownTopicOrPartition | Code::GroupIdNotFound | Code::NonEmptyGroup
            ) {
                return Err(failed_to(format_args!("delete {name}"), why));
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
        let admin = self.client(Role::Lookup, Observer::default())?;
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
