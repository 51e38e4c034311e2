//! What not every broker or wire format can do for calls.

use std::ops::Range;

use postroad_core::Staged;

use super::prelude::*;

/// Makes calls that nobody answers in time, and returns when they have surely expired.
pub(super) async fn time_out(rig: &Rig, caller: &Replica, numbers: Range<u32>) {
    let call = |n| caller.client.send::<Numbered>(CALL, numbered(n)).timeout(rig.timings.lease / 2);
    for answer in join_all(numbers.map(|n| call(n).into_future())).await {
        assert_eq!(answer.expect_err("the call times out").kind(), ErrorKind::Timeout);
    }
    // The time that a request took to reach the broker is not counted against it.
    sleep(rig.timings.lease / 2).await;
}

/// An error keeps its kind, code and details on its way to the caller.
pub mod call_errors {
    use super::*;

    /// A handler's own `NOT_FOUND` differs from the transport's, and a private error has a kind too.
    pub async fn keep_code_message_and_extensions(rig: &Rig) {
        let refuse = Journal::default().handler("worker", async |run: Run| match run.n {
            0 => Err(HandlerError::new("NOT_FOUND", "no job «7»").extension("job", 7)),
            _ => run.fail_if(true),
        });
        let (_worker, caller) = join(rig.worker(on_call(refuse)), rig.sender()).await;
        let own = caller.call(CALL, 0).await.expect_err("the error reaches the caller");
        assert_eq!((own.kind(), own.code()), (ErrorKind::Custom, "NOT_FOUND"));
        assert_eq!((own.message(), own.responder()), ("no job «7»", Some(WORKER)));
        assert_eq!(own.extensions().get("job"), Some(&7.into()));
        let private = caller.call(CALL, 1).await.expect_err("the error reaches the caller");
        assert_eq!(private.kind(), ErrorKind::HandlerError);
        let undecodable = caller.client.send::<Numbered>(CALL, "?").await;
        assert_eq!(undecodable.expect_err("it is refused").kind(), ErrorKind::InvalidPayload);
    }

    /// A started call that a drain cuts off answers `SHUTDOWN`, and no other replica runs it.
    pub async fn say_that_a_drain_cut_the_call_off(rig: &Rig) {
        let journal = Journal::default();
        let (first, caller) = join(rig.worker(on_call(journal.hold("first"))), rig.sender()).await;
        let stop = async {
            rig.until_started(&journal, 1).await;
            first.stop_within(millis(50)).await;
        };
        let (answer, ()) = join(caller.call(CALL, 0), stop).await;
        assert_eq!(answer.map_err(|error| error.kind()), Err(ErrorKind::Shutdown));
        rig.worker(on_call(journal.succeed("second"))).await;
        caller.assert_answered(CALL, 1).await;
        rig.quiet().await;
        assert_eq!(journal.started_by("second"), [1], "an answered call ran again");
    }
}

/// The transport knows that nothing serves a subject.
pub mod not_found {
    use super::*;

    /// A subject that was never served fails before the timeout, and works once it is served.
    pub async fn comes_at_once(rig: &Rig) {
        let caller = rig.sender().await;
        let answer = caller.call(CALL, 0).await;
        assert_eq!(answer.map_err(|error| error.kind()), Err(ErrorKind::NotFound));
        let journal = Journal::default();
        rig.worker(on_call(journal.succeed("worker"))).await;
        caller.assert_answered(CALL, 1).await;
        assert_eq!(journal.handled(), [1], "a call that had failed ran later");
    }
}

/// A call's deadline does not rest on its caller's clock.
pub mod clock_skew {
    use tokio::time::Instant;

    use super::*;

    /// With a clock a minute behind or ahead, the call runs and its handler knows the time left.
    pub async fn has_no_effect_on_calls(rig: &Rig) {
        const TIMEOUT: Duration = Duration::from_secs(40);
        let journal = Journal::default();
        let worker = rig.worker(on_call(journal.succeed("worker"))).await;
        for (n, skew) in [(0, -60_000), (1, 60_000)] {
            let staged = Staged::new(worker.client.emit(CALL, numbered(n))).await;
            let mut request = staged.expect("the request is valid").envelope;
            let deadline = Instant::now() + TIMEOUT;
            request.timestamp = request.timestamp.saturating_add_signed(skew);
            request.deadline = Some(deadline);
            let answer = rig.in_time("the call ends", worker.outlet.transport().send(request));
            answer.await.expect("a call from a skewed clock is answered");
            let seen = journal.runs()[n as usize].context.deadline().expect("it has a deadline");
            let error = seen.max(deadline) - seen.min(deadline);
            assert!(error < TIMEOUT / 2, "a skew of {skew} ms moved the deadline by {error:?}");
        }
    }
}

/// The broker stores requests.
pub mod durable_calls {
    use super::*;

    /// A responder that returns answers the caller that still waits, and counts the expired calls.
    pub async fn wait_for_a_responder_until_they_expire(rig: &Rig) {
        let journal = Journal::default();
        let router = on_call(journal.succeed("worker"));
        let (first, caller) = join(rig.worker(router.clone()), rig.sender()).await;
        caller.assert_answered(CALL, 0).await;
        first.stop().await;
        let comeback = async {
            time_out(rig, &caller, 2..12).await;
            rig.worker(router).await
        };
        let ((), second) = join(caller.assert_answered(CALL, 1), comeback).await;
        let counted = || second.count(Counter::RequestsExpired) + journal.runs().len() as u64 >= 12;
        rig.until("the expired calls are counted", counted).await;
        assert_eq!(journal.numbers(|_| true), [0, 1], "an expired call ran");
    }

    /// A call whose replica dies is answered by another.
    pub async fn run_again_after_a_crash(rig: &Rig) {
        let journal = Journal::default();
        let router = |_| on_call(journal.hold("doomed"));
        let ((_doomed, freezer), caller) =
            join(rig.start_freezable(WORKER, router, rig.short_lease()), rig.sender()).await;
        let crash = async {
            rig.until_started(&journal, 1).await;
            freezer.freeze().await;
            rig.start(WORKER, on_call(journal.succeed("survivor")), rig.short_lease()).await;
        };
        join(caller.assert_answered(CALL, 0), crash).await;
        journal.assert_second_run_is_a_redelivery();
    }
}
