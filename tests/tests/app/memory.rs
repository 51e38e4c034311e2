//! What is particular to the in-memory broker: its history, sharing and operations.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, future::try_join_all};
use postroad::{
    App, Client, Context, Counter, Handler, Json, Pattern, Router, StartFrom, memory::MemoryBroker,
    testing::TestBroker,
};
use postroad_core::Outlet;
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn history_is_bounded_but_a_stopped_service_misses_nothing() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    let listen = || Router::new().event("*.created", notes.handler(""));
    test.set_history_limit(5);
    test.start("old", listen()).await.stop().await.unwrap();
    emit_and_settle(&test, &["order.created"; 200]).await;

    for (service, from, count) in [
        ("old", StartFrom::Now, 200),
        ("new", StartFrom::Beginning, 5),
        ("live", StartFrom::Now, 0),
    ] {
        sleep(UNTIL_TRIMMED).await;
        test.start_with(service, |app| app.start_from(from).routes(listen())).await;
        test.settled().await;
        assert_eq!(notes.take().len(), count, "{service}");
    }
}

#[tokio::test(start_paused = true)]
async fn senders_keep_pace_with_a_quick_handler_and_never_wait_for_a_slow_one() {
    const EVENTS: u64 = 6000;
    for takes in [Duration::ZERO, Duration::from_secs(1)] {
        let (test, handled) = (TestBroker::new().await, Arc::new(AtomicU64::new(0)));
        let counter = Arc::clone(&handled);
        let handler = move || async move {
            if !takes.is_zero() {
                sleep(takes).await;
            }
            counter.fetch_add(1, Relaxed);
        };
        test.start("worker", Router::new().event("job.added", handler)).await;
        let began = Instant::now();
        let send = |client: Client, handled: Arc<AtomicU64>, sent: Arc<AtomicU64>| async move {
            let mut longest_backlog = 0;
            while let ahead @ ..EVENTS = sent.fetch_add(1, Relaxed) {
                longest_backlog = ahead.saturating_sub(handled.load(Relaxed)).max(longest_backlog);
                client.emit("job.added", ()).await.unwrap();
            }
            longest_backlog
        };
        let sent = Arc::default();
        let senders =
            (0..100).map(|_| send(test.client(), Arc::clone(&handled), Arc::clone(&sent)));
        let backlogs = try_join_all(senders.map(tokio::spawn)).await.unwrap();
        assert!(began.elapsed() < Duration::from_millis(50), "{:?}", began.elapsed());
        assert_eq!(backlogs.iter().all(|&backlog| backlog < EVENTS * 3 / 4), takes.is_zero());
    }
}

#[tokio::test(start_paused = true)]
async fn trimming_what_nobody_subscribes_to_is_counted() {
    let test = TestBroker::new().await;
    test.set_history_limit(5);
    emit_and_settle(&test, &["a"; 57]).await;
    sleep(UNTIL_TRIMMED).await;

    let client = test.client();
    assert_eq!(
        Outlet::of(&client).unwrap().identity().counters.get(Counter::UnsubscribedTrimmed),
        7
    );
}

