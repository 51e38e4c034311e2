//! The status names work that cannot go on. It needs `operations`.

use postroad_core::transport::StallKind;

use super::prelude::*;

/// Waits until the status of [`WORKER`] has just these stalls, all of them of `replica`.
async fn until_stalls(rig: &Rig, replica: &Replica, expected: &[StallKind]) {
    let id = replica.outlet.identity().replica.as_str();
    rig.eventually(&format!("the status shows the stalls {expected:?}"), async || {
        let status = replica.operations().status(Some(WORKER)).await.unwrap_or_default();
        let stalls = || status.iter().flat_map(|status| &status.stalls);
        let is_right = status.len() == 1
            && stalls().map(|stall| &stall.kind).eq(expected)
            && stalls().all(|stall| stall.replica == id);
        if is_right { Ok(()) } else { Err(status) }
    })
    .await;
}

/// A replica at its waiting limit says so and stays ready, and the stall ends with its cause.
pub async fn show_in_the_status_and_leave_the_replica_ready(rig: &Rig) {
    let journal = Journal::default();
    let holds_a_retry = journal.handler("worker", async |run: Run| {
        run.fail_if(run.is_first_attempt())?;
        run.hold().await;
        Ok(())
    });
    let worker = rig.start(WORKER, on_event(holds_a_retry), |s| s.max_waiting = 1).await;
    let events = (0..3).map(|n| worker.client.emit(EVENT, numbered(n)).key("one"));
    worker.client.emit_all(events).await.expect("emits are confirmed");
    until_stalls(rig, &worker, &[StallKind::WaitingLimit]).await;
    rig.eventually("the replica is ready", async || worker.readiness()).await;
    journal.release();
    rig.until_handled(&journal, 0..3).await;
    until_stalls(rig, &worker, &[]).await;
}

/// A sender reports events for a service that has never run, and the status shows their backlog.
pub async fn come_from_a_misspelt_target(rig: &Rig) {
    let (worker, sender) =
        join(rig.worker(on_call(Journal::default().succeed("a"))), rig.sender()).await;
    worker.stop().await;
    for target in [WORKER, "wroker"] {
        sender.client.to(target).emit(EVENT, numbered(0)).await.expect("the emit is confirmed");
    }
    let stalls = || sender.outlet.identity().stalls.list();
    rig.until("the sender reports a stall", || !stalls().is_empty()).await;
    rig.quiet().await;
    let reported = stalls();
    let [stall] = &reported[..] else { panic!("the sender reports {reported:?}") };
    assert_eq!((stall.kind, stall.count), (StallKind::UnknownService, 1), "{stall:?}");
    assert!(stall.detail.contains("wroker"), "{stall:?}");

    let operations = sender.operations();
    let status = operations.status(None).await.expect("the status is read");
    let misspelt = status.iter().filter(|status| status.service == "wroker");
    let backlogs = misspelt.flat_map(|status| &status.backlogs).filter(|it| !it.is_read);
    assert_eq!(backlogs.map(|it| it.unread).sum::<u64>(), 1, "{status:?}");
    operations.remove_service("wroker", None).await.expect("it is removed");
    rig.eventually("its events are gone", async || {
        match operations.is_unknown_target("wroker").await {
            Ok(false) => Ok(()),
            other => Err(other),
        }
    })
    .await;
}
