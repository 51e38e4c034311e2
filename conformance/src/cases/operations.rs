//! The transport implements [`Operations`](postroad_core::transport::Operations). It needs
//! `fan_out`, `addressing`, `ids` and `headers`.

use futures::{StreamExt, TryStreamExt};
use postroad_core::{
    Envelope, Pattern,
    transport::{ServiceStatus, StoredDeadLetter},
};

use super::prelude::*;

fn pattern(text: &str) -> Pattern {
    Pattern::new(text).expect("the pattern is valid")
}

/// Waits until the status of [`WORKER`] is as `holds` wants.
async fn until_status(
    rig: &Rig,
    operator: &Replica,
    what: &str,
    holds: impl Fn(&[ServiceStatus]) -> bool,
) {
    rig.eventually(what, async || match operator.operations().status(Some(WORKER)).await {
        Ok(status) if holds(&status) => Ok(()),
        other => Err(other),
    })
    .await;
}

fn unsettled(status: &ServiceStatus) -> u64 {
    status.backlogs.iter().map(|backlog| backlog.unread + backlog.in_hand).sum()
}

async fn list(operator: &Replica) -> Vec<StoredDeadLetter> {
    let letters = operator.operations().dead_letters(WORKER).await.expect("dead letters list");
    letters.try_collect().await.expect("dead letters list")
}

/// Replicas, routes, dead letters, and a backlog that nobody reads.
pub async fn report_status(rig: &Rig) {
    let journal = Journal::default();
    let fails_the_first = journal.handler("worker", async |run: Run| run.fail_if(run.n == 0));
    let router = on_event(fails_the_first.attempts(1)).request(CALL, journal.succeed("worker"));
    let (worker, operator) = join(rig.worker(router), rig.sender()).await;
    operator.emit(EVENT, 0..5).await;
    rig.until_handled(&journal, 1..5).await;
    until_status(rig, &operator, "the status shows a replica with nothing to do", |status| {
        matches!(status, [status] if status.replicas == [worker.outlet.identity().replica.as_str()]
            && status.patterns == [pattern(EVENT)]
            && status.live_patterns == status.patterns
            && status.requests.iter().map(|subject| subject.as_str()).eq([CALL])
            && (status.dead_letters, unsettled(status)) == (1, 0))
    })
    .await;

    worker.stop().await;
    for n in 5..25 {
        operator.emit(EVENT, n..n + 1).await;
    }
    until_status(rig, &operator, "the status shows a backlog that nobody reads", |status| {
        let [status] = status else { return false };
        let backlog = status.backlogs.iter().find(|backlog| backlog.source == "job");
        (status.replicas.len(), status.live_patterns.len()) == (0, 0)
            && status.patterns == [pattern(EVENT)]
            // A broker may estimate.
            && backlog.is_some_and(|backlog| (10..=40).contains(&backlog.unread) && !backlog.is_read)
    })
    .await;
    let all = operator.operations().status(None).await.expect("the status is read");
    assert_eq!(Vec::from_iter(all.iter().map(|status| &status.service)), [WORKER]);
}

/// It sees later events that match, and the service still gets them.
pub async fn tail_without_taking(rig: &Rig) {
    let journal = Journal::default();
    let (_worker, operator) =
        join(rig.worker(on_event(journal.succeed("worker"))), rig.sender()).await;
    operator.emit(EVENT, 0..5).await;
    let tail = operator.operations().tail(&pattern(EVENT)).await.expect("the tail starts");
    operator.emit("job.other", 99..100).await;
    operator.emit(EVENT, 5..10).await;
    let watched = tail.take(5).map_ok(|event| number_in(&event)).try_collect::<Vec<_>>();
    let mut watched = rig.in_time("the tail sees five events", watched).await.expect("it reads");
    watched.sort_unstable();
    assert_eq!(watched, [5, 6, 7, 8, 9]);
    rig.until_handled(&journal, 0..10).await;
}

