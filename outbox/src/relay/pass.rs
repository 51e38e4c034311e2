//! One run over a queue's rows.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use postroad_core::{MessageId, Outlet, Result};

use super::{
    Shared,
    batch::{self, Row},
    deferred::Deferred,
    leases::LeaseExpiry,
    publish::{Outcome, publish},
    selection::{Queue, SeqRange, Snapshot},
};

/// After this many batches, other queues get their turn.
const MAX_BATCHES: usize = 50;

/// Sends a queue's rows as they were at one moment.
///
/// Rows that were committed later wait for the next pass, even inside the range: a row before them
/// with the same key may be outside it.
pub(super) struct Pass {
    pub shared: Arc<Shared>,
    pub queue: Queue,
    pub outlet: Outlet,
    pub snapshot: Snapshot,
    pub expiry: LeaseExpiry,
    /// Where rows may still wait.
    pub left: Option<SeqRange>,
    /// Rows that were sent but could not be deleted. They are not sent again.
    pub confirmed: BTreeMap<i64, MessageId>,
    pub deferred: Deferred,
    /// Whether earlier passes have failed too, which shows that a refusal is lasting.
    pub may_defer: bool,
}

impl Pass {
    /// While a batch is with the broker, the one before it is deleted and the next is read.
    pub async fn run(&mut self) -> Result<()> {
        let mut rows = self.read(self.left).await?;
        let mut unsettled = Outcome::default();
        for batches_left in (0..MAX_BATCHES).rev() {
            let Some(last) = rows.last().map(|row| row.seq) else {
                self.left = None;
                break;
            };
            let rest = self.left.and_then(|range| range.after(last));
            let queries = async {
                let next = self.read(if batches_left > 0 { rest } else { None });
                let (settled, next) = tokio::join!(self.settle(&unsettled), next);
                settled.and(next)
            };
            let (mut outcome, next) = tokio::join!(self.publish(rows), queries);
            self.defer_refused(&mut outcome).await;
            let first_left = outcome.left.first().map(|(seq, _)| *seq);
            let before = std::mem::replace(&mut unsettled, outcome);
            rows = next.inspect_err(|_| self.leave_for_next_pass([&before, &unsettled]))?;
            self.left = first_left
                .zip(self.left)
                .map(|(first, range)| SeqRange { first, ..range })
                .or(rest);
            if first_left.is_some() {
                break;
            }
        }
        self.settle(&unsettled).await.inspect_err(|_| self.leave_for_next_pass([&unsettled]))?;
        self.confirmed.retain(|seq, _| self.left.is_some_and(|range| *seq >= range.first));
        unsettled.failures.pop().map_or(Ok(()), Err)
    }

    /// Defers refused rows so that the pass can go on, unless the whole broker is down.
    async fn defer_refused(&mut self, outcome: &mut Outcome) {
        self.deferred.add(&outcome.held_back);
        if !self.may_defer || outcome.failures.is_empty() {
            return;
        }
        let probe = self.shared.abandon.run_until_cancelled(self.outlet.transport().probe());
        if !outcome.sent.is_empty() || matches!(probe.await, Some(Ok(()))) {
            self.deferred.add(&std::mem::take(&mut outcome.left));
            self.deferred.defer_refused_subjects(&outcome.answers);
            outcome.failures.clear();
        }
    }

    /// Leaves rows that the database did not settle to the next pass.
    fn leave_for_next_pass<'a>(&mut self, outcomes: impl IntoIterator<Item = &'a Outcome>) {
        for Outcome { sent, parked, .. } in outcomes {
            self.confirmed.extend(sent.iter().cloned());
            for seq in sent.iter().map(|row| row.0).chain(parked.iter().map(|row| row.0)) {
                self.left = Some(SeqRange { first: seq, last: seq }.cover(self.left));
            }
        }
    }

    async fn read(&self, range: Option<SeqRange>) -> Result<Vec<Row>> {
        let Some(range) = range else { return Ok(Vec::new()) };
        batch::read(&self.shared.connections, &self.queue, &self.outlet, range, &self.snapshot)
            .await
    }

    async fn publish(&self, rows: Vec<Row>) -> Outcome {
        let Shared { metrics, abandon, .. } = &*self.shared;
        metrics.claimed.fetch_add(rows.len(), Relaxed);
        let outcome =
            publish(&self.outlet, rows, &self.confirmed, &self.deferred, &self.expiry, abandon)
                .await;
        let is_new = |(seq, _): &&(i64, MessageId)| !self.confirmed.contains_key(seq);
        metrics.published.fetch_add(outcome.sent.iter().filter(is_new).count(), Relaxed);
        metrics.publish_failed.fetch_add(outcome.failures.len() + outcome.parked.len(), Relaxed);
        outcome
    }

    async fn settle(&self, Outcome { sent, parked, .. }: &Outcome) -> Result<()> {
        let sent = sent.iter().map(|(seq, _)| *seq);
        batch::settle(&self.shared.connections, &self.queue, &self.snapshot, sent, parked).await?;
        if let Some((_, reason)) = parked.first() {
            let (service, rows) = (&self.queue.service, parked.len());
            tracing::error!(service, rows, "parked rows of the outbox, the first for {reason}");
        }
        Ok(())
    }
}
