//! Replicas of one service that have different handlers.

/// Replicas know the service's patterns, and hand events over.
pub mod rolling_deploy {
    use postroad_core::Client;

    use crate::cases::prelude::*;

    /// A new replica adds a handler, and emits its event from the moment that it is ready.
    pub async fn loses_no_event_of_a_new_handler(rig: &Rig) {
        deploy(rig, Client::clone).await;
    }

    /// The same with `to`, where the old replica must not make dead letters either.
    pub async fn loses_no_addressed_event(rig: &Rig) {
        deploy(rig, |client| client.to(WORKER)).await;
    }

    async fn deploy(rig: &Rig, address: impl Fn(&Client) -> Client) {
        let journal = Journal::default();
        let old = rig.worker(on_event(journal.succeed("old"))).await;
        // The old replica has looked at its siblings' routes before, and must look again.
        old.emit("job.unwanted", 1000..1001).await;
        let given_up = || old.count(Counter::EventsSkipped) + old.count(Counter::DeadLetters);
        rig.until("an event that nobody wants is skipped and counted", || given_up() > 0).await;

        let router = on_event(journal.succeed("new")).event("job.paid.*", journal.succeed("new"));
        let new = rig.worker(router).await;
        let client = address(&new.client);
        let mut sent = 0;
        // Which replica reads an event is up to the broker, so this goes on until the old one has.
        rig.eventually("the old replica reads an event that it has no handler for", async || {
            for n in sent..sent + 50 {
                client.emit("job.paid.late", numbered(n)).await.expect("the emit is confirmed");
            }
            sent += 50;
            let has_read_one = old.count(Counter::EventsHandedOver) > 0 || given_up() > 1;
            has_read_one.then_some(()).ok_or(format!("not after {sent} events"))
        })
        .await;
        rig.until_handled(&journal, 0..sent).await;
        assert_eq!(given_up(), 1, "the old replica gave up events that the new one wants");
    }
}

/// The broker remembers a pattern that no running replica has. It needs `rolling_deploy`, `keys`,
/// `progress` and `operations`.
pub mod rollback {
    use postroad_core::Pattern;

    use crate::cases::prelude::*;

    const NEW: &str = "job.paid";

    /// Runs the build with [`NEW`] once, then the one without it, and sets twenty events aside.
    async fn roll_back(rig: &Rig, journal: &Journal) -> Replica {
        rig.worker(new_build(journal)).await.stop().await;
        let old = rig.worker(on_event(journal.succeed("old"))).await;
        for n in 0..20 {
            let client = if n % 2 == 0 { old.client.clone() } else { old.client.to(WORKER) };
            client.emit(NEW, numbered(n)).key("one").await.expect("the emit is confirmed");
        }
        old.client.emit(EVENT, numbered(20)).key("one").await.expect("the emit is confirmed");
        rig.until_handled(journal, [20]).await;
        until_stranded(rig, &old, 20).await;
        old
    }

    fn new_build(journal: &Journal) -> Router {
        on_event(journal.succeed("new")).event(NEW, journal.succeed("new"))
    }

    async fn until_stranded(rig: &Rig, replica: &Replica, events: u64) {
        rig.eventually(&format!("the status shows {events} stranded events"), async || {
            let status = replica.operations().status(Some(WORKER)).await.unwrap_or_default();
            let backlogs = status.iter().flat_map(|status| &status.backlogs);
            let stranded: u64 = backlogs.filter(|it| !it.is_read).map(|it| it.unread).sum();
            if stranded == events { Ok(()) } else { Err(status) }
        })
        .await;
    }

    /// They free their key and show as stranded, and the build that wants them gets them all.
    pub async fn keeps_events_until_their_pattern_runs(rig: &Rig) {
        let journal = Journal::default();
        let old = roll_back(rig, &journal).await;
        old.stop().await;
        rig.worker(new_build(&journal)).await;
        rig.until_handled(&journal, 0..21).await;
        journal.assert_no_repeats();
    }

    /// Removing the pattern drops what was kept, and its later events are skipped.
    pub async fn keeps_nothing_for_a_removed_pattern(rig: &Rig) {
        let old = roll_back(rig, &Journal::default()).await;
        let pattern = Pattern::new(NEW).expect("the pattern is valid");
        old.operations().remove_service(WORKER, Some(&pattern)).await.expect("it is removed");
        rig.eventually("an event of the removed pattern is skipped", async || {
            old.emit(NEW, 0..1).await;
            (old.count(Counter::EventsSkipped) > 0).then_some(()).ok_or("none was")
        })
        .await;
        // An event may have been set aside just as the pattern was removed.
        old.operations().remove_service(WORKER, Some(&pattern)).await.expect("it is removed");
        until_stranded(rig, &old, 0).await;
    }

    /// An event that was being retried goes on where it was, and shows no header of Postroad's.
    pub async fn keeps_the_progress_of_what_it_sets_aside(rig: &Rig) {
        let (finished, failing) = <(Journal, Journal)>::default();
        let new_build = |second: Endpoint<()>| {
            on_event(Journal::default().succeed("new"))
                .event(NEW, finished.succeed("new").named("finished"))
                .event(NEW, second.named("failing").backoff(Backoff::fixed(NEVER)))
        };
        let first = rig.worker(new_build(failing.fail("first"))).await;
        first.emit(NEW, 0..1).await;
        rig.until_handled(&finished, [0]).await;
        rig.until_started(&failing, 1).await;
        first.stop().await;
        let old = rig.worker(on_event(Journal::default().succeed("old"))).await;
        rig.until("the event is set aside", || old.count(Counter::EventsHandedOver) > 0).await;
        old.stop().await;

        rig.worker(new_build(failing.succeed("second"))).await;
        rig.until_handled(&failing, [0]).await;
        assert_eq!(failing.attempts(0), [1, 2], "the attempts were not kept");
        assert_eq!(finished.attempts(0), [1], "a handler that had finished ran again");
        assert_eq!(failing.runs()[1].context.headers().len(), 0, "the progress shows as a header");
    }
}
