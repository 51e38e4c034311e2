//! How soon work moves, and how soon traffic resumes.

use std::{path::Path, time::Duration};

use futures::future::join_all;
use postroad::{App, Client};
use postroad_testbed::eventually_async;
use tokio::time::sleep;

use crate::faults::{
    Actor, Broker, BrokerKind, Stage,
    actor::{Act, Job, QUOTE, Role, Setup},
    history::{End, Entry, Fact, Kind, Millis, Tag},
};

/// Enough that every shard and partition has some.
const KEYS: u64 = 100;

struct Scene {
    broker: Broker,
    stage: Stage,
    app: App,
    /// Makes each set of events a new one.
    round: usize,
}

/// Measures each kind of recovery `rounds` times.
pub async fn recovery(program: &Path, kind: BrokerKind, rounds: usize) {
    let (broker, mut stage) = (Broker::start(kind), Stage::new(program, Setup::default()));
    let survivor = stage.start(Role::Billing, &broker.url());
    stage.open_gate(&survivor);
    let app = stage.connect(&broker.url()).await;
    let mut scene = Scene { broker, stage, app, round: 0 };
    let mut times = [const { Vec::new() }; 5];
    for _ in 0..rounds {
        times[0].push(scene.kill_a_busy_replica().await);
        times[1].push(scene.stop_an_idle_replica().await);
        times[2].push(scene.stop_a_busy_replica().await);
        times[3].push(scene.restart_the_broker(Duration::ZERO).await);
        times[4].push(scene.restart_the_broker(Duration::from_secs(12)).await);
    }
    let names = [
        "SIGKILL until its work is done elsewhere",
        "SIGTERM until its keys are served elsewhere",
        "the end of a drain until its work is done elsewhere",
        "the broker's restart until events and calls flow",
        "the same after 12 s without it",
    ];
    for (name, mut times) in names.into_iter().zip(times) {
        times.sort_unstable();
        println!("ms from {name}: {times:?}");
    }
}

async fn emit(client: &Client, job: Job) {
    eventually_async("an emit is confirmed", || async { job.emit(client).await.is_ok() }).await;
}

impl Scene {
    async fn emit_to_every_key(&mut self, act: Act) -> Vec<Tag> {
        self.round += 1;
        let lanes = (0..KEYS).flat_map(|lane| [(Kind::Keyed, lane), (Kind::Unkeyed, lane)]);
        let tags = lanes.map(|(kind, lane)| Tag::first(0, kind, lane).after(self.round));
        let (tags, client): (Vec<_>, _) = (tags.collect(), self.app.client());
        join_all(tags.iter().map(|&tag| emit(&client, Job { tag, act }))).await;
        tags
    }

    async fn time_until_handled(&self, since: Millis, tags: Vec<Tag>) -> Millis {
        let handled = |entry: &Entry| match entry.fact {
            Fact::Ended(tag, End::Handled) => Some(tag),
            _ => None,
        };
        self.stage.until_each("all is handled", tags, handled).await.at.saturating_sub(since)
    }

    /// A second replica that has its share of the keys, at any point between two renewals.
    async fn second_replica(&mut self) -> Actor {
        let second = self.stage.start(Role::Billing, &self.broker.url());
        let tags = self.emit_to_every_key(Act::Succeed).await;
        self.time_until_handled(0, tags).await;
        sleep(Duration::from_millis(fastrand::u64(3000..5500))).await;
        second
    }

    async fn busy_replica(&mut self) -> (Actor, Vec<Tag>) {
        let busy = self.second_replica().await;
        let tags = self.emit_to_every_key(Act::AwaitGate).await;
        let has_work = |entry: &Entry| {
            entry.actor == busy.id && matches!(entry.fact, Fact::Started(t, _) if tags.contains(&t))
        };
        self.stage.until("the second replica has work", has_work).await;
        (busy, tags)
    }

    async fn kill_a_busy_replica(&mut self) -> Millis {
        let (busy, tags) = self.busy_replica().await;
        let since = self.stage.recorder.now();
        busy.kill();
        self.time_until_handled(since, tags).await
    }

    async fn stop_an_idle_replica(&mut self) -> Millis {
        let idle = self.second_replica().await;
        let since = self.stage.recorder.now();
        idle.process.terminate();
        idle.process.wait();
        let tags = self.emit_to_every_key(Act::Succeed).await;
        self.time_until_handled(since, tags).await
    }

    async fn stop_a_busy_replica(&mut self) -> Millis {
        let (busy, tags) = self.busy_replica().await;
        busy.process.terminate();
        let is_cut_off = |entry: &Entry| {
            entry.actor == busy.id && matches!(entry.fact, Fact::Ended(_, End::Cancelled))
        };
        let since = self.stage.until("the drain ends", is_cut_off).await.at;
        self.time_until_handled(since, tags).await
    }

    async fn restart_the_broker(&mut self, outage: Duration) -> Millis {
        let second = self.second_replica().await;
        self.broker.kill(0);
        sleep(outage).await;
        self.broker.restart(0);
        let (since, client) = (self.stage.recorder.now(), self.app.client());
        let tags = self.emit_to_every_key(Act::Succeed).await;
        let call = Tag::first(0, Kind::Call, 0);
        let is_answered = || async { client.send::<Tag>(QUOTE, &call).await.is_ok() };
        eventually_async("a call is answered", is_answered).await;
        let answered = self.stage.recorder.now() - since;
        let time = self.time_until_handled(since, tags).await.max(answered);
        second.process.terminate();
        second.process.wait();
        time
    }
}
