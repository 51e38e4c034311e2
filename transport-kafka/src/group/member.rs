//! One stay in a group: claiming the partitions that it assigns, committing, and letting them go.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use postroad_core::{
    Result, SmolStr,
    transport::{Feed, Vital},
};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{CommitMode, Consumer as _},
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};

use super::{Plan, Sharing, Sources, claim, fetcher::Fetcher, partition::Partition};
use crate::{
    broker::Broker,
    client::{Consumer, PartitionId, Role, acknowledge, poll_now, unavailable},
    config::invalid,
    threads::Bell,
};

const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// Kafka expires the offsets of topics that a group reads without subscribing to them.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(600);
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);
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
    /// Its first commit has yet to show that the group still counts it as ours.
    Claimed,
    Reading,
    /// Running handlers may go on until then.
    Draining(Instant),
    /// Its last commit has been due since then.
    Closed(Instant),
}

pub(super) struct Session<'a> {
    broker: &'a Arc<Broker>,
    feed: &'a Feed,
    plan: &'a Plan,
    bell: &'a Bell,
    member: Consumer,
    fetcher: Fetcher,
    /// See [`Plan::stride`].
    stride: u32,
    news: watch::Receiver<Sources>,
    sources: Sources,
    subscribed: Vec<SmolStr>,
    assigned: BTreeSet<PartitionId>,
    wanted: BTreeSet<PartitionId>,
    held: BTreeMap<PartitionId, Held>,
    /// Partitions that this session has committed for. Kafka drops commits with their topic.
    committed: BTreeSet<PartitionId>,
    is_member: bool,
    owes_revocation: bool,
    /// Everything is being let go, and the session then ends.
    is_leaving: bool,
    /// Times the latest recall of calls on the app's runtime. One that stands still has not given
    /// back its unstarted calls, and may never answer the others.
    recall: Option<JoinHandle<()>>,
    losses: u64,
    last_commit: Instant,
    last_full_commit: Instant,
    last_audit: Instant,
}

