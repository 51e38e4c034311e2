//! One stay in a group: claiming the partitions that it assigns, committing, and letting them go.

mod claim;
mod commit;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use postroad_core::{
    Result, SmolStr,
    transport::{Feed, Vital},
};
use rdkafka::{
    consumer::Consumer as _,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};

use super::{
    Plan, Sharing, Sources, commits, fetcher::Fetcher, leases::Leases, partition::Partition,
};
use crate::{
    broker::Broker,
    client::{Consumer, PartitionId, Role, acknowledge, failed_to, poll_now, unavailable},
    config::invalid,
    threads::ThreadWaker,
};

const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
const COMMIT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const BUSY_INTERVAL: Duration = Duration::from_millis(5);
/// How long the engine gets to give back the calls that it has not started.
const CALL_RECALL: Duration = Duration::from_millis(250);
/// How long cancelled handlers get to end, and then the last commit to succeed.
const GRACE: Duration = Duration::from_secs(1);

struct Held {
    partition: Arc<Partition>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It is claimed, but its last holder may still be running its records. It is not let go
    /// meanwhile, since a replica that finds no holder starts at once.
    Waiting,
    Reading,
    /// No more records start, and running handlers may go on until this time.
    Draining(Instant),
    /// Only the last commit is left to make. It has been due since this time.
    Closed(Instant),
}

pub(super) struct Session<'a> {
    broker: &'a Arc<Broker>,
    feed: &'a Feed,
    plan: &'a Plan,
    waker: &'a ThreadWaker,
    member: Consumer,
    fetcher: Fetcher,
    leases: Leases,
    /// Until this time, a replica from which this one has taken partitions may still be running their
    /// records. It is kept from one session to the next.
    takeover_wait_until: &'a Cell<Instant>,
    /// See [`Plan::slowdown`].
    slowdown: u32,
    source_updates: watch::Receiver<Sources>,
    sources: Sources,
    subscribed: Vec<SmolStr>,
    /// What the group has given this member.
    assigned: BTreeSet<PartitionId>,
    /// What this member should read, given what is assigned to it.
    wanted: BTreeSet<PartitionId>,
    /// What this member has claimed, and not yet let go.
    held: BTreeMap<PartitionId, Held>,
    /// Partitions that this session has committed for. Kafka drops commits with their topic.
    committed: BTreeSet<PartitionId>,
    is_member: bool,
    /// Whether the group waits for this member to confirm that it has let partitions go.
    owes_revocation: bool,
    /// Everything is being let go, and the session then ends.
    is_leaving: bool,
    /// A timer of [`CALL_RECALL`] that runs on the app's runtime, from the latest recall of calls.
    /// Until it ends, the runtime may be blocked. The engine has then not given back the calls that
    /// it has yet to start, so they must not be detached.
    recall: Option<JoinHandle<()>>,
    losses: u64,
    last_commit: Instant,
    last_full_commit: Instant,
    commits_checked_at: Instant,
}

impl<'a> Session<'a> {
    pub fn new(
        broker: &'a Arc<Broker>,
        feed: &'a Feed,
        plan: &'a Plan,
        waker: &'a ThreadWaker,
        takeover_wait_until: &'a Cell<Instant>,
    ) -> Result<Self> {
        let losses = broker.losses();
        broker.ensure(&plan.required)?;
        let assignor =
            if plan.sharing == Sharing::Calls { "roundrobin" } else { "cooperative-sticky" };
        let (group, replica) = (&plan.name, &broker.identity.replica);
        let mut member = broker.consumer(Role::Member { group, assignor, replica })?;
        let on_event = waker.clone();
        member.set_nonempty_callback(move || on_event.wake());
        let mut source_updates = plan.sources.clone();
        source_updates.mark_changed();
        let (now, slowdown) = (Instant::now(), plan.slowdown());
        let fetcher = Fetcher::start(broker, feed, group, slowdown)?;
        Ok(Self {
            leases: Leases::start(broker, group, fetcher.client())?,
            fetcher,
            takeover_wait_until,
            slowdown,
            broker,
            feed,
            plan,
            waker,
            member,
            source_updates,
            sources: Sources::new(),
            subscribed: Vec::new(),
            assigned: BTreeSet::new(),
            wanted: BTreeSet::new(),
            held: BTreeMap::new(),
            committed: BTreeSet::new(),
            is_member: false,
            owes_revocation: false,
            is_leaving: false,
            recall: None,
            losses,
            last_commit: now,
            last_full_commit: now,
            commits_checked_at: now,
        })
    }