#[tokio::test(start_paused = true)]
async fn an_old_replica_hands_over_what_only_a_new_one_handles() {
    let notes = Notes::default();
    let test = shop(Router::new().event("order.created", nothing)).await;
    let new = Router::new().event("order.created", nothing).event("order.paid", notes.handler(""));
    test.start("shop", new).await;

    emit_and_settle(&test, &["order.paid"; 100]).await;

    assert_eq!(notes.take().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_joins_takes_its_share_of_keyed_events() {
    let (test, start) = (TestBroker::new().await, Instant::now());
    let client = test.client();
    client.emit_all((0..1000).map(|n| client.emit("a", ()).key(n % 500))).await.unwrap();
    for _ in 0..2 {
        let routes = Router::new().event("a", take_a_second);
        test.start_with("shop", |app| app.concurrency(10).routes(routes)).await;
        sleep(seconds(10)).await;
    }

    test.settled().await;

    // One replica needs 100 s. Two need 55 s if their shards happen to have equal work.
    assert!((55..=65).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_event_that_crashes_each_replica_is_the_only_dead_letter() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    for n in 0..50 {
        test.client().emit("a", &n).await.unwrap();
    }
    for _ in 0..6 {
        let (transport, notes) = (test.transport(), notes.clone());
        let app = App::builder("shop").transport(transport.clone());
        let handle = move |Json(n): Json<u32>, context: Context| async move {
            if n == 20 {
                transport.crash();
            }
            take_a_second().await;
            notes.add(format!("{n} {}", context.attempt()));
        };
        let app = app.routes(Router::new().event("a", handle)).start().await.unwrap();
        test.settled().await;
        app.shutdown().await.unwrap();
    }

    let dead = test.dead_lettered::<u32>("shop");
    assert_eq!(dead.iter().map(|(n, _)| *n).collect::<Vec<_>>(), [20]);
    let expected = (0..50).filter(|&n| n != 20).map(|n| format!("{n} 1"));
    assert_eq!(notes.take(), expected.collect::<Vec<_>>());
}

#[test]
fn a_replica_whose_runtime_has_ended_holds_nothing() {
    let (broker, notes) = (MemoryBroker::new(), Notes::default());
    let run = |routes: Router| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let app = App::builder("shop").transport(broker.transport()).routes(routes);
            let app = app.start().await.unwrap();
            app.client().emit("a", ()).key("one").await.unwrap();
            sleep(seconds(1)).await;
            app
        })
    };

    let _first = run(Router::new().event("a", hang));
    let _second = run(Router::new().event("a", notes.handler("")));

    assert_eq!(notes.take().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn operations_show_watch_and_remove() {
    let test = TestBroker::new().await;
    let routes = Router::new().event("a.*", fail.attempts(1)).event("b", nothing);
    let shop = test.start("shop", routes.request("ask", nothing)).await;
    let client = test.client();
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    let status = async || operations.status(Some("shop")).await.unwrap().pop();
    let pattern: Pattern = "a.*".parse().unwrap();
    let mut tail = operations.tail(&pattern).await.unwrap();

    emit_and_settle(&test, &["b", "a.one", "a.two"]).await;
    assert_eq!(tail.next().await.unwrap().unwrap().subject.as_str(), "a.one");
    let running = status().await.unwrap();
    assert_eq!((running.replicas.len(), running.requests.len(), running.dead_letters), (1, 1, 2));

    let letters = operations.dead_letters("shop").await.unwrap();
    let positions: Vec<_> = letters.map_ok(|stored| stored.position).try_collect().await.unwrap();
    operations.delete_dead_letters("shop", &positions[..1]).await.unwrap();
    assert_eq!(test.dead_letters("shop")[0].envelope.subject.as_str(), "a.two");

    shop.stop().await.unwrap();
    emit_and_settle(&test, &["a.three", "b", "b"]).await;
    sleep(seconds(3)).await;
    operations.remove_service("shop", Some(&pattern)).await.unwrap();
    let [left, inbox] = &status().await.unwrap().backlogs[..] else { panic!("two are left") };
    assert_eq!((&*inbox.source, inbox.unread), ("(inbox)", 0));
    assert_eq!(
        (&*left.source, left.unread, left.age, left.is_read),
        ("b", 2, Some(seconds(3)), false)
    );

    operations.remove_service("shop", None).await.unwrap();
    assert_eq!((status().await, test.dead_letters("shop").len()), (None, 1));
    operations.remove_namespace().await.unwrap();
    assert_eq!(test.dead_letters("shop"), []);
}

#[tokio::test(start_paused = true)]
async fn a_suspect_of_poison_runs_alone_on_every_transport_of_its_app() {
    let (test, other) = (TestBroker::new().await, MemoryBroker::new());
    test.client().emit("candidate", ()).await.unwrap();
    for _ in 0..2 {
        let doomed = test.start("shop", Router::new().event("candidate", hang)).await;
        sleep(millis(10)).await;
        doomed.crash();
        doomed.stop().await.unwrap();
    }
    let notes = Notes::default();
    let noting = |label: &'static str| {
        let notes = notes.clone();
        move || async move {
            notes.add(format!("{label} starts"));
            take_a_second().await;
            notes.add(format!("{label} ends"));
        }
    };
    let sender = App::builder("sender").transport(other.transport()).start().await.unwrap();
    for _ in 0..3 {
        sender.client().emit("plain", ()).key("one").await.unwrap();
    }

    let plain = Router::new().event("plain", noting("plain")).transport("other");
    let routes = Router::new().event("candidate", noting("candidate")).merge(plain);
    test.start_with("shop", |app| app.named_transport("other", other.transport()).routes(routes))
        .await;
    test.settled().await;
    other.settled().await;

    let story = notes.take().join(", ");
    assert!(story.contains("candidate starts, candidate ends"), "{story}");
    assert_eq!(story.matches("plain starts, plain ends").count(), 3, "{story}");
}
