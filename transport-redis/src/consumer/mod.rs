//! Reading, as one replica of a service.
//!
//! The [`Consumer`] finds out which topics to read, and gives each as a [`Source`] to the
//! [`SlotConsumer`] of its Cluster slot. That runs three kinds of task:
//!
//! - the lease manager renews the replica's leases and moves shards between replicas;
//! - the readers read and claim entries, which the source's [`EntryFormat`] hands to the engine;
//! - the acknowledger tells Redis what the engine has settled.

mod acks;
mod affinity;
mod heartbeat;
mod leased_source;
mod leases;
mod pending;
mod plan;
mod predecessors;
mod reader;
mod selection;
mod shards;
mod slot_consumer;
mod slot_state;
mod stream;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use postroad_core::{
    Pattern, Result, StartFrom,
    transport::{Feed, Subscriptions},
};

pub(crate) use leases::run_until_finished;
pub(crate) use pending::{Callers, PendingEntry};
pub(crate) use plan::ReadPlan;
pub(crate) use stream::{Arrival, DELIVERIES_AT_ONCE, EntryFormat, LeasedStream, Origin, Source};

use crate::{
    names::{Topic, TopicKeys},
    registry::{self, Records, Routes},
    script::Call,
    shared::Shared,
    slot::Slot,
    upkeep::Upkeep,
    writer::Writers,
};
use affinity::Affinity;
use heartbeat::Heartbeat;
use slot_consumer::SlotConsumer;
use slot_state::SlotState;

pub(crate) struct Consumer {
    upkeep: Arc<Upkeep>,
    writers: Arc<Writers>,
    wanted: Subscriptions,
    feed: Feed,
    plan: ReadPlan,
    heartbeat: Heartbeat,
    affinity: Arc<Affinity>,
    slots: Mutex<HashMap<Slot, Arc<SlotConsumer>>>,
    /// The topics that a slot's consumer has been given.
    topics: Mutex<BTreeSet<Topic>>,
}

impl Consumer {
    pub fn new(
        upkeep: Arc<Upkeep>,
        writers: Arc<Writers>,
        wanted: Subscriptions,
        feed: Feed,
        plan: ReadPlan,
    ) -> Self {
        Self {
            heartbeat: Heartbeat::new(Arc::clone(&upkeep.shared), &wanted),
            upkeep,
            writers,
            wanted,
            feed,
            plan,
            affinity: Arc::default(),
            slots: Mutex::default(),
            topics: Mutex::default(),
        }
    }

    pub async fn start(self: Arc<Self>) -> Result<()> {
        let Upkeep { shared, registry, .. } = &*self.upkeep;
        let records = Records::read(shared).await?;
        self.choose_positions(&records).await?;
        registry.record_subscriptions(&self.wanted.events).await?;
        self.heartbeat.send().await?;
        self.plan.requests.iter().for_each(|source| self.add_source(source.clone()));
        self.discover(&records).await?;
        try_join_all(self.slots().iter().map(|slot| slot.renew())).await?;
        // The other replicas have shards to share with this one.
        registry.notify_siblings().await?;
        self.slots().iter().for_each(SlotConsumer::start);
        shared.spawn("following the Redis registry", Arc::clone(&self).keep_discovering());
        Ok(())
    }

