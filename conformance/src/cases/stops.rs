//! A replica that stops cleanly.

use super::prelude::*;

/// What was handled before a restart is not handled again, and what came meanwhile is.
pub async fn repeat_nothing_and_keep_the_backlog(rig: &Rig) {
    let journal = Journal::default();
    let handler = journal.handler("worker", async |_| {
        sleep(millis(2)).await;
        Ok(())
    });
    let router = on_event(handler.concurrency(4));
    let (first, sender) = join(rig.worker(router.clone()), rig.sender()).await;
    sender.emit(EVENT, 0..300).await;
    rig.until_started(&journal, 50).await;
    first.stop().await;
    sender.emit(EVENT, 300..350).await;
    rig.worker(router).await;
    rig.until_handled(&journal, 0..350).await;
    rig.quiet().await;
    journal.assert_no_repeats();
    journal.assert_first_attempts_only();
}

/// A handler that ends within the drain can still emit and call. One that does not, and what had
/// not started, move to another replica without waiting for the lease.
pub async fn finish_or_release_what_is_in_hand(rig: &Rig) {
    const LEASE: Duration = Duration::from_secs(30);
    let (quick, slow, others) = <(Journal, Journal, Journal)>::default();
    let oracle = rig.address("oracle");
    let uses_the_client = quick.handler("first", move |run: Run| async move {
        run.hold().await;
        run.client.emit("job.followed", numbered(9)).await?;
        oracle(&run.client).send::<Numbered>(CALL, numbered(8)).await?;
        Ok(())
    });
    let router = |slow_handler: Endpoint<()>| {
        on_event(uses_the_client.clone())
            .event("job.slow", slow_handler.concurrency(1))
            .event("job.followed", others.succeed("worker"))
    };
    let (first, _oracle) = join(
        rig.start(WORKER, router(slow.hold("first")), |s| s.lease = LEASE),
        rig.start("oracle", on_call(others.succeed("oracle")), |_| {}),
    )
    .await;
    // The first call may have things to set up, which the drain has no time for.
    let warm_up = oracle(&first.client).send::<Numbered>(CALL, numbered(7));
    warm_up.await.expect("a call is answered");
    first.emit(EVENT, 0..1).await;
    rig.until_started(&quick, 1).await;
    first.emit("job.slow", 1..4).await;
    rig.until_started(&slow, 1).await;

    // `join` polls the stop first, so the handler goes on only once the drain has begun.
    let drain = Duration::from_secs(4);
    join(first.stop_within(drain), async { quick.release() }).await;
    assert_eq!(quick.handled(), [0], "a draining handler could not emit and call");

    let second = rig.start(WORKER, router(slow.succeed("second")), |s| s.lease = LEASE).await;
    let moved = tokio::time::timeout(LEASE * 6 / 10, rig.until_handled(&slow, 1..4)).await;
    assert!(moved.is_ok(), "unfinished events were not released: {:?}", slow.has_handled(1..4));
    rig.until_handled(&others, [9]).await;
    assert_eq!(quick.attempts(0), [1], "an event that had finished ran again");
    assert_eq!(second.count(Counter::Takeovers), 0, "a clean stop counted as a death");
    slow.assert_first_attempts_only();
}