/// A replay reaches only the handler and the service that failed, with its id and headers, and
/// starts the attempts again. Deleting its old letter leaves the new one.
pub async fn list_replay_and_delete_dead_letters(rig: &Rig) {
    let (failing, others) = <(Journal, Journal)>::default();
    let router = on_event(failing.fail("worker").named("failing").attempts(2))
        .event("job.*", others.succeed("sibling handler"));
    let (worker, _other) =
        join(rig.worker(router), rig.start("other", on_event(others.succeed("other")), |_| {}))
            .await;
    let given_up = async |count| {
        rig.until("the event is given up", || worker.count(Counter::DeadLetters) >= count).await;
    };
    let mut ids = Vec::new();
    for n in 0..3 {
        let event = worker.client.emit(EVENT, numbered(n)).header("tenant", "7");
        ids.push(event.await.expect("the emit is confirmed"));
        given_up(u64::from(n) + 1).await;
        // Letters of one millisecond have no order.
        sleep(millis(2)).await;
    }
    let before = list(&worker).await;
    assert_eq!(Vec::from_iter(before.iter().map(|s| s.letter.envelope.id.clone())), ids);
    assert!(before[0].letter.failed_at.abs_diff(Envelope::now()) < 600_000, "its time is wrong");

    let letter = before[0].letter.clone();
    let mut replay = letter.envelope;
    replay.target = Some(WORKER.into());
    replay.handler = letter.handler;
    worker.outlet.emit(replay).await.expect("the replay is confirmed");
    given_up(4).await;
    assert_eq!(failing.attempts(0), [1, 2, 1, 2]);
    let replayed = failing.runs().pop().expect("it ran").context;
    assert_eq!((replayed.id(), replayed.headers().get("tenant")), (&ids[0], Some("7")));
    rig.until_started(&others, 6).await;
    rig.quiet().await;
    assert_eq!(others.handled(), [0, 0, 1, 1, 2, 2], "the replay reached another handler");

    let positions = [before[0].position.clone(), before[1].position.clone()];
    let deleted = worker.operations().delete_dead_letters(WORKER, &positions).await;
    deleted.expect("dead letters are deleted");
    let left = list(&worker).await;
    assert_eq!(Vec::from_iter(left.iter().map(|s| number_in(&s.letter.envelope))), [2, 0]);
}

/// They leave the status, and dead letters stay.
pub async fn remove_a_pattern_and_a_service(rig: &Rig) {
    let journal = Journal::default();
    let router =
        on_event(journal.fail("worker").attempts(1)).event("old.*", journal.succeed("old"));
    let operator = retire(rig, router).await;
    let operations = operator.operations();
    operations.remove_service(WORKER, Some(&pattern("old.*"))).await.expect("it is removed");
    let has_one =
        |status: &[ServiceStatus]| matches!(status, [s] if s.patterns == [pattern(EVENT)]);
    until_status(rig, &operator, "one pattern is left", has_one).await;
    operations.remove_service(WORKER, None).await.expect("it is removed");
    until_status(rig, &operator, "the service is gone", <[_]>::is_empty).await;
    assert_eq!(list(&operator).await.len(), 1, "dead letters stay");
}

/// Services, dead letters and history all go.
pub async fn remove_a_namespace(rig: &Rig) {
    let operator = retire(rig, on_event(Journal::default().fail("worker").attempts(1))).await;
    operator.operations().remove_namespace().await.expect("it is removed");
    operator.stop().await;
    let newcomer = rig.sender().await;
    until_status(rig, &newcomer, "the service is gone", <[_]>::is_empty).await;
    assert_eq!(list(&newcomer).await, []);
    let journal = Journal::default();
    rig.worker(on_event(journal.succeed("worker"))).await.emit(EVENT, 1..2).await;
    rig.until_handled(&journal, [1]).await;
    assert_eq!(journal.handled(), [1], "the history is still there");
}

/// Runs [`WORKER`] until it has a dead letter, stops it, and returns a replica to operate with.
async fn retire(rig: &Rig, router: Router) -> Replica {
    let (worker, operator) = join(rig.worker(router), rig.sender()).await;
    operator.emit(EVENT, 0..1).await;
    rig.until("the event is given up", || worker.count(Counter::DeadLetters) > 0).await;
    worker.stop().await;
    operator
}
