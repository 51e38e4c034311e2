//! What ten times the usual size costs in processor time and memory. Linux only.

use std::{collections::HashMap, path::Path, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use postroad::App;
use tokio::time::{Instant, sleep};

use crate::faults::{
    Actor, Broker, BrokerKind, Stage,
    actor::{Act, Role, Routes, Setup},
    broker::redis_info,
    history::Fact,
};

const WIDE: Routes = Routes { events: 800, requests: 200, segments: 200, ..Routes::ONE };
const EVENTS: usize = 200_000;
const IDLE: Duration = Duration::from_secs(15);

/// What to make large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Case {
    /// Nothing: two routes, one replica and a thousand keys.
    Usual,
    /// 1,000 routes in 200 first segments.
    Routes,
    /// 20 replicas.
    Replicas,
    /// A million distinct keys.
    Keys,
    /// 100,000 events that wait on a retry.
    Retries,
    /// Ten minutes at 2,000 events a second, with memory read each minute.
    Soak,
}

struct Scene {
    broker: Broker,
    stage: Stage,
    app: App,
    replicas: Vec<Actor>,
    /// Events emitted, and the runs of handlers that they will take.
    emitted: usize,
    runs: u64,
}

/// Measures one case on a broker of its own.
pub async fn scale(program: &Path, kind: BrokerKind, case: Case) {
    println!("{case:?} on {kind:?}");
    let (routes, replicas) = match case {
        Case::Routes => (WIDE, 1),
        Case::Replicas => (Routes::ONE, 20),
        Case::Retries => (Routes { backoff: Duration::from_secs(60), ..Routes::ONE }, 1),
        _ => (Routes::ONE, 1),
    };
    let mut scene = Scene::set(program, kind, routes, replicas).await;
    match case {
        Case::Usual | Case::Routes | Case::Replicas => {
            // Creates the shards, and lets the replicas share them out.
            scene.emit(routes.events, Act::Succeed, Some).await;
            scene.until_handled().await;
            sleep(Duration::from_secs(5)).await;
            scene.load("unkeyed", EVENTS, |_| None).await;
            scene.load("keyed", EVENTS, |nth| Some(nth % 1009)).await;
            scene.trickle().await;
            scene.idle("idle").await;
        }
        Case::Keys => scene.load("keyed", 1_000_000, Some).await,
        Case::Retries => {
            scene.emit(100_000, Act::FailOnce, Some).await;
            scene.until_handled().await;
            scene.idle("waiting").await;
            scene.runs += 100_000;
            scene.until_handled().await;
        }
        Case::Soak => scene.soak().await,
    }
    let peaks = scene.replicas.iter().map(|replica| replica.process.peak_resident_bytes());
    println!("  peak memory of a replica: {:.1} MB", peaks.max().unwrap_or(0) as f64 / 1e6);
}

/// The processor time of all of a process's threads.
fn processor_time(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("a running process");
    let after_name = stat.rsplit_once(") ").expect("a name in brackets").1;
    let ticks = after_name.split(' ').skip(11).take(2).filter_map(|n| n.parse::<u64>().ok());
    Duration::from_millis(10 * ticks.sum::<u64>())
}

impl Scene {
    async fn set(program: &Path, kind: BrokerKind, routes: Routes, replicas: usize) -> Self {
        let broker = match kind {
            BrokerKind::Redis => Broker::redis(&[]),
            _ => Broker::start(kind),
        };
        let mut stage = Stage::new(program, Setup { routes, ..Setup::default() });
        let started = Instant::now();
        let replicas: Vec<_> =
            (0..replicas).map(|_| stage.spawn(Role::Counter, &broker.url())).collect();
        replicas.iter().for_each(Actor::wait_until_ready);
        println!("  ready after {:.2?}", started.elapsed());
        let app = stage.connect(&broker.url()).await;
        Self { broker, stage, app, replicas, emitted: 0, runs: 0 }
    }