    /// Returns when the app stops or a new session is needed.
    pub fn run(
        mut self,
        vital: &mut Vital,
        on_joined: &mut Option<oneshot::Sender<Result<()>>>,
    ) -> Result<()> {
        loop {
            self.follow_sources()?;
            self.follow_group(vital)?;
            if self.broker.is_runtime_stalled() {
                return Err(unavailable("keep the lease", "the app's runtime stands still"));
            }
            let failure = self.fetcher.failure();
            if failure.is_some() || self.feed.is_stopped() || self.broker.closed.is_cancelled() {
                self.is_leaving = true;
                self.wanted.clear();
            }
            let losses = self.broker.losses();
            let suspects_loss = std::mem::replace(&mut self.losses, losses) != losses;
            self.check_commits(suspects_loss || failure.is_some())?;
            self.end_waiting();
            self.drain_unwanted();
            self.commit();
            let claimed = self.claim();
            self.finish_revocation()?;
            if self.is_leaving && self.held.is_empty() {
                return failure.map_or(Ok(()), Err);
            }
            let is_settled = self.held.keys().eq(&self.wanted)
                && self
                    .held
                    .values()
                    .all(|held| matches!(held.stage, Stage::Waiting | Stage::Reading));
            let mut pause =
                if is_settled { COMMIT_INTERVAL } else { BUSY_INTERVAL } * self.slowdown;
            match claimed {
                Err(error) => pause = vital.down(error.message()).min(COMMIT_INTERVAL),
                Ok(()) if (self.is_member || self.subscribed.is_empty()) && is_settled => {
                    vital.up();
                    if let Some(start) = on_joined.take() {
                        let _ = start.send(Ok(()));
                    }
                }
                Ok(()) => {}
            }
            self.waker.wait(pause);
        }
    }

    fn follow_sources(&mut self) -> Result<()> {
        if !self.source_updates.borrow().has_changed() {
            return Ok(());
        }
        self.sources = self.source_updates.borrow_and_update().clone();
        // The commits of a topic that no replica reads may expire.
        self.committed.retain(|(topic, _)| self.sources.contains_key(topic));
        let topics: Vec<_> = match &self.plan.sharing {
            Sharing::Anchors(topic) => vec![topic.clone()],
            _ => self.sources.keys().cloned().collect(),
        };
        if topics != self.subscribed {
            let names: Vec<_> = topics.iter().map(SmolStr::as_str).collect();
            if names.is_empty() {
                self.member.unsubscribe();
            } else {
                self.member.subscribe(&names).map_err(|why| failed_to("subscribe", why))?;
            }
            self.subscribed = topics;
        }
        self.update_wanted();
        Ok(())
    }

    fn update_wanted(&mut self) {
        let share = self.plan.sharing.share(&self.sources, |id| self.assigned.contains(id));
        self.wanted = if self.is_leaving { BTreeSet::new() } else { share.into_iter().collect() };
    }

    fn follow_group(&mut self, vital: &mut Vital) -> Result<()> {
        while let Some(polled) = poll_now(&self.member) {
            polled.map(drop).or_else(|error| self.check_error(error))?;
        }
        while let Some(change) = self.member.context().take_rebalance() {
            if change.is_assignment {
                self.assigned.extend(change.partitions);
                self.is_member = true;
                self.leases.joined();
                if self.plan.sharing == Sharing::Calls {
                    // A replica that has left may have handed calls over to a new topic.
                    self.broker.hint_at_topics();
                }
                acknowledge(&self.member, true).map_err(|why| failed_to("rebalance", why))?;
            } else {
                self.owes_revocation = true;
                change.partitions.iter().for_each(|id| _ = self.assigned.remove(id));
            }
            self.update_wanted();
            if change.is_lost && !change.is_assignment {
                self.is_member = false;
                vital.down("it has gone on without this replica");
                for (id, _) in self.held.extract_if(.., |id, _| !self.wanted.contains(id)) {
                    self.leases.revoke(&id);
                }
                self.fetcher.update([]);
            }
        }
        Ok(())
    }

