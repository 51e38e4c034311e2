//! Events reach one service's handlers, and its replicas share them.

use super::prelude::*;

/// Exact patterns and wildcards get what they match, once, and nothing else.
pub async fn reach_the_handlers_that_match(rig: &Rig) {
    let journal = Journal::default();
    let router = Router::new()
        .event("job.added", journal.succeed("exact"))
        .event("job.step.*", journal.succeed("tail"))
        .event("job.*.done", journal.succeed("middle"));
    let worker = rig.worker(router).await;
    rig.eventually("the replica is ready", async || worker.readiness()).await;
    let sender = rig.sender().await;
    let subjects = ["job.step", "job.added", "job.step.one", "job.step.one.done", "job.all.done"];
    for (n, subject) in (0..).zip(subjects) {
        sender.emit(subject, n..n + 1).await;
    }
    rig.until_started(&journal, 5).await;
    rig.quiet().await;
    assert_eq!(journal.started_by("exact"), [1]);
    assert_eq!(journal.started_by("tail"), [2, 3]);
    assert_eq!(journal.started_by("middle"), [3, 4]);
    for run in journal.runs() {
        assert_eq!(run.context.subject().as_str(), subjects[run.n as usize]);
    }
}

/// Both replicas get work, and no event goes to both.
pub async fn are_shared_among_replicas(rig: &Rig) {
    let journal = Journal::default();
    let start = |by| rig.worker(on_event(busy_for(millis(5), &journal, by).concurrency(1)));
    let (first, _second) = join(start("first"), start("second")).await;
    let both_work = || ["first", "second"].iter().all(|by| journal.started_by(by).len() >= 10);
    let sent = emit_until(rig, &first, "both replicas have work", both_work).await;
    rig.until_handled(&journal, 0..sent).await;
    rig.quiet().await;
    journal.assert_no_repeats();
}

/// A replica that joins takes a fair share of a backlog that another is working through.
pub async fn are_shared_with_a_replica_that_joins(rig: &Rig) {
    let journal = Journal::default();
    let start = |by| rig.worker(on_event(busy_for(millis(100), &journal, by).concurrency(2)));
    let first = start("first").await;
    for chunk in 0..60 {
        first.emit(EVENT, chunk * 50..(chunk + 1) * 50).await;
    }
    rig.until_started(&journal, 4).await;
    start("second").await;
    rig.until("the new replica has work", || !journal.started_by("second").is_empty()).await;
    let joined_at = journal.runs().len();
    rig.until_started(&journal, joined_at + 40).await;
    let share = journal.runs()[joined_at..][..40].iter().filter(|run| run.by == "second").count();
    assert!(share >= 10, "the new replica got {share} of the next 40 events");
}

/// A service of the same name in another namespace gets nothing.
pub async fn stay_in_their_namespace(rig: &Rig) {
    let journal = Journal::default();
    let (ours, theirs) = join(
        rig.worker(on_event(journal.succeed("ours"))),
        rig.start(WORKER, on_event(journal.succeed("theirs")), |s| s.namespace.push_str(".job")),
    )
    .await;
    join(ours.emit(EVENT, 0..3), theirs.emit(EVENT, 3..6)).await;
    rig.until_handled(&journal, 0..6).await;
    rig.quiet().await;
    assert_eq!(journal.started_by("ours"), [0, 1, 2]);
    assert_eq!(journal.started_by("theirs"), [3, 4, 5]);
}

/// A replica whose handlers are all busy leaves a backlog of 8 MB where it is.
pub async fn stay_in_the_broker_while_handlers_are_busy(rig: &Rig) {
    const BACKLOG: u32 = 2000;
    let journal = Journal::default();
    let worker = rig.worker(on_event(journal.hold("worker").concurrency(16))).await;
    let padded = |n| worker.client.emit(EVENT, Json(Numbered { n, padding: "x".repeat(4000) }));
    worker.client.emit_all((0..BACKLOG).map(padded)).await.expect("emits are confirmed");
    rig.until_started(&journal, 16).await;
    rig.quiet().await;
    let read = worker.count(Counter::EventsReceived);
    assert!(read <= u64::from(BACKLOG) * 3 / 4, "16 busy handlers, and {read} events were read");
    journal.release();
    rig.until_handled(&journal, 0..BACKLOG).await;
}

/// A handler, a wait in the queue and a backoff each last five leases, and nothing runs twice.
pub async fn stay_with_a_live_replica(rig: &Rig) {
    let five_leases = 5 * rig.timings.lease;
    let (journal, probes) = (Journal::default(), Journal::default());
    let start = |by| {
        let flaky = journal.handler(by, async |run: Run| run.fail_if(run.is_first_attempt()));
        let router = on_event(probes.succeed(by))
            .event("job.slow", journal.hold(by).concurrency(1))
            .event("job.flaky", flaky.backoff(Backoff::fixed(five_leases)));
        rig.start(WORKER, router, rig.short_lease())
    };
    let (first, second) = join(start("first"), start("second")).await;
    // A rebalance may cancel work, so it has to be over first.
    let both_work = || ["first", "second"].iter().all(|by| !probes.started_by(by).is_empty());
    emit_until(rig, &first, "both replicas have work", both_work).await;

    first.emit("job.flaky", 0..1).await;
    rig.until_started(&journal, 1).await;
    first.emit("job.slow", 1..4).await;
    rig.until_started(&journal, 2).await;
    sleep(five_leases).await;
    let cancelled = journal.numbers(|run| run.outcome == Outcome::Cancelled);
    assert!(cancelled.is_empty(), "a live replica lost its lease on {cancelled:?}");
    journal.release();
    rig.until_handled(&journal, 0..4).await;
    rig.quiet().await;
    assert_eq!(journal.numbers(|_| true), [0, 0, 1, 2, 3], "a live replica's work ran again");
    assert_eq!(first.count(Counter::Takeovers) + second.count(Counter::Takeovers), 0);
    let [] = rig.dead_letters(&first).await;
}

fn busy_for(time: Duration, journal: &Journal, by: &'static str) -> Endpoint<()> {
    journal.handler(by, move |_| async move {
        sleep(time).await;
        Ok(())
    })
}
