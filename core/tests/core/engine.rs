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
    transport::{Lease, SoloRun},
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
    let doomed = Arc::new(Mutex::new(None::<Lease>));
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

    script.feed().events().push(vec![first.delivery(0, "unmatched", None)]);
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
async fn a_handler_is_cancelled_before_another_replica_may_have_its_event() {
    let (script, _engine) =
        Script::start(Settings::default(), &[(Event, "a")], |_| std::future::pending()).await;
    let (stream, start) = (script.stream(), Instant::now());
    stream.lease.renew(start + Duration::from_secs(2));
    script.feed().events().push(vec![stream.delivery(0, "a", None)]);

    let settled = script.settled(1).await;
    assert!(matches!(&settled[..], [(0, Settled::Released(Some(run)))] if run.interrupted));
    assert!((1500..1900).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_has_its_task_does_not_start_once_the_lease_is_lost() {
    for kind in [Event, Request] {
        let lease = Arc::new(Mutex::new(None::<Lease>));
        let starts = Arc::new(Mutex::new(0));
        let (script, _engine) = Script::start(Settings::default(), &[(kind, "a")], {
            let (lease, starts) = (lease.clone(), starts.clone());
            move |_| {
                *starts.lock() += 1;
                // As if the process were frozen here, past the lease.
                lease.lock().as_ref().inspect(|lease| _ = lease.renew(Instant::now()));
                std::future::pending()
            }
        })
        .await;
        let (stream, feed) = (script.stream(), script.feed());
        *lease.lock() = Some(stream.lease.clone());
        let lane = feed.requests(&"a".parse().unwrap()).unwrap_or(feed.events());
        lane.push((0..10).map(|tag| stream.delivery(tag, "a", None)).collect());

        let settled = script.settled(10).await;
        assert!(settled.iter().all(|(_, how)| matches!(how, Settled::Released(_))), "{settled:?}");
        assert_eq!(*starts.lock(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_poison_candidates_does_not_all_run_in_isolation() {
    const CANDIDATES: u64 = 3000;
    // How many run, and for each event how many ran as it ended.
    let runs = Arc::new(Mutex::new((0, vec![0; CANDIDATES as usize])));
    let (script, _engine) = Script::start(Settings::default(), &[(Event, "a")], {
        let runs = runs.clone();
        move |message| {
            let runs = runs.clone();
            async move {
                runs.lock().0 += 1;
                idle().await;
                let (running, concurrent) = &mut *runs.lock();
                concurrent[number(message.envelope())] = *running;
                *running -= 1;
                Ok(Bytes::new())
            }
        }
    })
    .await;
    let stream = script.stream();
    let mut candidates: Vec<_> =
        (0..CANDIDATES).map(|tag| stream.delivery(tag, "a", None)).collect();
    candidates.iter_mut().for_each(|candidate| candidate.takeovers = 2);
    let solo = Some(SoloRun { handler: "0".into(), starts: 2 });
    candidates[2000].progress.get_or_insert_default().solo = solo;
    script.feed().events().push(candidates);

    script.settled(CANDIDATES as usize).await;
    let concurrent = &runs.lock().1;
    assert!(concurrent[..1024].iter().all(|&running| running == 1));
    assert!(concurrent[1024..].iter().filter(|&&running| running > 1).count() > 1900);
    let poison: Vec<_> = script.ledger.borrow().dead_letters.iter().map(|dead| dead.0).collect();
    assert_eq!(poison, [2000]);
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

#[tokio::test(start_paused = true)]
async fn a_transport_that_counts_takeovers_but_stores_no_progress_is_not_stalled() {
    let (script, _engine) =
        Script::start(Settings::default(), &[(Event, "a")], async |_| Ok(Bytes::new())).await;
    script.stores_no_progress.store(true, SeqCst);
    let mut candidate = script.stream().delivery(0, "a", None);
    candidate.takeovers = 2;
    script.feed().events().push(vec![candidate]);

    assert!(matches!(script.settled(1).await[..], [(0, Settled::Done)]));
}

#[tokio::test(start_paused = true)]
async fn one_read_that_goes_far_over_the_waiting_limit_stops_no_other_stream() {
    let mut settings = Settings::default();
    settings.max_waiting = 20;
    let (script, _engine) =
        Script::start(settings, &[(Event, "a")], |_| std::future::pending()).await;
    let (hot, lane) = (script.stream(), script.feed().events());

    lane.push((0..100).map(|tag| hot.delivery(tag, "a", Some(0))).collect());
    idle().await;

    assert!(hot.lease.is_paused() && lane.room().is_some());
}
