//! One fault at a time, done to a replica that is a process of its own.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use postroad::{Admin, App};
use postroad_testbed::{Kafka, Nats, Redis, Signal, eventually, eventually_async};
use postroad_tests::faults::{
    Actor, Checker, Stage, Violation,
    actor::{Act, Job, Role, Setup},
    history::{End, Entry, Fact, Kind, Tag},
};

const SHORT_LEASE: Duration = Duration::from_secs(2);
/// Longer than a test waits for anything, so that nothing can be put down to its running out.
const LONG: Duration = Duration::from_secs(120);

macro_rules! on_each_broker {
    ($($test:ident,)+) => {$(
        mod $test {
            use super::{Kafka, Nats, Redis};

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_redis() {
                let redis = Redis::start();
                super::$test(&redis.url()).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_kafka() {
                super::$test(&Kafka::shared().url()).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_nats() {
                let nats = Nats::start();
                super::$test(&nats.url()).await;
            }
        }
    )+};
}

on_each_broker! {
    a_killed_replicas_work_goes_to_the_survivor,
    an_event_that_aborts_its_process_is_the_only_dead_letter,
    sigterm_finishes_a_short_handler_and_releases_a_long_one,
    a_frozen_owner_starts_and_settles_nothing_afterwards,
}

fn stage(lease: Duration, drain: Duration) -> Stage {
    Stage::new(crate::PROGRAM, Setup { lease, drain, ..Setup::default() })
}

async fn emit(app: &App, jobs: impl IntoIterator<Item = (Tag, Act)>) {
    let client = app.client();
    let emits = jobs.into_iter().map(|(tag, act)| Job { tag, act }.emit(&client));
    client.emit_all(emits.collect::<Vec<_>>()).await.expect("the emits are confirmed");
}

fn started(entry: &Entry) -> Option<Tag> {
    if let Fact::Started(tag, _) = entry.fact { Some(tag) } else { None }
}

fn handled(entry: &Entry) -> Option<Tag> {
    if let Fact::Ended(tag, End::Handled) = entry.fact { Some(tag) } else { None }
}

fn runs_of(stage: &Stage, actor: &Actor) -> Vec<Fact> {
    let facts = stage.history().filter(|entry| entry.actor == actor.id).map(|entry| entry.fact);
    facts.filter(|fact| matches!(fact, Fact::Started(..) | Fact::Ended(..))).collect()
}

async fn until_started(stage: &Stage, actor: &Actor, tags: impl IntoIterator<Item = Tag>) {
    let by_actor = |entry: &Entry| started(entry).filter(|_| entry.actor == actor.id);
    stage.until_each("handlers start", tags, by_actor).await;
}

async fn until_settled(app: &App) {
    eventually_async("the broker holds nothing for billing", || async {
        let status = Admin::new(&app.client()).service("billing").await;
        status.is_ok_and(|status| status.backlogs.iter().all(|b| b.unread + b.in_hand == 0))
    })
    .await;
}

async fn a_killed_replicas_work_goes_to_the_survivor(url: &str) {
    let mut stage = stage(SHORT_LEASE, SHORT_LEASE);
    let [doomed, survivor] = [(); 2].map(|()| stage.start(Role::Billing, url));
    stage.open_gate(&survivor);
    let (app, producer) = (stage.connect(url).await, stage.start(Role::Producer, url));
    // Events that it cannot finish, so that it is sure to die with work in hand.
    let mut held = Vec::new();
    while !runs_of(&stage, &doomed)
        .iter()
        .any(|f| matches!(f, Fact::Started(t, _) if held.contains(t)))
    {
        assert!(held.len() < 900, "the survivor gets all the work");
        let tag = Tag::first(0, Kind::Keyed, held.len() as u64);
        emit(&app, [(tag, Act::AwaitGate)]).await;
        held.push(tag);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    doomed.kill();
    stage.until_each("the survivor takes over", held, handled).await;
    producer.process.terminate();
    producer.process.wait();
    until_settled(&app).await;

    stage.record_dead_letters(&Admin::new(&app.client()), Role::Billing).await;
    let mut report = Checker::check(stage.history());
    // That service does not run here.
    report.violations.retain(|violation| !matches!(violation, Violation::Lost(Role::Shipping, _)));
    assert!(report.violations.is_empty() && report.confirmed > 0, "{report}");
}

async fn an_event_that_aborts_its_process_is_the_only_dead_letter(url: &str) {
    const MOST_DEATHS: usize = 8;
    let mut stage = stage(SHORT_LEASE, SHORT_LEASE);
    let app = stage.connect(url).await;
    let tags = (0..=500).map(|place| Tag::first(0, Kind::Unkeyed, 0).after(place));
    let poison = tags.clone().nth(250).expect("the middle");
    let act = |tag| if tag == poison { Act::Abort } else { Act::Succeed };
    emit(&app, tags.clone().map(|tag| (tag, act(tag)))).await;

    for _ in 0..MOST_DEATHS {
        let replica = stage.spawn(Role::Billing, url);
        let has_died = eventually("the replica dies", || replica.process.status().is_some());
        tokio::select! {
            () = has_died => {
                let signal = replica.process.wait().signal();
                assert_eq!(signal, Some(Signal::SIGABRT as i32), "{}", replica.process.output());
            }
            () = async {
                stage.until_each("the rest is handled", tags.clone().filter(|&tag| tag != poison), handled).await;
                until_settled(&app).await;
            } => {
                let letters = stage.record_dead_letters(&Admin::new(&app.client()), Role::Billing).await;
                return assert_eq!(letters, [poison]);
            }
        }
    }
    panic!("the event killed {MOST_DEATHS} replicas, and is still no dead letter");
}

async fn sigterm_finishes_a_short_handler_and_releases_a_long_one(url: &str) {
    let mut stage = stage(LONG, Duration::from_secs(5));
    let (first, app) = (stage.start(Role::Billing, url), stage.connect(url).await);
    let [short, long] = [0, 1].map(|lane| Tag::first(0, Kind::Keyed, lane));
    emit(&app, [(short, Act::EmitWhileDraining), (long, Act::AwaitGate)]).await;
    until_started(&stage, &first, [short, long]).await;
    first.process.terminate();
    assert!(first.process.wait().success(), "{}", first.process.output());
    let ends = [Fact::Ended(short, End::Handled), Fact::Ended(long, End::Cancelled)];
    assert_eq!(runs_of(&stage, &first)[2..], ends);

    let second = stage.start(Role::Billing, url);
    stage.open_gate(&second);
    let moved = [short.after(1), long];
    stage.until_each("the follow-up and the long one are handled", moved, handled).await;
    until_settled(&app).await;
    let mut starts = runs_of(&stage, &second);
    starts.retain(|fact| matches!(fact, Fact::Started(..)));
    assert_eq!(starts.len(), 2, "something ran again: {starts:?}");
    assert!(starts.contains(&Fact::Started(long, 1)), "the stop cost an attempt: {starts:?}");
}

async fn a_frozen_owner_starts_and_settles_nothing_afterwards(url: &str) {
    // The heir keeps the key through any rebalance, since its drain does not end.
    let mut stage = stage(SHORT_LEASE, LONG);
    let (owner, app) = (stage.start(Role::Billing, url), stage.connect(url).await);
    let first = Tag::first(0, Kind::Keyed, 0);
    let behind = (1..10).map(|place| first.after(place));
    emit(&app, [(first, Act::AwaitGate)]).await;
    emit(&app, behind.clone().map(|tag| (tag, Act::Succeed))).await;
    until_started(&stage, &owner, [first]).await;
    owner.freeze();
    let heir = stage.start(Role::Billing, url);
    until_started(&stage, &heir, [first]).await;

    // Its handler can now succeed, which under a lease would settle the event and start the next.
    stage.open_gate(&owner);
    let before = runs_of(&stage, &owner);
    owner.thaw();
    eventually("its handler ends", || runs_of(&stage, &owner).len() > before.len()).await;
    tokio::time::sleep(SHORT_LEASE / 2).await;
    heir.kill();
    stage.until_each("the key's other events are handled", behind, handled).await;
    let next_start = runs_of(&stage, &owner)[before.len()..].iter().find_map(|fact| match fact {
        Fact::Started(tag, _) => Some(*tag),
        _ => None,
    });
    assert_eq!(next_start, Some(first), "it went on as if it had kept its lease");
}

/// The Kafka transport's own tests have the same for Kafka.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn memory_levels_off_before_a_backlog_of_one_hot_key_on_redis() {
    const BACKLOG_MEGABYTES: usize = 1000;
    const BOUND: u64 = 160 << 20;
    let (redis, mut stage) = (Redis::start(), stage(LONG, LONG));
    // Without a subscriber the stream would be trimmed.
    let subscriber = stage.start(Role::Billing, &redis.url());
    subscriber.process.terminate();
    subscriber.process.wait();
    let app = stage.connect(&redis.url()).await;
    let (client, first) = (app.client(), Tag::first(0, Kind::Keyed, 0));
    let padding = "x".repeat(50_000);
    let event = |place| {
        let job = Job { tag: first.after(place), act: Act::Sleep(5) };
        job.emit(&client).header("padding", &padding)
    };
    client.emit_all((0..BACKLOG_MEGABYTES * 20).map(event)).await.expect("the emits are confirmed");

    let replica = stage.start(Role::Billing, &redis.url());
    // By then the waiting events have filled their allowance, and reading has paused and resumed.
    until_started(&stage, &replica, [first.after(1000)]).await;
    let peak = replica.process.peak_resident_bytes();
    assert!(peak < BOUND, "the replica took {} MB", peak >> 20);
}