    /// Emits events of about 200 bytes, to each route in turn.
    async fn emit(&mut self, count: usize, act: Act, key: impl Fn(usize) -> Option<usize>) {
        let (client, routes) = (self.app.client(), self.stage.setup.routes);
        let payload = (act, "x".repeat(180));
        let events = stream::iter(self.emitted..self.emitted + count).map(|nth| {
            let event = client.emit(routes.subject(nth), &payload);
            key(nth).into_iter().fold(event, |event, key| event.key(key))
        });
        let confirmed = client.emit_stream(events).try_for_each(async |_| Ok(()));
        confirmed.await.expect("every emit is confirmed");
        self.emitted += count;
        self.runs += count as u64;
    }

    /// Gives how many replicas have had work.
    async fn until_handled(&self) -> usize {
        let mut counts = HashMap::new();
        let all_handled = self.stage.until("every event is handled", |entry| {
            if let Fact::Counted(runs) = entry.fact {
                counts.insert(entry.actor, runs);
            }
            counts.values().sum::<u64>() >= self.runs
        });
        all_handled.await;
        counts.len()
    }

    /// That of all replicas, and that of the broker.
    fn processor_times(&self) -> [Duration; 2] {
        let replicas = self.replicas.iter().map(|replica| processor_time(replica.process.pid()));
        [replicas.sum(), processor_time(self.broker.pid(0))]
    }

    fn spent_since(&self, before: [Duration; 2]) -> [f64; 2] {
        let after = self.processor_times();
        [0, 1].map(|nth| (after[nth] - before[nth]).as_secs_f64())
    }

    async fn load(&mut self, name: &str, count: usize, key: impl Fn(usize) -> Option<usize>) {
        let (before, started) = (self.processor_times(), Instant::now());
        self.emit(count, Act::Succeed, key).await;
        let working = self.until_handled().await;
        let [replicas, broker] = self.spent_since(before).map(|spent| spent * 1e6 / count as f64);
        println!(
            "  {name}: {count} events in {:.1?}, {replicas:.1} µs each in {working} replicas and \
             {broker:.1} µs in the broker",
            started.elapsed()
        );
    }

    /// Events that come one at a time share no read, and so cost the most.
    async fn trickle(&mut self) {
        let (before, started) = (self.processor_times(), Instant::now());
        let mut ticks = tokio::time::interval(Duration::from_millis(10));
        for _ in 0..1000 {
            ticks.tick().await;
            self.emit(1, Act::Succeed, Some).await;
        }
        self.until_handled().await;
        self.print_share("100 keyed events a second", before, started.elapsed());
    }

    async fn idle(&self, name: &str) {
        sleep(Duration::from_secs(5)).await;
        let before = self.processor_times();
        sleep(IDLE).await;
        self.print_share(name, before, IDLE);
    }

    fn print_share(&self, name: &str, before: [Duration; 2], time: Duration) {
        let [replicas, broker] = self.spent_since(before).map(|s| 100.0 * s / time.as_secs_f64());
        let each = replicas / self.replicas.len() as f64;
        println!("  {name}: {each:.2}% of a core in a replica, {broker:.2}% in the broker");
    }

    /// Half of the events have a key that is never used again, and one in a hundred fails once.
    async fn soak(&mut self) {
        let mut ticks = tokio::time::interval(Duration::from_millis(50));
        for minute in 1..=10 {
            for _ in 0..1200 {
                ticks.tick().await;
                self.emit(99, Act::Succeed, |nth| (nth % 2 == 0).then_some(nth)).await;
                self.emit(1, Act::FailOnce, Some).await;
                self.runs += 1;
            }
            let replica = self.replicas[0].process.resident_bytes() as f64 / 1e6;
            print!("  minute {minute}: {replica:.1} MB in the replica");
            if let Broker::Redis(redis) = &self.broker {
                print!(", {} in Redis", redis_info(&redis.0, "used_memory_human"));
            }
            println!();
        }
        self.until_handled().await;
    }
}