    pub async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.heartbeat.sibling_patterns(&self.upkeep.registry).await
    }

    /// Deals with the history of each topic that the service has not subscribed to before.
    async fn choose_positions(&self, records: &Records) -> Result<()> {
        let shared = &self.upkeep.shared;
        let service = shared.identity.service.as_str();
        let topics = self.wanted_topics(records);
        let new = topics.iter().filter(|topic| !records.subscribers(topic).contains(&service));
        let choices = new.map(async |topic| {
            let source = (self.plan.source_of)(topic.clone());
            if shared.identity.settings.start_from == StartFrom::Now && source.is_history {
                let streams = source.keys.all_streams(registry::shard_count(shared, topic).await?);
                start_at_end(shared, &source.keys, &streams).await
            } else {
                self.upkeep.trimmer.log_history_start(topic).await
            }
        });
        try_join_all(choices.collect::<Vec<_>>()).await.map(drop)
    }

    fn wanted_topics(&self, records: &Records) -> BTreeSet<Topic> {
        let (service, patterns) = (&self.upkeep.shared.identity.service, &self.wanted.events);
        let recorded = records.topics.keys().filter(|topic| topic.is_read_by(service, patterns));
        let inbox = Topic::Inbox(service.clone());
        self.plan.topics.iter().chain(recorded).cloned().chain([inbox]).collect()
    }

    /// Takes on the topics that are new to this replica, and records those that the registry lacks.
    async fn discover(&self, records: &Records) -> Result<()> {
        for topic in self.wanted_topics(records) {
            let is_new = self.topics.lock().insert(topic.clone());
            if is_new {
                self.affinity.add(&topic);
                self.add_source((self.plan.source_of)(topic));
            }
        }
        let topics = self.topics.lock().clone();
        let unrecorded = topics.iter().filter(|topic| !records.topics.contains_key(topic));
        Ok(self.upkeep.registry.record_topics(&Vec::from_iter(unrecorded), 0).await?)
    }

    async fn keep_discovering(self: Arc<Self>) {
        let mut vital = self.upkeep.shared.vitals.register("the Redis registry");
        let mut changes = self.upkeep.registry.watch();
        loop {
            let records = Arc::clone(&changes.borrow_and_update());
            let outcome = self.stay_on_record(&records).await;
            self.slots().iter().for_each(SlotConsumer::start);
            if vital.report(outcome).await.is_some()
                && tokio::time::timeout(self.plan.renewal_interval(), changes.changed())
                    .await
                    .is_ok()
            {
                self.slots().iter().for_each(|slot| slot.renew_soon());
            }
        }
    }

    /// Sends the heartbeat, and writes again whatever the registry has lost of this replica.
    async fn stay_on_record(&self, records: &Records) -> Result<()> {
        let was_listed = self.heartbeat.send().await?;
        let recorded = records.services.get(&self.upkeep.shared.identity.service);
        let has_all = |own: &Vec<_>| self.wanted.events.iter().all(|pattern| own.contains(pattern));
        if !was_listed || !recorded.is_some_and(has_all) {
            self.upkeep.registry.record_subscriptions(&self.wanted.events).await?;
        }
        self.discover(records).await?;
        self.find_mixed_patterns(records).await
    }

    /// Finds out which of the hand-overs with shards some running replica does not read.
    async fn find_mixed_patterns(&self, records: &Records) -> Result<()> {
        let service = &self.upkeep.shared.identity.service;
        let has_shards = |pattern: &&Pattern| {
            let hand_over = Topic::HandOver(service.clone(), (*pattern).clone());
            records.topics.get(&hand_over).is_some_and(|&shards| shards > 0)
        };
        let mut mixed: BTreeSet<_> =
            self.wanted.events.iter().filter(has_shards).cloned().collect();
        if !mixed.is_empty() {
            let running = registry::running_replicas(&self.upkeep.shared, service, &[]).await?;
            let of_each = Vec::from_iter(running.values().map(|json| Routes::with_affinity(json)));
            mixed.retain(|pattern| of_each.iter().any(|patterns| !patterns.contains(pattern)));
        }
        if self.affinity.set_mixed(mixed) {
            self.slots().iter().for_each(|slot| slot.renew_soon());
        }
        Ok(())
    }

    fn add_source(&self, source: Source) {
        let slot = self.upkeep.shared.servers.slot(source.keys.stream());
        let mut slots = self.slots.lock();
        let consumer = slots.entry(slot).or_insert_with(|| {
            Arc::new(SlotConsumer::new(SlotState::new(
                Arc::clone(&self.upkeep),
                Arc::clone(&self.writers),
                Arc::clone(&self.affinity),
                slot,
                self.feed.clone(),
                &self.plan,
            )))
        });
        consumer.add(source);
    }

    fn slots(&self) -> Vec<Arc<SlotConsumer>> {
        self.slots.lock().values().cloned().collect()
    }

    /// Writes out what is settled, releases the rest, and removes this replica's names.
    pub async fn leave(&self) -> Result<()> {
        let left = join_all(self.slots().iter().map(|slot| slot.leave())).await;
        self.heartbeat.withdraw().await?;
        self.upkeep.registry.notify_siblings().await?;
        left.into_iter().collect()
    }
}

/// Has this service skip what `streams` hold, unless it has read them before.
pub(crate) async fn start_at_end(
    shared: &Shared,
    keys: &TopicKeys,
    streams: impl redis::ToRedisArgs,
) -> Result<()> {
    let call = Call::new("start_at_end")
        .key("meta", &keys.meta())
        .keys("streams", streams)
        .text("service", &*shared.identity.service);
    Ok(shared.servers.query(keys.stream(), call.build()).await?)
}
