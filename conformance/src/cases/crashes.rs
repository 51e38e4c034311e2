//! Work that moves from one replica to another.

use super::prelude::*;

/// A dead replica's events go to another.
pub mod takeover {
    use std::sync::{Arc, OnceLock};

    use super::*;

    /// One of two replicas dies with an early event unfinished and later ones finished.
    pub async fn moves_a_dead_replicas_work(rig: &Rig) {
        let journal = Journal::default();
        let survivor =
            rig.start(WORKER, on_event(journal.succeed("survivor")), rig.short_lease()).await;
        let stuck = Arc::new(OnceLock::new());
        let holds_its_first = journal.handler("doomed", move |run: Run| async move {
            if *stuck.get_or_init(|| run.n) == run.n {
                run.hold().await;
            }
            Ok(())
        });
        let (_doomed, freezer) =
            rig.start_freezable(WORKER, |_| on_event(holds_its_first), rig.short_lease()).await;
        let is_busy = || journal.started_by("doomed").len() >= 10;
        let sent = emit_until(rig, &survivor, "both replicas have work", is_busy).await;
        // Long enough to acknowledge too much.
        rig.quiet().await;
        join(survivor.emit(EVENT, sent..sent + 100), freezer.freeze()).await;
        rig.until_handled(&journal, 0..sent + 100).await;
        journal.assert_first_attempts_only();
    }
}

/// A replica finds out that it has lost its lease.
pub mod fencing {
    use super::*;

    /// It cancels what was running, starts nothing that was queued, and then works again.
    pub async fn cancels_the_work_of_a_replica_that_was_frozen(rig: &Rig) {
        let journal = Journal::default();
        let router = |_| on_event(journal.hold("frozen").concurrency(1));
        let (frozen, freezer) = rig.start_freezable(WORKER, router, rig.short_lease()).await;
        frozen.emit(EVENT, 0..5).await;
        rig.until_started(&journal, 1).await;
        // The others may come in a later read, if the transport reads ahead at all.
        rig.quiet().await;
        freezer.freeze().await;
        let other = rig.start(WORKER, on_event(journal.succeed("other")), rig.short_lease()).await;
        rig.until_handled(&journal, 0..5).await;
        other.stop().await;

        freezer.thaw();
        let is_cancelled = || journal.runs()[0].outcome == Outcome::Cancelled;
        rig.until("the work that was taken over is cancelled", is_cancelled).await;
        journal.release();
        rig.sender().await.emit(EVENT, 5..6).await;
        rig.until_handled(&journal, [5]).await;
        let by_frozen = journal.started_by("frozen");
        assert_eq!(by_frozen.len(), 2, "it started work that it had lost: {by_frozen:?}");
    }
}

/// A handler that finishes, and one that fails and then waits for good.
fn half_failing(finished: &Journal, failing: Endpoint<()>) -> Router {
    on_event(finished.succeed("worker").named("finished"))
        .event("job.*", failing.named("failing").backoff(Backoff::fixed(NEVER)))
}

/// The broker stores how far a released event got.
pub mod progress {
    use super::*;

    /// The next replica goes on with the next attempt, of the failed handler alone.
    pub async fn survives_a_clean_stop(rig: &Rig) {
        let (finished, failing) = <(Journal, Journal)>::default();
        let first = rig.worker(half_failing(&finished, failing.fail("first"))).await;
        first.emit(EVENT, 0..1).await;
        rig.until_handled(&finished, [0]).await;
        rig.until_started(&failing, 1).await;
        first.stop().await;
        rig.worker(half_failing(&finished, failing.succeed("second"))).await;
        rig.until_handled(&failing, [0]).await;
        rig.quiet().await;
        assert_eq!(failing.attempts(0), [1, 2], "the attempts were not kept");
        assert_eq!(finished.attempts(0), [1], "a handler that had finished ran again");
    }

    /// A handler that has failed once does not take on the count of one that has failed often.
    pub async fn counts_attempts_for_each_handler(rig: &Rig) {
        let (eager, patient) = <(Journal, Journal)>::default();
        let router = on_event(eager.fail("eager").attempts(u32::MAX))
            .event(EVENT, patient.fail("patient").backoff(Backoff::fixed(NEVER)));
        let first = rig.worker(router.clone()).await;
        first.emit(EVENT, 0..1).await;
        rig.until_started(&eager, 12).await;
        first.stop().await;
        rig.worker(router).await;
        rig.until_started(&patient, 2).await;
        assert_eq!(patient.attempts(0), [1, 2], "the attempts are not the handler's own");
    }

