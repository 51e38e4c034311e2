//! Reading topics as a member of a consumer group.

mod commit_state;
mod commits;
mod fetcher;
mod leases;
mod member;
mod partition;
mod prefetch;
mod start;
mod tracker;
#[cfg(test)]
mod tracker_tests;

use std::{cell::Cell, collections::BTreeMap, sync::Arc, time::Instant};

use postroad_core::{
    ErrorKind, Result, SmolStr,
    transport::{Feed, stable_hash},
};
use tokio::sync::{oneshot, watch};

pub(crate) use commit_state::CommitState;
pub(crate) use commits::read_commits;
use member::Session;

use crate::{
    broker::Broker, client::PartitionId, format::Format, names::Place, record::Content,
    registry::Registry, threads::ThreadWaker,
};

/// A topic that a group reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub partitions: i32,
    pub content: Content,
    pub begin: Begin,
    /// Whether each record waits until the one before it is settled.
    pub is_serial: bool,
}

/// Where a partition is read from if the service has no position in it. Earlier ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Begin {
    /// At the first offset that it ever had. What has been removed since is reported as lost.
    Zero,
    /// At the oldest record that it still has.
    Oldest,
    /// At this time in Unix milliseconds, by the broker's clock.
    At(i64),
}

pub(crate) type Sources = BTreeMap<SmolStr, Source>;

/// Tells a group to read `new`. A `required` topic that is missing from `new` stays in the list, so
/// that the group notices that it is gone and creates it again.
pub(crate) fn update_sources(
    sources: &watch::Sender<Sources>,
    mut new: Sources,
    required: &[Place],
    format: &dyn Format,
) {
    sources.send_if_modified(|old| {
        for name in required.iter().map(|place| format.topic(place)) {
            if let Some(source) = old.get(&name) {
                new.entry(name).or_insert_with(|| source.clone());
            }
        }
        let has_changed = *old != new;
        *old = new;
        has_changed
    });
}

/// How a group's members divide the partitions.
///
/// librdkafka's only cooperative assignor evens out the total, and does so by moving whole topics.
/// One replica would get all of a busy topic, and another all of an idle one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// The group divides only this topic, whose partitions are the anchors. Every partition of the
    /// other topics is tied to one anchor, and is read by the member that has it. Each member thus
    /// gets a like share of every topic, and a new topic needs no rebalance.
    Anchors(SmolStr),
    /// Each member subscribes to its own topics, which move cooperatively.
    Cooperative,
    /// Each member subscribes to its own topics, and every rebalance deals all partitions anew.
    /// That needs no drain, since running calls stay with their replica.
    Calls,
}

/// What a group is to read.
pub(crate) struct Plan {
    pub name: String,
    pub sharing: Sharing,
    /// Topics that are created again if they vanish.
    pub required: Vec<Place>,
    pub sources: watch::Receiver<Sources>,
    /// Keeps copies of the commits, if they must never expire.
    pub registry: Option<Arc<Registry>>,
}

impl Plan {
    /// Whether it reads the topics of single subjects, which may be deleted when they are idle.
    fn has_optional_calls(&self) -> bool {
        self.sharing == Sharing::Calls && self.required.is_empty()
    }

    /// The factor by which a member with many partitions lengthens its intervals. Each round visits
    /// every partition, and librdkafka names each one in every fetch, even if it has no records.
    fn slowdown(&self) -> u32 {
        let partitions: i32 = self.sources.borrow().values().map(|source| source.partitions).sum();
        (partitions.unsigned_abs() / 200).clamp(1, 10)
    }
}

/// This replica's membership, which runs on its own thread until the feed stops.
pub(crate) struct Group {
    joined: Option<oneshot::Receiver<Result<()>>>,
    left: oneshot::Receiver<()>,
}

impl Group {
    pub fn join(broker: &Arc<Broker>, feed: &Feed, plan: Plan) -> Result<Self> {
        let (on_joined, joined) = oneshot::channel();
        let (on_left, left) = oneshot::channel();
        let mut vital = broker.vitals.register(format!("the group {}", plan.name));
        let (broker, feed, waker) = (Arc::clone(broker), feed.clone(), ThreadWaker::default());
        let (stopping, closed, on_stop) = (feed.clone(), broker.closed.clone(), waker.clone());
        broker.spawn_task("waking a Kafka group", async move {
            closed.run_until_cancelled(stopping.stopped()).await;
            on_stop.wake();
        });
        Arc::clone(&broker).spawn_thread("kafka-member", move || {
            let takeover_wait_until = Cell::new(Instant::now());
            let mut on_joined = Some(on_joined);
            while !feed.is_stopped() && !broker.closed.is_cancelled() {
                if broker.is_runtime_stalled() {
                    waker.wait(vital.down("the app's runtime stands still"));
                    continue;
                }
                let session = Session::new(&broker, &feed, &plan, &waker, &takeover_wait_until);
                let Err(error) = session.and_then(|s| s.run(&mut vital, &mut on_joined)) else {
                    continue;
                };
                if error.kind() == ErrorKind::InvalidConfig
                    && let Some(start) = on_joined.take()
                {
                    let _ = start.send(Err(error));
                    break;
                }
                if plan.has_optional_calls() {
                    broker.hint_at_topics();
                }
                waker.wait(vital.down(error.message()));
            }
            let _ = on_left.send(());
        })?;
        Ok(Self { joined: Some(joined), left })
    }

    /// Waits for the first assignment, or for a fault that only the user can mend.
    pub async fn joined(&mut self) -> Result<()> {
        match self.joined.take() {
            Some(joined) => joined.await.unwrap_or(Ok(())),
            None => Ok(()),
        }
    }

    /// Waits until the last commit is made and the group is left.
    pub async fn left(self) {
        let _ = self.left.await;
    }
}

impl Sharing {
    /// The partitions that a member reads when the group has given it `assigned`.
    fn share(
        &self,
        sources: &Sources,
        assigned: impl Fn(&PartitionId) -> bool,
    ) -> Vec<PartitionId> {
        let all = sources.iter().flat_map(|(topic, source)| {
            (0..source.partitions).map(move |partition| (topic.clone(), partition))
        });
        let Self::Anchors(anchor_topic) = self else { return all.filter(assigned).collect() };
        let anchors = sources.get(anchor_topic).map_or(1, |source| source.partitions);
        let has_its_anchor = |id: &PartitionId| {
            let anchor = if id.0 == *anchor_topic { id.1 } else { anchor_of(id, anchors) };
            assigned(&(anchor_topic.clone(), anchor))
        };
        all.filter(has_its_anchor).collect()
    }
}

/// The anchor to which a partition is tied.
///
/// A member mostly gets anchors with neighbouring numbers. Neighbouring partitions are therefore tied
/// to anchors that lie far apart, which spreads even a topic with few partitions over the members.
fn anchor_of((topic, partition): &PartitionId, anchors: i32) -> i32 {
    let anchors = u64::from(anchors.unsigned_abs());
    let visits_all = |stride: &u64| {
        !(2..=*stride).any(|n| stride.is_multiple_of(n) && anchors.is_multiple_of(n))
    };
    let stride = ((anchors * 2).div_ceil(5)..).find(visits_all).unwrap_or(1);
    ((stable_hash(topic.as_bytes()) % anchors + u64::from(partition.unsigned_abs()) * stride)
        % anchors) as i32
}
