//! Calls to a service that is running.

use super::prelude::*;

/// Two hundred calls at once, to two replicas.
pub async fn run_once_and_get_their_own_answers(rig: &Rig) {
    let journal = Journal::default();
    let start = |by| rig.worker(on_call(journal.succeed(by)));
    let (_replicas, caller) = join(join(start("first"), start("second")), rig.sender()).await;
    join_all((0..200).map(|n| caller.assert_answered(CALL, n))).await;
    rig.quiet().await;
    assert_eq!(journal.numbers(|_| true), Vec::from_iter(0..200), "a call ran more than once");
}

/// A handler's failure reaches the caller without its cause, and the call does not run again.
pub async fn fail_once_and_for_all(rig: &Rig) {
    let journal = Journal::default();
    let worker = rig.worker(on_call(journal.fail("worker"))).await;
    let error = worker.call(CALL, 0).await.expect_err("the handler's failure reaches the caller");
    assert!(matches!(error.kind(), ErrorKind::HandlerError | ErrorKind::Custom), "got {error}");
    assert!(!error.message().contains("planned"), "the cause reached the caller: {error}");
    rig.quiet().await;
    assert_eq!(journal.attempts(0), [1]);
}

/// Calls that time out behind a busy handler do not run when it is free.
pub async fn never_start_after_their_timeout(rig: &Rig) {
    let journal = Journal::default();
    let worker = rig.worker(on_call(journal.hold("worker").concurrency(1))).await;
    let impatient = async {
        rig.until_started(&journal, 1).await;
        super::call_guarantees::time_out(rig, &worker, 1..6).await;
        journal.release();
    };
    join(worker.assert_answered(CALL, 0), impatient).await;
    worker.assert_answered(CALL, 6).await;
    rig.quiet().await;
    assert_eq!(journal.numbers(|_| true), [0, 6], "a call ran after its timeout");
}

/// One caller has a hundred slow calls open while seven of its service start, call and stop.
pub async fn are_answered_while_other_callers_come_and_go(rig: &Rig) {
    let journal = Journal::default();
    let first_hundred_wait = journal.handler("worker", async |run: Run| {
        if run.n < 100 {
            run.hold().await;
        }
        Ok(())
    });
    let (_worker, patient) = join(rig.worker(on_call(first_hundred_wait)), rig.sender()).await;
    let visit = async |n| {
        let caller = rig.sender().await;
        caller.assert_answered(CALL, n).await;
        caller.stop().await;
    };
    let visits = async {
        rig.until_started(&journal, 100).await;
        join_all((100..107).map(visit)).await;
        journal.release();
    };
    join(join_all((0..100).map(|n| patient.assert_answered(CALL, n))), visits).await;
}

/// Three thousand replies arrive while their caller stands still.
pub async fn are_answered_after_the_caller_stalls(rig: &Rig) {
    answer_a_frozen_caller(rig, async {}).await;
}

/// Opens many calls, freezes their caller, causes `fault`, and answers them before the thaw.
pub(super) async fn answer_a_frozen_caller(rig: &Rig, fault: impl Future<Output = ()>) {
    const CALLS: u32 = 3000;
    let journal = Journal::default();
    rig.worker(on_call(journal.hold("worker").concurrency(CALLS as usize))).await;
    let (caller, freezer) = rig.stalling_sender().await;
    let stall = async {
        rig.until_started(&journal, CALLS as usize).await;
        // The last confirmations are still on their way to the caller.
        rig.quiet().await;
        freezer.freeze().await;
        fault.await;
        journal.release();
        rig.until_handled(&journal, 0..CALLS).await;
        rig.quiet().await;
        freezer.thaw();
    };
    join(join_all((0..CALLS).map(|n| caller.assert_answered(CALL, n))), stall).await;
    journal.assert_no_repeats();
}

/// A call is answered while every event slot is taken, and another route is full and has a queue.
pub async fn pass_slow_events_and_full_routes(rig: &Rig) {
    let journal = Journal::default();
    let router = on_event(journal.hold("events"))
        .request("job.slow", journal.hold("slow"))
        .request(CALL, journal.succeed("quick"));
    let worker = rig.start(WORKER, router, |s| s.concurrency = 2).await;
    worker.emit(EVENT, 0..100).await;
    let overtake = async {
        rig.until_started(&journal, 4).await;
        for n in 200..205 {
            worker.assert_answered(CALL, n).await;
        }
        journal.release();
    };
    join(join_all((100..200).map(|n| worker.assert_answered("job.slow", n))), overtake).await;
}

/// A calls B, which calls A.
pub async fn may_call_back(rig: &Rig) {
    let journal = Journal::default();
    let forward = |subject: &'static str, service| {
        let address = rig.address(service);
        journal.handler("forward", move |run: Run| async move {
            address(&run.client).send::<Numbered>(subject, numbered(run.n + 1)).await?;
            Ok(())
        })
    };
    let outer =
        on_call(forward("job.middle", "other")).request("job.inner", journal.succeed("end"));
    let middle = Router::new().request("job.middle", forward("job.inner", WORKER));
    let (worker, _other) = join(
        rig.start(WORKER, outer, |s| s.concurrency = 1),
        rig.start("other", middle, |s| s.concurrency = 1),
    )
    .await;
    worker.assert_answered(CALL, 0).await;
    assert_eq!(journal.handled(), [0, 1, 2]);
}

/// A call that still waits when its own app stops gets `SHUTDOWN`.
pub async fn fail_when_their_caller_stops(rig: &Rig) {
    let journal = Journal::default();
    let (_worker, caller) = join(rig.worker(on_call(journal.hold("worker"))), rig.sender()).await;
    let stop = async {
        rig.until_started(&journal, 1).await;
        caller.stop().await;
    };
    let (answer, ()) = join(caller.call(CALL, 0), stop).await;
    assert_eq!(answer.map_err(|error| error.kind()), Err(ErrorKind::Shutdown));
}