    /// Of two closures on one pattern, a deploy removes the one that had finished. The other runs.
    pub async fn never_passes_to_another_handler(rig: &Rig) {
        let (removed, kept) = <(Journal, Journal)>::default();
        let failing = kept.fail("first").backoff(Backoff::fixed(NEVER));
        let first = rig.worker(on_event(removed.succeed("first")).event(EVENT, failing)).await;
        first.emit(EVENT, 0..1).await;
        rig.until_handled(&removed, [0]).await;
        rig.until_started(&kept, 1).await;
        first.stop().await;
        rig.worker(on_event(kept.succeed("second"))).await;
        rig.until_handled(&kept, [0]).await;
    }

    /// A run that a stop has cut off costs no attempt, but the next run knows of it.
    pub async fn tells_of_a_run_that_was_cut_off(rig: &Rig) {
        let journal = Journal::default();
        let first = rig.worker(on_event(journal.hold("first"))).await;
        first.emit(EVENT, 0..1).await;
        rig.until_started(&journal, 1).await;
        first.stop_within(Duration::ZERO).await;
        rig.worker(on_event(journal.succeed("second"))).await;
        rig.until_handled(&journal, [0]).await;
        journal.assert_second_run_is_a_redelivery();
    }
}

/// The broker counts takeovers, and stores progress that outlives a crash.
pub mod poison {
    use super::*;

    /// One event among five hundred kills each replica that runs it.
    pub async fn alone_becomes_a_dead_letter(rig: &Rig) {
        const POISON: u32 = 250;
        const MOST_DEATHS: usize = 8;
        let journal = Journal::default();
        let router = |freezer: crate::rig::Freezer| {
            on_event(journal.handler("worker", move |run: Run| async move {
                if run.n == POISON {
                    freezer.freeze_here();
                }
                Ok(())
            }))
        };
        let good = (0..=500).filter(|&n| n != POISON);
        let sender = rig.sender().await;
        for deaths in 0..MOST_DEATHS {
            let (worker, freezer) = rig.start_freezable(WORKER, router, rig.short_lease()).await;
            if deaths == 0 {
                sender.emit(EVENT, 0..501).await;
            }
            let has_ended = || freezer.is_frozen() || worker.count(Counter::DeadLetters) > 0;
            rig.until("the replica dies or gives the event up", has_ended).await;
            if !freezer.is_frozen() {
                rig.until_handled(&journal, good).await;
                let [letter] = rig.dead_letters(&sender).await;
                return assert_eq!(number_in(&letter.envelope), POISON);
            }
        }
        panic!("the event killed {MOST_DEATHS} replicas, and is still no dead letter");
    }

    /// The run after a crash costs no attempt, but knows that there may have been one before.
    pub async fn tells_of_a_run_before_a_crash(rig: &Rig) {
        let journal = Journal::default();
        let router = |_| on_event(journal.hold("doomed"));
        let (doomed, freezer) = rig.start_freezable(WORKER, router, rig.short_lease()).await;
        doomed.emit(EVENT, 0..1).await;
        rig.until_started(&journal, 1).await;
        freezer.freeze().await;
        rig.start(WORKER, on_event(journal.succeed("survivor")), rig.short_lease()).await;
        rig.until_handled(&journal, [0]).await;
        journal.assert_second_run_is_a_redelivery();
    }

    /// An event that waits for its retry when its replica dies goes on with its next attempt.
    pub async fn does_not_reset_attempts(rig: &Rig) {
        let (finished, failing) = <(Journal, Journal)>::default();
        let router = |_| half_failing(&finished, failing.fail("doomed"));
        let (doomed, freezer) = rig.start_freezable(WORKER, router, rig.short_lease()).await;
        doomed.emit(EVENT, 0..1).await;
        rig.until_started(&failing, 1).await;
        // Progress is stored with the lease's renewal at the latest.
        sleep(rig.timings.lease).await;
        freezer.freeze().await;
        let router = half_failing(&finished, failing.succeed("survivor"));
        let survivor = rig.start(WORKER, router, rig.short_lease()).await;
        rig.until_handled(&failing, [0]).await;
        assert_eq!(failing.attempts(0), [1, 2], "the attempts were not kept");
        assert_eq!(finished.attempts(0), [1], "a handler that had finished ran again");
        assert_eq!(survivor.count(Counter::Takeovers), 1);
    }
}
