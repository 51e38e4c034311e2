//! Which services and replicas get an event.

use super::prelude::*;

/// The broker keeps events that no service has subscribed to yet.
pub mod history {
    use super::*;

    /// Events that were emitted before a service's first start are all handled.
    pub async fn is_read_at_the_first_start(rig: &Rig) {
        rig.sender().await.emit(EVENT, 0..50).await;
        let journal = Journal::default();
        rig.worker(on_event(journal.succeed("worker"))).await;
        rig.until_handled(&journal, 0..50).await;
    }
}

/// [`StartFrom::Now`](postroad_core::StartFrom::Now) is honoured.
pub mod start_from_now {
    use postroad_core::StartFrom;

    use super::*;

    /// The first start begins where `listen` returned, and a later one where the first stopped.
    pub async fn skips_the_history_only_once(rig: &Rig) {
        let journal = Journal::default();
        let start = || {
            rig.start(WORKER, on_event(journal.succeed("worker")), |s| {
                s.start_from = StartFrom::Now
            })
        };
        let sender = rig.sender().await;
        sender.emit(EVENT, 0..10).await;
        let first = start().await;
        sender.emit(EVENT, 10..11).await;
        rig.until_handled(&journal, [10]).await;
        first.stop().await;
        for n in 11..30 {
            sender.emit(EVENT, n..n + 1).await;
        }
        start().await;
        rig.until_handled(&journal, 11..30).await;
        rig.quiet().await;
        assert_eq!(journal.handled(), Vec::from_iter(10..30));
    }
}

/// An event with no address goes to every service that subscribes to it.
pub mod fan_out {
    use super::*;

    /// One service's retries and dead letters are not seen by another.
    pub async fn reaches_each_service_once(rig: &Rig) {
        let (steady, flaky) = <(Journal, Journal)>::default();
        let fails = flaky
            .handler("flaky", async |run: Run| run.fail_if(run.n == 0 || run.is_first_attempt()));
        let (worker, other) = join(
            rig.worker(on_event(steady.succeed("steady"))),
            rig.start("other", on_event(fails.attempts(2)), |_| {}),
        )
        .await;
        worker.emit(EVENT, 0..50).await;
        join(rig.until_handled(&steady, 0..50), rig.until_handled(&flaky, 1..50)).await;
        rig.until("the other service gives up", || other.count(Counter::DeadLetters) == 1).await;
        rig.quiet().await;
        steady.assert_no_repeats();
        flaky.assert_no_repeats();
        let [] = rig.dead_letters(&worker).await;
    }

    /// A pattern that begins with `*` gets first segments from before its start, from while it
    /// runs, and from while it is stopped.
    pub async fn follows_first_segments_that_appear_later(rig: &Rig) {
        let journal = Journal::default();
        let router = Router::new().event("*.created", journal.succeed("worker"));
        let sender = rig.sender().await;
        sender.emit("order.paid", 9..10).await;
        let first = rig.worker(router.clone()).await;
        sender.emit("order.created", 0..1).await;
        sender.emit("user.created", 1..2).await;
        rig.until_handled(&journal, 0..2).await;
        first.stop().await;
        sender.emit("team.member.created", 2..3).await;
        rig.worker(router).await;
        rig.until_handled(&journal, 0..3).await;
        assert_eq!(journal.handled(), [0, 1, 2]);
    }
}

/// Messages can be sent with `to`.
pub mod addressing {
    use super::*;

    /// Two services have the same routes, and each gets only its own events and calls.
    pub async fn reaches_the_named_service_alone(rig: &Rig) {
        let journal = Journal::default();
        let start = |service| {
            let router = on_event(journal.succeed(service)).request(CALL, journal.succeed(service));
            rig.start(service, router, |_| {})
        };
        let (worker, _other) = join(start(WORKER), start("other")).await;
        for n in 0..20 {
            let client = worker.client.to(if n < 10 { WORKER } else { "other" });
            if n % 2 == 0 {
                client.emit(EVENT, numbered(n)).await.expect("the emit is confirmed");
            } else {
                client.send::<Numbered>(CALL, numbered(n)).await.expect("the call is answered");
            }
        }
        rig.until_handled(&journal, 0..20).await;
        rig.quiet().await;
        assert_eq!(journal.started_by(WORKER), Vec::from_iter(0..10));
        assert_eq!(journal.started_by("other"), Vec::from_iter(10..20));
    }

    /// An addressed event is not skipped, even by a service that only answers calls.
    pub async fn to_no_handler_makes_a_dead_letter(rig: &Rig) {
        let worker = rig.worker(on_call(Journal::default().succeed("worker"))).await;
        let event = worker.client.to(WORKER).emit("unknown.thing", numbered(7));
        event.await.expect("the emit is confirmed");
        let [letter] = rig.dead_letters(&worker).await;
        assert_eq!(letter.envelope.subject.as_str(), "unknown.thing");
        assert_eq!((number_in(&letter.envelope), letter.handler), (7, None));
    }
}
