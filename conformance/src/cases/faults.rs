//! Faults of the broker, which the fixture causes.

use super::prelude::*;

/// A worker for events and calls that gives up on a write soon, once both have worked.
async fn working(rig: &Rig, journal: &Journal) -> Replica {
    let router = on_event(journal.succeed("event")).request(CALL, journal.succeed("call"));
    let publish_timeout = 2 * rig.timings.lease;
    let worker = rig.start(WORKER, router, |settings| {
        rig.short_lease()(settings);
        settings.publish_timeout = publish_timeout;
    });
    let worker = worker.await;
    works_again(rig, &worker, journal, 0).await;
    worker
}

/// The first emit that is confirmed is handled, calls are answered, and the replica is ready.
async fn works_again(rig: &Rig, worker: &Replica, journal: &Journal, n: u32) {
    let client = &worker.client;
    rig.eventually("an emit is confirmed", async || client.emit(EVENT, numbered(n)).await).await;
    rig.until_handled(journal, [n]).await;
    let call = || client.send::<Numbered>(CALL, numbered(n + 1)).timeout(2 * rig.timings.lease);
    rig.eventually("a call is answered", async || call().await).await;
    rig.eventually("the replica is ready", async || worker.readiness()).await;
}

/// The broker refuses a dead letter. It needs [`RefuseDeadLetters`](crate::RefuseDeadLetters).
pub mod refused_dead_letters {
    use postroad_core::transport::StallKind;

    use super::*;

    /// The event stays, as a stall and also through a restart, and moves once the write works.
    pub async fn keep_the_event(rig: &Rig, broker: &dyn crate::RefuseDeadLetters) {
        let journal = Journal::default();
        let start = |by| rig.worker(on_event(journal.fail(by).attempts(1)));
        let first = start("first").await;
        broker.refuse_dead_letters(&rig.namespace, WORKER).await;
        first.emit(EVENT, 0..1).await;
        rig.until_started(&journal, 1).await;
        rig.quiet().await;
        assert_eq!(first.count(Counter::DeadLetters), 0, "a refused write was reported as done");
        let stalls = &first.outlet.identity().stalls;
        let is_named = || stalls.list().iter().any(|stall| stall.kind == StallKind::DeadLetter);
        rig.until("the refusal is reported as a stall", is_named).await;
        rig.eventually("the replica is ready", async || first.readiness()).await;
        first.stop_within(Duration::ZERO).await;

        let second = start("second").await;
        rig.until_started(&journal, 2).await;
        rig.quiet().await;
        broker.accept_dead_letters(&rig.namespace, WORKER).await;
        rig.until("the write works", || second.count(Counter::DeadLetters) > 0).await;
        let [letter] = rig.dead_letters(&second).await;
        assert_eq!(number_in(&letter.envelope), 0);
    }
}

/// The broker holds a record that is no message. It needs [`Garbage`](crate::Garbage).
pub mod garbage {
    use super::*;

    /// It keeps its bytes, and its neighbours are handled.
    pub async fn becomes_a_dead_letter(rig: &Rig, broker: &dyn crate::Garbage) {
        const BYTES: &[u8] = b"this is no message";
        let journal = Journal::default();
        let worker = rig.worker(on_event(journal.succeed("worker"))).await;
        worker.emit(EVENT, 0..1).await;
        broker.write_garbage(&rig.namespace, WORKER, EVENT, BYTES).await;
        worker.emit(EVENT, 1..2).await;
        rig.until_handled(&journal, 0..2).await;
        let [letter] = rig.dead_letters(&worker).await;
        let kept = letter.envelope.body();
        assert!(kept.windows(BYTES.len()).any(|part| part == BYTES), "it holds only {kept:?}");
    }
}

/// The broker loses all its data. It needs [`DataLoss`](crate::DataLoss).
pub mod data_loss {
    use super::*;

    /// Events and calls work again without a restart.
    pub async fn is_counted_and_recovered_from(rig: &Rig, broker: &dyn crate::DataLoss) {
        let journal = Journal::default();
        let worker = working(rig, &journal).await;
        broker.lose_data(&rig.namespace).await;
        works_again(rig, &worker, &journal, 10).await;
        rig.until("the loss is counted", || worker.count(Counter::DataLosses) > 0).await;
    }
}

/// The broker is away for a while. It needs [`Outage`](crate::Outage).
pub mod outage {
    use super::*;

    /// Emits and calls fail in time, the replica is not ready, and then all works again.
    pub async fn gives_errors_and_then_ends(rig: &Rig, broker: &dyn crate::Outage) {
        let journal = Journal::default();
        let worker = working(rig, &journal).await;
        broker.begin_outage().await;
        let emit = worker.client.emit(EVENT, numbered(5));
        let call = worker.client.send::<Numbered>(CALL, numbered(6)).timeout(rig.timings.lease);
        let (emitted, called) = join(rig.in_time("the emit fails", emit), call.into_future()).await;
        assert_eq!(emitted.map_err(|error| error.kind()), Err(ErrorKind::PublishFailed));
        let error = called.expect_err("a call fails without a broker");
        assert!(matches!(error.kind(), ErrorKind::PublishFailed | ErrorKind::Timeout), "{error}");
        rig.until("the replica is not ready", || worker.readiness().is_err()).await;
        broker.end_outage().await;
        works_again(rig, &worker, &journal, 10).await;
    }

    /// A replica with work in hand stops although it cannot release it, and nothing is lost.
    pub async fn does_not_hold_up_a_stop(rig: &Rig, broker: &dyn crate::Outage) {
        const LIMIT: Duration = Duration::from_secs(20);
        let journal = Journal::default();
        let first = rig.start(WORKER, on_event(journal.hold("first")), rig.short_lease()).await;
        first.emit(EVENT, 0..3).await;
        rig.until_started(&journal, 3).await;
        broker.begin_outage().await;
        let stopped = tokio::time::timeout(LIMIT, first.try_stop(millis(50))).await;
        broker.end_outage().await;
        assert!(stopped.is_ok(), "the stop did not end within {LIMIT:?}");
        rig.start(WORKER, on_event(journal.succeed("second")), rig.short_lease()).await;
        rig.until_handled(&journal, 0..3).await;
    }
}

/// The broker keeps replies for a caller that is away. It needs [`Disconnect`](crate::Disconnect).
pub mod reconnect {
    use super::*;

    /// Three thousand replies are written while their caller has no connection.
    pub async fn loses_no_reply(rig: &Rig, broker: &dyn crate::Disconnect) {
        crate::cases::calls::answer_a_frozen_caller(rig, broker.disconnect()).await;
    }
}
