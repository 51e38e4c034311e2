//! A member's commits. Each one that is accepted also renews its leases.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{CommitMode, Consumer as _},
    error::KafkaResult,
};

use super::{COMMIT_INTERVAL, GRACE, Held, Session, Stage};
use crate::{
    client::PartitionId,
    group::partition::{Commit, Partition},
    registry::Position,
};

/// How often every partition is committed and copied. Kafka expires the commits of topics that a
/// group reads without subscribing to them, and its shortest retention is a minute.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(30);

impl Session<'_> {
    /// Commits what has changed, and lets go of the partitions whose last commit that was.
    pub(super) fn commit(&mut self) {
        let is_closed = |held: &Held| matches!(held.stage, Stage::Closed(_));
        let is_urgent = |held: &Held| is_closed(held) || held.partition.is_urgent();
        if self.last_commit.elapsed() < COMMIT_INTERVAL && !self.held.values().any(is_urgent) {
            return;
        }
        let is_full = self.last_full_commit.elapsed() > RECOMMIT_INTERVAL;
        let begin = |held: &Held, always| {
            Some((Arc::clone(&held.partition), held.partition.begin_commit(always)?))
        };
        let mut commits: Vec<_> =
            self.held.values().filter_map(|held| begin(held, is_full)).collect();
        if commits.is_empty() && self.leases.need_commit() {
            commits.extend(fastrand::choice(self.held.values()).and_then(|held| begin(held, true)));
        }
        if commits.is_empty() {
            return;
        }
        self.last_commit = Instant::now();
        let outcome = self.store(commits, |id| is_full || self.held.get(id).is_some_and(is_closed));
        if let Err(why) = &outcome {
            tracing::debug!("a commit failed: {why}");
        }
        let is_stored = outcome.is_ok();
        if is_full && is_stored {
            self.last_full_commit = self.last_commit;
        }
        self.held.retain(|id, held| {
            let Stage::Closed(since) = held.stage else { return true };
            if is_stored {
                self.leases.detach(id);
                return false;
            }
            let is_overdue = since.elapsed() > GRACE && !self.wanted.contains(id);
            if is_overdue {
                self.leases.revoke(id);
            }
            !is_overdue
        });
        self.fetcher.wake();
    }

    /// Sends one commit, and saves a copy for the partitions that `needs_copy` chooses.
    pub(super) fn store(
        &self,
        commits: Vec<(Arc<Partition>, Commit)>,
        needs_copy: impl Fn(&PartitionId) -> bool,
    ) -> KafkaResult<()> {
        let mut list = TopicPartitionList::new();
        let mut copies = Vec::new();
        for (partition, Commit { state, .. }) in &commits {
            let position = Position { offset: state.offset(), metadata: state.metadata() };
            let mut entry = list.add_partition(&partition.id.0, partition.id.1);
            // Only a negative offset is refused.
            let _ = entry.set_offset(Offset::Offset(position.offset));
            entry.set_metadata(&position.metadata);
            if needs_copy(&partition.id) {
                copies.push((partition.id.clone(), position));
            }
        }
        let sent = Instant::now();
        let outcome = self.member.commit(&list, CommitMode::Sync);
        for (partition, commit) in commits {
            partition.end_commit(commit, outcome.is_ok());
        }
        outcome?;
        self.leases.commit_accepted(sent);
        if let Some(registry) = &self.plan.registry {
            copies.into_iter().for_each(|(id, position)| registry.save_position(&id, position));
        }
        Ok(())
    }
}
