//! The engine's limits, and what it does when a lease ends.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use postroad_core::{
    ErrorKind, HandlerError, Settings,
    engine::RouteKind::{Event, Request},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use crate::script::{Script, Settled, number};

/// On a paused clock, time passes only once every task is idle.
async fn idle() {
    sleep(Duration::from_millis(1)).await;
}

#[tokio::test(start_paused = true)]
async fn the_fullest_stream_pauses_at_the_waiting_limit_and_resumes() {
    let by_count = |settings: &mut Settings| settings.max_waiting = 20;
    // Each event has two bytes of payload and one of key.
    let by_bytes = |settings: &mut Settings| settings.max_waiting_bytes = 60;
    for limit in [by_count, by_bytes] {
        let mut settings = Settings::default();
        limit(&mut settings);
        let gate = Arc::new(Semaphore::new(0));
        let (script, _engine) = Script::start(settings, &[(Event, "a")], {
            let gate = gate.clone();
            move |_| {
                let gate = gate.clone();
                async move { gate.acquire().await.map(|_| Bytes::new()).map_err(Into::into) }
            }
        })
        .await;
        let (hot, calm, lane) = (script.stream(), script.stream(), script.feed().events());

        lane.push((10..12).map(|tag| calm.delivery(tag, "a", Some(0))).collect());
        lane.push((20..39).map(|tag| hot.delivery(tag, "a", Some(1))).collect());
        idle().await;
        assert!(!hot.lease.is_paused());

        lane.push(vec![hot.delivery(39, "a", Some(1))]);
        idle().await;
        assert!(hot.lease.is_paused() && !calm.lease.is_paused() && lane.room().is_some());

        lane.push((40..50).map(|tag| calm.delivery(tag, "a", Some(0))).collect());
        idle().await;
        assert_eq!(lane.room(), None);

        gate.add_permits(1);
        script.settled(32).await;
        idle().await;
        assert!(!hot.lease.is_paused() && !calm.lease.is_paused() && lane.room().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_frees_events_that_wait_on_a_broker_that_is_down() {
    let doomed = Arc::new(Mutex::new(None::<postroad_core::transport::Lease>));
    let (script, _engine) = Script::start(Settings::default(), &[(Event, "a")], {
        let doomed = doomed.clone();
        move |_| {
            doomed.lock().as_ref().inspect(|lease| lease.revoke());
            async { Err(HandlerError::from("for good").permanent()) }
        }
    })
    .await;
    script.is_down.store(true, SeqCst);
    let (first, second) = (script.stream(), script.stream());
    *doomed.lock() = Some(first.lease.clone());

    script.feed().events().push(vec![first.delivery(0, "stray", None)]);
    idle().await;
    script.feed().events().push(vec![first.delivery(1, "a", None)]);
    script.settled(2).await;

    second.lease.revoke();
    idle().await;
    let mut defective = second.delivery(2, "a", None);
    defective.defect = Some("torn".into());
    script.feed().events().push(vec![defective]);

    let settled = script.settled(3).await;
    assert!(settled.iter().all(|(_, how)| matches!(how, Settled::Released(_))), "{settled:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_runs_out_cancels_its_handler() {
    let (script, _engine) =
        Script::start(Settings::default(), &[(Event, "a")], |_| std::future::pending()).await;
    let (stream, start) = (script.stream(), Instant::now());
    stream.lease.renew(start + Duration::from_secs(2));
    script.feed().events().push(vec![stream.delivery(0, "a", None)]);

    assert!(matches!(script.settled(1).await[..], [(0, Settled::Released(None))]));
    assert_eq!(start.elapsed().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_drain_answers_cuts_off_or_releases_each_call_once() {
    let mut settings = Settings::default();
    settings.concurrency = 2;
    let (script, engine) = Script::start(settings, &[(Request, "a")], |call| async move {
        sleep(Duration::from_secs(number(call.envelope()) as u64)).await;
        Ok(Bytes::new())
    })
    .await;
    let stream = script.stream();
    let mut calls = [0, 1, 20, 2].map(|seconds| stream.delivery(seconds, "a", None));
    Arc::make_mut(&mut calls[0].envelope).deadline = Some(Instant::now());
    script.feed().requests(&"a".parse().unwrap()).unwrap().push(calls.into());
    idle().await;

    engine.drain(Duration::from_secs(5)).await;

    let settled = script.settled(4).await;
    assert!(
        matches!(&settled[..], [
            (0, Settled::Done),
            (2, Settled::Released(None)),
            (1, Settled::Replied(Ok(_))),
            (20, Settled::Replied(Err(cut))),
        ] if cut.kind() == ErrorKind::Shutdown),
        "{settled:?}"
    );
}
