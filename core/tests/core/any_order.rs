//! Whatever the order of completions, failures, panics, lost leases and drains, each delivery is
//! settled once, keys keep their order and the concurrency limit holds.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;
use postroad_core::{
    Backoff, HandlerError, Inbound, Settings, engine::RouteKind::Event, transport::Progress,
};
use tokio::time::sleep;

use crate::script::{Script, Settled, number};

const EVENTS: usize = 80;
const ROUTES: [(postroad_core::engine::RouteKind, &str); 2] = [(Event, "a.*"), (Event, "a.both")];
/// Each with the number of handlers that match it.
const SUBJECTS: [(&str, usize); 4] =
    [("a.one", 1), ("a.one", 1), ("a.both", 2), ("b.unmatched", 0)];

struct Planned {
    subject: &'static str,
    handlers: usize,
    key: Option<u8>,
    takeovers: u32,
    progress: Option<Progress>,
    is_done: bool,
}

/// What handlers see. A fault is written down, since the engine would catch a panic.
struct World {
    rng: Rng,
    limit: usize,
    events: Vec<Planned>,
    running: BTreeSet<(usize, usize)>,
    succeeded: BTreeSet<(usize, usize)>,
    /// The event that each key last started.
    latest: [usize; 4],
    faults: Vec<String>,
    is_clock_paused: bool,
}

/// One run of one handler, which ends when dropped.
struct Run(Arc<Mutex<World>>, (usize, usize));

impl Drop for Run {
    fn drop(&mut self) {
        self.0.lock().running.remove(&self.1);
    }
}

impl World {
    fn begin(&mut self, job @ (event, _): (usize, usize)) {
        let mut check = |holds: bool, fault| {
            self.faults.extend((!holds).then(|| format!("{job:?} {fault}")));
        };
        check(self.running.insert(job), "runs twice at once");
        check(self.running.len() <= self.limit, "is over the concurrency limit");
        check(!self.succeeded.contains(&job), "runs again after it succeeded");
        if let Some(key) = self.events[event].key {
            let rival = |&(other, _): &(usize, usize)| {
                other != event && self.events[other].key == Some(key)
            };
            check(!self.running.iter().any(rival), "shares its key's turn");
            let before = std::mem::replace(&mut self.latest[usize::from(key)], event);
            check(before <= event, "runs after a later event of its key");
        }
    }
}

async fn handle(world: Arc<Mutex<World>>, message: Inbound) -> Result<Bytes, HandlerError> {
    let job = (number(message.envelope()), message.route().name.parse().unwrap());
    let _run = Run(world.clone(), job);
    let (pace, outcome) = {
        let mut world = world.lock();
        world.begin(job);
        (world.rng.u8(..10), world.rng.u8(..20))
    };
    match pace {
        0 => sleep(Duration::from_millis(u64::from(outcome) % 3)).await,
        1..=3 => tokio::task::yield_now().await,
        _ => {}
    }
    match outcome {
        0 => std::panic::resume_unwind(Box::new("planned")),
        1 => Err(HandlerError::from("for good").permanent()),
        2..=5 => Err("for now".into()),
        _ => {
            world.lock().succeeded.insert(job);
            Ok(Bytes::new())
        }
    }
}

