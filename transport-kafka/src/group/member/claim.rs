//! Taking up the partitions that the group has given to this member.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use postroad_core::{Result, SmolStr};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{Held, Session, Stage};
use crate::{
    client::{PartitionId, failed_to},
    group::{CommitState, commits, leases::TAKEOVER_WAIT, partition::Partition, start},
};

/// After this long the other topics wait for the next round, so that commits go on.
const CLAIM_ROUND: Duration = Duration::from_secs(1);

impl Session<'_> {
    /// Claims wanted partitions. One topic's trouble does not hold up the others.
    pub(super) fn claim(&mut self) -> Result<()> {
        let is_due = |id: &&PartitionId| !self.owes_revocation && !self.held.contains_key(*id);
        let ids: Vec<_> = self.wanted.iter().filter(is_due).cloned().collect();
        let mut states = commits::read_commits(self.fetcher.client(), &ids)?;
        let holders: Vec<_> = states.iter().map(|state| state.as_ref()?.holder.clone()).collect();
        commits::forget_living_holders(self.broker, &self.plan.name, &mut states);

        let mut claims = ids
            .into_iter()
            .zip(states)
            .zip(holders)
            .map(|((id, state), holder)| Claim { id, state, holder })
            .collect::<Vec<_>>();
        let mut by_topic: Vec<_> = claims.chunk_by_mut(|a, b| a.id.0 == b.id.0).collect();
        fastrand::shuffle(&mut by_topic);
        let began = Instant::now();
        let mut outcome = Ok(());
        for claims in by_topic {
            if began.elapsed() > CLAIM_ROUND {
                break;
            }
            if let Err(error) = self.claim_topic(claims) {
                outcome = Err(error);
            }
        }
        outcome
    }

    /// Each topic gets a commit of its own, as librdkafka reports one that is partly refused as stored.
    fn claim_topic(&mut self, claims: &mut [Claim]) -> Result<()> {
        claims.iter().try_for_each(|claim| self.expect_commit(&claim.id, claim.state.is_some()))?;
        let ids: Vec<_> = claims.iter().map(|claim| claim.id.clone()).collect();
        let states = claims.iter_mut().map(|claim| claim.state.take()).collect();
        let topic = &ids[0].0;
        let source = &self.sources[topic];
        let start = start::find(self.broker, self.plan.registry.as_ref(), source, &ids, states)?;
        let links = (self.broker, self.feed, self.waker);
        let open = |(id, tracker): (&PartitionId, _)| {
            let mut partition = Partition::new(id.clone(), source.content.clone(), tracker, links);
            partition.serial_reader = source.is_serial.then(|| self.fetcher.waker());
            Arc::new(partition)
        };
        let partitions: Vec<_> = ids.iter().zip(start.trackers).map(open).collect();

        let first_commits =
            partitions.iter().filter_map(|one| Some((Arc::clone(one), one.begin_commit(true)?)));
        let outcome = self.store(first_commits.collect(), |_| true);
        // A commit that seems to have failed may be stored all the same.
        let own = &self.broker.identity.replica;
        if claims.iter().any(|claim| claim.holder.as_ref().is_some_and(|holder| holder != own)) {
            self.takeover_wait_until.set(Instant::now() + TAKEOVER_WAIT);
        }
        if let Err(error) = outcome {
            return match error.rdkafka_error_code() {
                // The group is changing, and will say anew what this member holds.
                Some(
                    Code::RebalanceInProgress | Code::IllegalGeneration | Code::UnknownMemberId,
                ) => Ok(()),
                _ => Err(failed_to(format_args!("take up the topic {topic}"), error)),
            };
        }
        start.findings.report(self.broker);
        let mut readable = Vec::new();
        for (claim, partition) in claims.iter().zip(partitions) {
            self.leases.add(claim.id.clone(), &partition.lease);
            self.committed.insert(claim.id.clone());
            let must_wait =
                claim.holder.is_some() && Instant::now() < self.takeover_wait_until.get();
            let stage = if must_wait { Stage::Waiting } else { Stage::Reading };
            if stage == Stage::Reading {
                readable.push(Arc::clone(&partition));
            }
            self.held.insert(claim.id.clone(), Held { partition, stage });
        }
        self.fetcher.update(readable);
        Ok(())
    }

    /// Starts to read the partitions that were taken over, once their last holder has had time to stop.
    pub(super) fn end_waiting(&mut self) {
        if Instant::now() < self.takeover_wait_until.get() {
            return;
        }
        for held in self.held.values_mut().filter(|held| held.stage == Stage::Waiting) {
            held.stage = Stage::Reading;
            self.fetcher.update([Arc::clone(&held.partition)]);
        }
    }
}

/// A partition that is to be claimed, as the group's last commit has it.
struct Claim {
    id: PartitionId,
    state: Option<CommitState>,
    /// The replica that has not let go of it, whether that one lives or not.
    holder: Option<SmolStr>,
}