    /// Fails for an error that ends the session. librdkafka recovers from the others by itself.
    fn check_error(&self, error: KafkaError) -> Result<()> {
        let group = &self.plan.name;
        match error.rdkafka_error_code() {
            Some(Code::InvalidSessionTimeout) => Err(invalid(format_args!(
                "Kafka refuses a lease of {:?}: see the broker's group.min.session.timeout.ms and \
                 group.max.session.timeout.ms",
                self.broker.identity.settings.lease
            ))),
            Some(Code::InconsistentGroupProtocol) => {
                Err(invalid(self.broker.format.explain_group_conflict(group)))
            }
            Some(why @ (Code::GroupAuthorizationFailed | Code::TopicAuthorizationFailed)) => {
                Err(invalid(format_args!("could not join the group {group}: {why}")))
            }
            Some(Code::UnknownTopicOrPartition | Code::Fatal) => {
                Err(failed_to("stay in it", error))
            }
            _ if matches!(error, KafkaError::MessageConsumptionFatal(_)) => {
                Err(failed_to("stay in it", error))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the group still has this session's commits. If a topic is deleted and made anew
    /// between two fetches, nothing else shows it.
    fn check_commits(&mut self, at_once: bool) -> Result<()> {
        if !at_once
            && (self.is_leaving
                || self.commits_checked_at.elapsed() < COMMIT_CHECK_INTERVAL * self.slowdown)
        {
            return Ok(());
        }
        let mut ids: Vec<_> = self.committed.iter().cloned().collect();
        ids.dedup_by(|a, b| a.0 == b.0);
        let states = commits::read_commits(self.fetcher.client(), &ids).unwrap_or_default();
        self.commits_checked_at = Instant::now();
        ids.iter().zip(states).try_for_each(|(id, state)| self.expect_commit(id, state.is_some()))
    }

    fn expect_commit(&self, id: &PartitionId, is_there: bool) -> Result<()> {
        if is_there || !self.committed.contains(id) {
            return Ok(());
        }
        let what = format!("the topic {} or the group {} was deleted", id.0, self.plan.name);
        if !self.plan.has_optional_calls() {
            self.broker.report_loss(&what);
        }
        Err(unavailable("go on reading", what))
    }

    /// Moves partitions that are no longer wanted, or no longer leased, towards their last commit.
    fn drain_unwanted(&mut self) {
        let now = Instant::now();
        let keeps_calls = self.plan.sharing == Sharing::Calls;
        let drain = if keeps_calls { CALL_RECALL } else { self.broker.identity.settings.drain };
        for (id, Held { partition, stage }) in &mut self.held {
            let lease = &partition.lease;
            let is_over = !self.wanted.contains(id) || !lease.is_held(now.into());
            if is_over && *stage == Stage::Reading {
                // Calls that are cancelled after a recall are answered, and not run elsewhere.
                if !lease.is_lost(now.into()) {
                    lease.recall();
                }
                *stage = Stage::Draining(now + drain);
                let wait = async { tokio::time::sleep(CALL_RECALL).await };
                self.recall = keeps_calls.then(|| self.broker.runtime.spawn(wait));
                self.fetcher.update([]);
            }
            let Stage::Draining(deadline) = *stage else { continue };
            if now < deadline && lease.is_lost(now.into()) {
                partition.note_lapse();
            }
            let is_noticed = self.recall.as_ref().is_none_or(JoinHandle::is_finished);
            let is_late = now >= deadline && is_noticed || self.broker.closed.is_cancelled();
            if is_late && keeps_calls && !lease.is_lost(now.into()) {
                partition.close(true);
            } else if partition.is_idle() || is_late && now >= deadline + GRACE {
                lease.revoke();
                partition.close(false);
            } else {
                if is_late {
                    lease.revoke();
                }
                continue;
            }
            *stage = Stage::Closed(now);
        }
    }

    fn finish_revocation(&mut self) -> Result<()> {
        if self.owes_revocation && self.held.keys().all(|id| self.wanted.contains(id)) {
            self.owes_revocation = false;
            acknowledge(&self.member, false).map_err(|why| failed_to("rebalance", why))?;
        }
        Ok(())
    }
}

// The member leaves its group when its client is dropped, which waits for every acknowledgement.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.held.values().for_each(|held| held.partition.lease.revoke());
        self.member.context().close();
        let unanswered = std::iter::from_fn(|| self.member.context().take_rebalance());
        let owed = self.owes_revocation.then_some(false);
        for is_assignment in owed.into_iter().chain(unanswered.map(|change| change.is_assignment)) {
            let _ = acknowledge(&self.member, is_assignment);
        }
    }
}
