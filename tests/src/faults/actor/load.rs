//! The lanes that emit, call and commit. Each waits for one outcome before it sends again.

use std::time::Duration;

use fastrand::Rng;
use postroad::{BoxError, Client, outbox::EmitWithin};
use sqlx::PgPool;
use tokio::{task::JoinSet, time::sleep};

use super::{Act, Job, Part, QUOTE, Role};
use crate::faults::history::{Fact, Kind, Recorder, Tag};

const MOST_AT_ONCE: usize = 5;

struct Lane {
    client: Client,
    recorder: Recorder,
    rng: Rng,
    next: Tag,
    /// The mean time for each message.
    pace: Duration,
}

pub(super) fn start(part: &Part, client: &Client, tasks: &mut JoinSet<()>) {
    let (id, setup) = (part.script.id, &part.script.setup);
    let lanes = |kind, count: u64, share: f64| {
        let pace = Duration::from_secs_f64(count as f64 / (f64::from(setup.rate) * share));
        (0..count).map(move |lane| {
            let next = Tag::first(id, kind, lane);
            let (client, recorder) = (client.clone(), part.recorder.clone());
            Lane { client, recorder, rng: Rng::with_seed(setup.seed ^ next.0), next, pace }
        })
    };
    match (part.script.role, &part.outbox) {
        (Role::Producer, _) => {
            let orders = lanes(Kind::Keyed, 100, 0.7).chain(lanes(Kind::Unkeyed, 20, 0.28));
            // Without a database billing handles no transfers.
            let reversals = lanes(Kind::Reversal, if part.outbox.is_some() { 2 } else { 0 }, 0.02);
            for lane in orders.chain(reversals) {
                tasks.spawn(lane.keep_emitting());
            }
        }
        (Role::Caller, _) => {
            for lane in lanes(Kind::Call, 32, 0.1) {
                tasks.spawn(lane.keep_calling());
            }
        }
        (Role::Teller, Some(outbox)) => {
            for lane in lanes(Kind::Row, 4, 0.02) {
                tasks.spawn(lane.keep_committing(outbox.pool().clone()));
            }
        }
        _ => {}
    }
}

impl Lane {
    /// Waits for the turn of the next `count` messages.
    async fn next_tags(&mut self, count: usize) -> Vec<Tag> {
        sleep(self.pace.mul_f64(count as f64 * 2.0 * self.rng.f64())).await;
        let first = self.next;
        self.next = first.after(count);
        (0..count).map(|nth| first.after(nth)).collect()
    }

    async fn next_jobs(&mut self) -> Vec<Job> {
        let count = self.rng.usize(1..=MOST_AT_ONCE);
        let tags = self.next_tags(count).await;
        let mut act = || match self.rng.u32(..10_000) {
            0..5 => Act::FailAlways,
            5..10 => Act::Refuse,
            10..110 => Act::FailOnce,
            110..120 => Act::Sleep(500),
            120..1000 => Act::Sleep(5),
            _ => Act::Succeed,
        };
        tags.into_iter().map(|tag| Job { tag, act: act() }).collect()
    }

    fn confirm(&self, jobs: &[Job]) {
        jobs.iter().for_each(|job| self.recorder.record(Fact::Confirmed(job.tag)));
    }

    async fn keep_emitting(mut self) {
        loop {
            let jobs = self.next_jobs().await;
            let emits: Vec<_> = jobs.iter().map(|job| job.emit(&self.client)).collect();
            let confirmed = self.client.emit_all(emits).await;
            self.confirm(&jobs[..confirmed.unwrap_or_else(|partial| partial.confirmed).len()]);
        }
    }

    async fn keep_calling(mut self) {
        loop {
            let tag = self.next_tags(1).await[0];
            let call = self.client.send::<Tag>(QUOTE, &tag).timeout(Duration::from_secs(5));
            let reply = call.await.map_or_else(
                |error| error.extensions().get("tag").and_then(|tag| tag.as_u64()).map(Tag),
                Some,
            );
            let fact = reply.map_or(Fact::Unanswered(tag), |reply| Fact::Answered(tag, reply));
            self.recorder.record(fact);
        }
    }

    async fn keep_committing(mut self, pool: PgPool) {
        loop {
            let jobs = self.next_jobs().await;
            let is_to_commit = self.rng.u32(..5) > 0;
            if let Err(error) = self.transact(&pool, &jobs, is_to_commit).await {
                tracing::warn!("a transaction failed: {error}");
            }
        }
    }

    async fn transact(&self, pool: &PgPool, jobs: &[Job], commit: bool) -> Result<(), BoxError> {
        let mut transaction = pool.begin().await?;
        for job in jobs {
            let insert = sqlx::query("INSERT INTO transfers (tag) VALUES ($1)");
            insert.bind(job.tag.0.cast_signed()).execute(&mut *transaction).await?;
            job.emit(&self.client).within(&mut transaction).await?;
        }
        if !commit {
            return Ok(transaction.rollback().await?);
        }
        transaction.commit().await?;
        self.confirm(jobs);
        Ok(())
    }
}
