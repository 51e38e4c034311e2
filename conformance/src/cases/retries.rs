//! Failed events run again, and in the end become dead letters.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tower::limit::GlobalConcurrencyLimitLayer;

use super::prelude::*;

/// Ten of a hundred events fail once, and all are handled.
pub async fn need_no_restart(rig: &Rig) {
    let journal = Journal::default();
    let flaky = async |run: Run| run.fail_if(run.n < 10 && run.is_first_attempt());
    let worker = rig.worker(on_event(journal.handler("worker", flaky))).await;
    worker.emit(EVENT, 0..100).await;
    rig.until_handled(&journal, 0..100).await;
    for n in 0..100 {
        assert_eq!(journal.attempts(n), if n < 10 { &[1, 2][..] } else { &[1] }, "event {n}");
    }
}

/// A handler that always fails, panics or times out runs the set number of times.
pub async fn end_in_one_dead_letter(rig: &Rig) {
    let journal = Journal::default();
    let doomed = journal.handler("worker", async |run: Run| match run.n {
        0 => Err("out of stock: «ü»\nsecond line".into()),
        // Unlike `panic!`, this prints nothing.
        1 => std::panic::resume_unwind(Box::new("planned panic")),
        2 => std::future::pending().await,
        _ => Err(HandlerError::from("no use trying").permanent()),
    });
    let router = on_event(doomed.named("doomed").attempts(3).timeout(millis(50)));
    let worker = rig.worker(router.clone()).await;
    worker.emit(EVENT, 0..4).await;
    rig.until("four events are given up", || worker.count(Counter::DeadLetters) >= 4).await;
    worker.stop().await;

    let successor = rig.worker(router).await;
    rig.quiet().await;
    let mut letters: [_; 4] = rig.dead_letters(&successor).await;
    letters.sort_by_key(|letter| number_in(&letter.envelope));
    let expected =
        [("out of stock: «ü»\nsecond line", 3), ("panicked", 3), ("timed out", 3), ("no use", 1)];
    for ((n, letter), (error, attempts)) in (0..).zip(letters).zip(expected) {
        assert_eq!((number_in(&letter.envelope), letter.envelope.subject.as_str()), (n, EVENT));
        assert!(letter.error.contains(error), "{:?} does not say {error:?}", letter.error);
        assert_eq!((letter.attempts, letter.handler.as_deref()), (attempts, Some("doomed")));
        assert_eq!(journal.attempts(n), Vec::from_iter(1..=attempts), "the runs of event {n}");
    }
}

/// Good, undecodable, good: two are handled, and one is a dead letter with its bytes.
pub async fn skip_a_payload_that_does_not_decode(rig: &Rig) {
    let journal = Journal::default();
    let worker = rig.worker(on_event(journal.succeed("worker"))).await;
    let client = &worker.client;
    let events =
        [client.emit(EVENT, numbered(0)), client.emit(EVENT, "?"), client.emit(EVENT, numbered(1))];
    client.emit_all(events).await.expect("emits are confirmed");
    rig.until_handled(&journal, 0..2).await;
    let [letter] = rig.dead_letters(&worker).await;
    assert_eq!((&letter.envelope.body()[..], letter.attempts), (&br#""?""#[..], 1));
}

/// Of two handlers the slower fails once, and the other does not run again.
pub async fn run_only_the_handler_that_failed(rig: &Rig) {
    let (quick, slow) = (Journal::default(), Journal::default());
    let fails_once = slow.handler("slow", async |run: Run| {
        run.hold().await;
        run.fail_if(run.is_first_attempt())
    });
    let worker = rig.worker(on_event(quick.succeed("quick")).event("job.*", fails_once)).await;
    worker.emit(EVENT, 0..1).await;
    rig.until_handled(&quick, [0]).await;
    slow.release();
    rig.until_handled(&slow, [0]).await;
    assert_eq!((quick.attempts(0), slow.attempts(0)), (vec![1], vec![1, 2]));
}

/// An error that panics as it is printed is a failure like any other, and the replica goes on.
pub async fn outlast_an_error_that_panics(rig: &Rig) {
    #[derive(Debug)]
    struct Unprintable;

    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            std::panic::resume_unwind(Box::new("planned panic"))
        }
    }

    impl std::error::Error for Unprintable {}

    let journal = Journal::default();
    let trapped = async |run: Run| if run.n == 0 { Err(Unprintable.into()) } else { Ok(()) };
    let worker = rig.worker(on_event(journal.handler("worker", trapped).attempts(2))).await;
    worker.emit(EVENT, 0..1).await;
    let [letter] = rig.dead_letters(&worker).await;
    assert_eq!((letter.attempts, letter.error.contains("planned panic")), (2, true));
    worker.emit(EVENT, 1..2).await;
    rig.until_handled(&journal, [1]).await;
}

/// Events wait for a layer's readiness for longer than their timeout, and none fails.
pub async fn are_not_spent_on_waiting(rig: &Rig) {
    const TIMEOUT: Duration = millis(20);
    let journal = Journal::default();
    let permits = Arc::new(Semaphore::new(0));
    let limit = GlobalConcurrencyLimitLayer::with_semaphore(Arc::clone(&permits));
    let limited = journal.succeed("worker").timeout(TIMEOUT).layer(limit);
    let worker = rig.worker(on_event(limited)).await;
    worker.emit(EVENT, 0..10).await;
    rig.until("the events are read", || worker.count(Counter::EventsReceived) >= 10).await;
    sleep(5 * TIMEOUT).await;
    permits.add_permits(1);
    rig.until_handled(&journal, 0..10).await;
    assert_eq!(worker.count(Counter::EventFailures), 0, "waiting cost attempts");
}
