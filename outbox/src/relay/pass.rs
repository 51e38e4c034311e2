//! One run over a lane's rows.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use postroad_core::{MessageId, Outlet, Result};

use super::{
    Shared,
    aside::Aside,
    batch::{self, Row},
    leases::Term,
    news::{Lane, Snapshot, Span},
    publish::{Outcome, publish},
};

/// After this many batches, other lanes get their turn.
const MAX_BATCHES: usize = 50;

/// Sends a lane's rows as they were at one moment.
///
/// Rows that were committed later wait for the next pass, even inside the span: a row before them
/// with the same key may be outside it.
pub(super) struct Pass {
    pub shared: Arc<Shared>,
    pub lane: Lane,
    pub outlet: Outlet,
    pub snapshot: Snapshot,
    pub term: Term,
    /// Where rows may still wait.
    pub left: Option<Span>,
    /// Rows that were sent but could not be deleted. They are not sent again.
    pub confirmed: BTreeMap<i64, MessageId>,
    pub aside: Aside,
    /// Earlier passes have failed, so a refusal is more than a moment's.
    pub may_set_aside: bool,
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
            let rest = self.left.and_then(|span| span.after(last));
            let database = async {
                let next = self.read(rest.filter(|_| batches_left > 0));
                let (settled, next) = tokio::join!(self.settle(&unsettled), next);
                settled.and(next)
            };
            let (mut outcome, next) = tokio::join!(self.publish(rows), database);
            self.set_aside(&mut outcome).await;
            let first_left = outcome.left.first().map(|(seq, _)| *seq);
            let before = std::mem::replace(&mut unsettled, outcome);
            rows = next.inspect_err(|_| self.keep([&before, &unsettled]))?;
            self.left =
                first_left.zip(self.left).map(|(first, span)| Span { first, ..span }).or(rest);
            if first_left.is_some() {
                break;
            }
        }
        self.settle(&unsettled).await.inspect_err(|_| self.keep([&unsettled]))?;
        self.confirmed.retain(|seq, _| self.left.is_some_and(|span| *seq >= span.first));
        unsettled.failures.pop().map_or(Ok(()), Err)
    }

    /// Lets the pass go on past refused rows, unless the whole broker is down.
    async fn set_aside(&mut self, outcome: &mut Outcome) {
        self.aside.add(&outcome.held_back);
        if !self.may_set_aside || outcome.failures.is_empty() {
            return;
        }
        let probe = self.shared.abandon.run_until_cancelled(self.outlet.transport().probe());
        if !outcome.sent.is_empty() || matches!(probe.await, Some(Ok(()))) {
            self.aside.add(&std::mem::take(&mut outcome.left));
            self.aside.note_refused_subjects(&outcome.answers);
            outcome.failures.clear();
        }
    }

    /// Leaves rows that the database did not settle to the next pass.
    fn keep<'a>(&mut self, outcomes: impl IntoIterator<Item = &'a Outcome>) {
        for Outcome { sent, parked, .. } in outcomes {
            self.confirmed.extend(sent.iter().cloned());
            for seq in sent.iter().map(|row| row.0).chain(parked.iter().map(|row| row.0)) {
                self.left = Some(Span { first: seq, last: seq }.cover(self.left));
            }
        }
    }

    async fn read(&self, span: Option<Span>) -> Result<Vec<Row>> {
        let Some(span) = span else { return Ok(Vec::new()) };
        batch::read(&self.shared.connections, &self.lane, &self.outlet, span, &self.snapshot).await
    }

    async fn publish(&self, rows: Vec<Row>) -> Outcome {
        let Shared { figures, abandon, .. } = &*self.shared;
        figures.claimed.fetch_add(rows.len(), Relaxed);
        let outcome =
            publish(&self.outlet, rows, &self.confirmed, &self.aside, &self.term, abandon).await;
        let is_new = |(seq, _): &&(i64, MessageId)| !self.confirmed.contains_key(seq);
        figures.published.fetch_add(outcome.sent.iter().filter(is_new).count(), Relaxed);
        figures.publish_failed.fetch_add(outcome.failures.len() + outcome.parked.len(), Relaxed);
        outcome
    }

    async fn settle(&self, Outcome { sent, parked, .. }: &Outcome) -> Result<()> {
        let sent = sent.iter().map(|(seq, _)| *seq);
        batch::settle(&self.shared.connections, &self.lane, &self.snapshot, sent, parked).await?;
        if let Some((_, reason)) = parked.first() {
            let (service, rows) = (&self.lane.service, parked.len());
            tracing::error!(service, rows, "parked rows of the outbox, the first for {reason}");
        }
        Ok(())
    }
}