impl<'a> Session<'a> {
    pub fn new(
        broker: &'a Arc<Broker>,
        feed: &'a Feed,
        plan: &'a Plan,
        bell: &'a Bell,
    ) -> Result<Self> {
        let losses = broker.losses();
        broker.ensure(&plan.required)?;
        let assignor =
            if plan.sharing == Sharing::Calls { "roundrobin" } else { "cooperative-sticky" };
        let (group, replica) = (&plan.name, &broker.identity.replica);
        let mut member = broker.consumer(Role::Member { group, assignor, replica })?;
        let on_event = bell.clone();
        member.set_nonempty_callback(move || on_event.ring());
        let mut news = plan.sources.clone();
        news.mark_changed();
        let (now, stride) = (Instant::now(), plan.stride());
        Ok(Self {
            fetcher: Fetcher::start(broker, feed, &plan.name, stride)?,
            stride,
            broker,
            feed,
            plan,
            bell,
            member,
            news,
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
            last_audit: now,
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
            self.audit(suspects_loss || failure.is_some())?;
            self.retire();
            let claimed = self.claim();
            self.commit();
            self.finish_revocation()?;
            if self.is_leaving && self.held.is_empty() {
                return failure.map_or(Ok(()), |why| Err(unavailable("read", why)));
            }
            let is_settled = self.held.values().all(|held| held.stage == Stage::Reading);
            match claimed {
                Err(error) => drop(vital.down(error.message())),
                Ok(()) if (self.is_member || self.subscribed.is_empty()) && is_settled => {
                    vital.up();
                    on_joined.take().map(|start| start.send(Ok(())));
                }
                Ok(()) => {}
            }
            self.bell.wait(if is_settled { COMMIT_INTERVAL } else { BUSY_INTERVAL } * self.stride);
        }
    }

    fn follow_sources(&mut self) -> Result<()> {
        if !self.news.borrow().has_changed() {
            return Ok(());
        }
        self.sources = self.news.borrow_and_update().clone();
        let topics: Vec<_> = match &self.plan.sharing {
            Sharing::Seats(topic) => vec![topic.clone()],
            _ => self.sources.keys().cloned().collect(),
        };
        if topics != self.subscribed {
            let names: Vec<_> = topics.iter().map(SmolStr::as_str).collect();
            if names.is_empty() {
                self.member.unsubscribe();
            } else {
                self.member.subscribe(&names).map_err(|why| unavailable("subscribe", why))?;
            }
            self.subscribed = topics;
        }
        self.reconsider();
        Ok(())
    }

    fn reconsider(&mut self) {
        let share = self.plan.sharing.share(&self.sources, |id| self.assigned.contains(id));
        self.wanted = share.into_iter().filter(|_| !self.is_leaving).collect();
    }

    fn follow_group(&mut self, vital: &mut Vital) -> Result<()> {
        while let Some(polled) = poll_now(&self.member) {
            polled.map(drop).or_else(|error| self.judge(error))?;
        }
        while let Some(change) = self.member.context().take_rebalance() {
            if change.is_assignment {
                self.assigned.extend(change.partitions);
                self.is_member = true;
                acknowledge(&self.member, true).map_err(|why| unavailable("rebalance", why))?;
            } else {
                self.owes_revocation = true;
                change.partitions.iter().for_each(|id| _ = self.assigned.remove(id));
            }
            self.reconsider();
            if change.is_lost && !change.is_assignment {
                self.is_member = false;
                vital.down("it has gone on without this replica");
                for (_, held) in self.held.extract_if(.., |id, _| !self.wanted.contains(id)) {
                    held.partition.lease.revoke();
                }
                self.fetcher.update([]);
            }
        }
        Ok(())
    }

    /// Lets pass the errors that librdkafka recovers from.
    fn judge(&self, error: KafkaError) -> Result<()> {
        let group = &self.plan.name;
        match error.rdkafka_error_code() {
            Some(Code::InvalidSessionTimeout) => Err(invalid(format_args!(
                "Kafka refuses a lease of {:?}: see the broker's group.min.session.timeout.ms and \
                 group.max.session.timeout.ms",
                self.broker.identity.settings.lease
            ))),
            Some(Code::InconsistentGroupProtocol) if self.broker.wire.asena.is_some() => {
                Err(invalid(format_args!(
                    "Asena replicas are in the group {group}, and Kafka cannot mix their client \
                     with ours: stop them first, or use another service name"
                )))
            }
            Some(
                why @ (Code::GroupAuthorizationFailed
                | Code::TopicAuthorizationFailed
                | Code::InconsistentGroupProtocol),
            ) => Err(invalid(format_args!("could not join the group {group}: {why}"))),
            Some(Code::UnknownTopicOrPartition | Code::Fatal) => {
                Err(unavailable("stay in it", error))
            }
            _ if matches!(error, KafkaError::MessageConsumptionFatal(_)) => {
                Err(unavailable("stay in it", error))
            }
            _ => Ok(()),
        }
    }

    /// A topic may be deleted and made anew between two fetches. Only its missing commits show that.
    fn audit(&mut self, at_once: bool) -> Result<()> {
        if !at_once && (self.is_leaving || self.last_audit.elapsed() < AUDIT_INTERVAL * self.stride)
        {
            return Ok(());
        }
        let mut ids: Vec<_> = self.committed.iter().cloned().collect();
        ids.dedup_by(|a, b| a.0 == b.0);
        ids.retain(|id| self.sources.contains_key(&id.0));
        let marks = claim::bookmarks(self.fetcher.client(), &ids).unwrap_or_default();
        self.last_audit = Instant::now();
        ids.iter().zip(marks).try_for_each(|(id, mark)| self.expect_commit(id, mark.is_some()))
    }

    fn expect_commit(&self, id: &PartitionId, is_there: bool) -> Result<()> {
        if is_there || !self.committed.contains(id) {
            return Ok(());
        }
        let what = format!("the topic {} or the group {} was deleted", id.0, self.plan.name);
        self.broker.report_loss(&what);
        Err(unavailable("go on reading", what))
    }

    /// Moves partitions that are no longer wanted, or no longer leased, towards their last commit.
    fn retire(&mut self) {
        let now = Instant::now();
        let keeps_calls = self.plan.sharing == Sharing::Calls;
        let drain = if keeps_calls { CALL_RECALL } else { self.broker.identity.settings.drain };
        for (id, Held { partition, stage }) in &mut self.held {
            let lease = &partition.lease;
            let is_over = !self.wanted.contains(id) || !lease.is_held(now.into());
            if is_over && matches!(stage, Stage::Claimed | Stage::Reading) {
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

    /// Takes up wanted partitions. One topic's trouble does not hold up the others.
    fn claim(&mut self) -> Result<()> {
        let is_due = |id: &&PartitionId| !self.owes_revocation && !self.held.contains_key(*id);
        let ids: Vec<_> = self.wanted.iter().filter(is_due).cloned().collect();
        let mut marks = claim::bookmarks(self.fetcher.client(), &ids)?;
        claim::excuse_living_holders(self.broker, &self.plan.name, &mut marks);
        let mut marks = marks.into_iter();
        let mut outcome = Ok(());
        for ids in ids.chunk_by(|a, b| a.0 == b.0) {
            let marks: Vec<_> = marks.by_ref().take(ids.len()).collect();
            ids.iter()
                .zip(&marks)
                .try_for_each(|(id, mark)| self.expect_commit(id, mark.is_some()))?;
            let source = &self.sources[&ids[0].0];
            let ledgers = claim::ledgers(self.broker, source, ids, marks);
            let ledgers = ledgers.map_err(|error| outcome = Err(error)).unwrap_or_default();
            for (id, ledger) in ids.iter().zip(ledgers) {
                let links = (self.broker, self.feed, self.bell);
                let partition = Partition::new(id.clone(), source.content.clone(), ledger, links);
                self.held.insert(
                    id.clone(),
                    Held { partition: Arc::new(partition), stage: Stage::Claimed },
                );
            }
        }
        outcome
    }

    fn commit(&mut self) {
        let is_urgent = |held: &Held| {
            matches!(held.stage, Stage::Claimed | Stage::Closed(_)) || held.partition.is_urgent()
        };
        if self.last_commit.elapsed() < COMMIT_INTERVAL && !self.held.values().any(is_urgent) {
            return;
        }
        let always = self.last_full_commit.elapsed() > RECOMMIT_INTERVAL;
        let mut list = TopicPartitionList::new();
        let mut commits = Vec::new();
        for (id, Held { partition, .. }) in &self.held {
            let Some(commit) = partition.begin_commit(always) else { continue };
            let mut entry = list.add_partition(&id.0, id.1);
            // Only a negative offset is refused.
            let _ = entry.set_offset(Offset::Offset(commit.mark.offset()));
            entry.set_metadata(commit.mark.metadata());
            commits.push((Arc::clone(partition), commit));
        }
        if commits.is_empty() {
            return;
        }
        self.last_commit = Instant::now();
        let outcome = self.member.commit(&list, CommitMode::Sync);
        let is_stored =
            outcome.inspect_err(|why| tracing::debug!("a commit failed: {why}")).is_ok();
        if always && is_stored {
            self.last_full_commit = self.last_commit;
        }
        let mut claimed = Vec::new();
        for (partition, commit) in commits {
            partition.end_commit(commit, is_stored);
            let Some(held) = self.held.get_mut(&partition.id) else { continue };
            match held.stage {
                Stage::Claimed if is_stored => {
                    held.stage = Stage::Reading;
                    self.committed.insert(partition.id.clone());
                    self.broker.keep_renewed(&partition.lease, self.last_commit);
                    claimed.push(partition);
                }
                Stage::Closed(since) => {
                    let is_overdue =
                        since.elapsed() > GRACE && !self.wanted.contains(&partition.id);
                    if is_stored || is_overdue {
                        self.held.remove(&partition.id);
                    }
                }
                _ => {}
            }
        }
        if claimed.is_empty() { self.fetcher.wake() } else { self.fetcher.update(claimed) }
    }

    fn finish_revocation(&mut self) -> Result<()> {
        if self.owes_revocation && self.held.keys().all(|id| self.wanted.contains(id)) {
            self.owes_revocation = false;
            acknowledge(&self.member, false).map_err(|why| unavailable("rebalance", why))?;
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