/// Delivers what is not done to a new engine, under one lease after another, and then drains it.
/// Returns the events and handlers that were dead-lettered.
async fn run_replica(world: &Arc<Mutex<World>>, rng: &mut Rng) -> Vec<(usize, usize)> {
    let mut settings = Settings::default();
    settings.concurrency = world.lock().limit;
    settings.attempts = 3.into();
    settings.backoff = Backoff::fixed(Duration::from_micros(300));
    let is_clock_paused = world.lock().is_clock_paused;
    let shared = world.clone();
    let (script, engine) =
        Script::start(settings, &ROUTES, move |m| handle(shared.clone(), m)).await;
    let mut engine = Some(engine);
    let mut delivered = 0;
    while engine.is_some() {
        let stream = script.stream();
        let open: Vec<_> = (0..EVENTS).filter(|&n| !world.lock().events[n].is_done).collect();
        for batch in open.chunks(rng.usize(1..30)) {
            let batch = batch.iter().map(|&n| {
                let event = &world.lock().events[n];
                let mut delivery = stream.delivery(n as u64, event.subject, event.key);
                delivery.progress = event.progress.clone().map(Box::new);
                delivery.takeovers = event.takeovers;
                delivery
            });
            script.feed().events().push(batch.collect());
            if rng.bool() {
                tokio::task::yield_now().await;
            }
        }
        script.settled(delivered + rng.usize(..=open.len())).await;
        match rng.u8(..5) {
            _ if open.is_empty() => engine.take().unwrap().drain(Duration::MAX).await,
            0 if is_clock_paused => {
                engine.take().unwrap().drain(Duration::from_millis(rng.u64(..2))).await;
            }
            // A drain abandons handlers a second after it has cut them off, and a busy machine can
            // take that long. So on the real clock it is the lease's end that cuts them off.
            0 => {
                let cut_off = async {
                    sleep(Duration::from_millis(rng.u64(..2))).await;
                    stream.lease.revoke();
                };
                tokio::join!(engine.take().unwrap().drain(Duration::MAX), cut_off);
            }
            1 | 2 => stream.lease.recall(),
            3 => stream.lease.revoke(),
            _ => {}
        }
        let settled = script.settled(delivered + open.len()).await.split_off(delivered);
        delivered += open.len();
        let mut tags: Vec<_> = settled.iter().map(|(tag, _)| *tag as usize).collect();
        tags.sort_unstable();
        let mut world = world.lock();
        if tags != open {
            world.faults.push(format!("delivered {open:?} but settled {tags:?}"));
        }
        for (tag, how) in settled {
            let event = &mut world.events[tag as usize];
            match how {
                Settled::Released(progress) => event.progress = progress.or(event.progress.take()),
                _ => event.is_done = true,
            }
        }
    }
    let ledger = script.ledger.borrow();
    assert_eq!(ledger.settled.len(), delivered);
    let letters = ledger.dead_letters.iter();
    letters
        .map(|(n, dead)| (*n as usize, dead.handler.as_ref().unwrap().parse().unwrap()))
        .collect()
}

async fn check(seed: u64, is_clock_paused: bool) {
    let mut rng = Rng::with_seed(seed);
    let plan = |_| {
        let (subject, handlers) = SUBJECTS[rng.usize(..SUBJECTS.len())];
        let key = rng.bool().then(|| rng.u8(..4));
        let takeovers = if rng.u8(..20) == 0 { 2 } else { 0 };
        Planned { subject, handlers, key, takeovers, progress: None, is_done: false }
    };
    let events = (0..EVENTS).map(plan).collect();
    let (limit, (running, succeeded, latest, faults)) = (rng.usize(1..8), Default::default());
    let world = World {
        rng: rng.fork(),
        limit,
        events,
        running,
        succeeded,
        latest,
        faults,
        is_clock_paused,
    };
    let world = Arc::new(Mutex::new(world));

    let mut ended = Vec::new();
    while world.lock().events.iter().any(|event| !event.is_done) {
        ended.extend(run_replica(&world, &mut rng).await);
    }

    let world = world.lock();
    assert!(world.faults.is_empty(), "seed {seed}: {:?}", world.faults);
    ended.extend(&world.succeeded);
    ended.sort_unstable();
    let jobs = (0..EVENTS).flat_map(|n| (0..world.events[n].handlers).map(move |nth| (n, nth)));
    assert_eq!(ended, jobs.collect::<Vec<_>>(), "seed {seed}: one success or dead letter each");
}

#[tokio::test(start_paused = true)]
async fn with_handlers_run_by_the_dispatcher() {
    for seed in 0..200 {
        check(seed, true).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn with_handlers_on_several_threads() {
    for seed in 1000..1040 {
        check(seed, false).await;
    }
}
