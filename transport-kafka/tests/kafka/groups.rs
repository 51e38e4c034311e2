//! How replicas share partitions.

use std::{sync::Arc, time::Duration};

use futures::future::{join, try_join_all};
use postroad::{Admin, Bytes, Counter, HandlerError, Json, Router, transport::StallKind};
use postroad_testbed::{Kafka, LIMIT, eventually, eventually_async};
use rdkafka::{
    message::{Header, OwnedHeaders},
    producer::FutureRecord,
};

use crate::support::{Latch, Raw, Seen, app, count, fresh_name, stop, transport};

#[tokio::test]
async fn busy_handlers_cause_no_rebalance() {
    // With this lease and no drain, a member that stopped polling would be out after 16 s.
    const PAST_THE_POLL_INTERVAL: Duration = Duration::from_secs(17);
    let (namespace, latch, raw) = (fresh_name(), Latch::default(), Raw(Kafka::shared()));
    let routes = Router::new().event("job.added", {
        let latch = latch.clone();
        move || latch.clone().pass()
    });
    let worker = app("worker", &namespace, transport(raw.0)).routes(routes).concurrency(2);
    let worker = worker.lease(Duration::from_secs(3)).drain(Duration::ZERO).handler_timeout(LIMIT);
    let worker = worker.start().await.unwrap();
    let client = worker.client();
    client.emit_all((0..6000).map(|n| client.emit("job.added", &n))).await.unwrap();
    eventually("every slot is busy", || latch.started() == 2).await;
    let members = || raw.members(&format!("{namespace}.service.worker"));
    let before = members();
    tokio::time::sleep(PAST_THE_POLL_INTERVAL).await;
    assert_eq!((members(), before.len(), latch.started()), (before, 1, 2));
    latch.open.cancel();
    eventually("all are handled", || count(&worker, Counter::EventsHandled) == 6000).await;
    stop([worker]).await;
    assert_eq!(latch.started(), 6000);
}

#[tokio::test]
async fn a_replica_that_joins_gets_a_share_of_every_topic_and_subject() {
    let namespace = fresh_name();
    let start = |name: &'static str, seen: &Seen| {
        let answer = move || async move { Ok::<_, HandlerError>(Json(name)) };
        let routes = seen
            .events("a.x")
            .merge(seen.events("b.x"))
            .request("c.x", answer)
            .request("c.y", answer);
        app("worker", &namespace, transport(Kafka::shared())).routes(routes).start()
    };
    let seen: [Seen; 2] = Default::default();
    let first = start("first", &seen[0]).await.unwrap();
    let second = start("second", &seen[1]).await.unwrap();
    let client = first.client();
    let is_shared = || async {
        let before = seen.each_ref().map(|seen| seen.all().len());
        for subject in ["a.x", "b.x"].repeat(4) {
            client.emit(subject, Bytes::from(subject)).await.unwrap();
        }
        let fresh = |nth: usize| seen[nth].bodies().split_off(before[nth]);
        eventually("all are handled", || fresh(0).len() + fresh(1).len() >= 8).await;
        [0, 1].iter().all(|&nth| {
            fresh(nth).iter().filter(|body| *body == "a.x").count() == 2 && fresh(nth).len() == 4
        })
    };
    eventually_async("each replica has half of each topic", is_shared).await;
    for subject in ["c.x", "c.y"] {
        let mut answers = Vec::new();
        for _ in 0..10 {
            answers.push(client.send::<String>(subject, ()).await.unwrap());
        }
        assert!(
            answers.contains(&"first".into()) && answers.contains(&"second".into()),
            "{answers:?}"
        );
    }
    stop([first, second]).await;
}

#[tokio::test]
async fn a_first_segment_that_only_a_new_replica_wants_reaches_it_in_full() {
    let (namespace, old, new) = (fresh_name(), Seen::default(), Seen::default());
    let start =
        |routes| app("worker", &namespace, transport(Kafka::shared())).routes(routes).start();
    let first = start(old.events("job.added")).await.unwrap();
    let second = start(old.events("job.added").merge(new.events("mail.sent"))).await.unwrap();
    let mut sent = 0;
    let client = second.client();
    while count(&first, Counter::EventsHandedOver) == 0 {
        assert!(sent < 10_000, "the old replica handed nothing over");
        client.emit("mail.sent", &sent).await.unwrap();
        sent += 1;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(new.until(sent).await.len(), sent);
    assert_eq!(count(&first, Counter::EventsSkipped), 0);
    stop([first, second]).await;
}

#[tokio::test]
async fn running_calls_outlast_a_rebalance_and_run_once() {
    let (namespace, latch) = (fresh_name(), Latch::default());
    let start = || {
        let latch = latch.clone();
        let routes = Router::new().request("job.ask", move || latch.clone().pass());
        let worker = app("worker", &namespace, transport(Kafka::shared())).routes(routes);
        worker.drain(Duration::ZERO).handler_timeout(LIMIT).start()
    };
    let first = start().await.unwrap();
    let client = first.client();
    let calls = try_join_all((0..10).map(|_| client.send_as::<Bytes>("job.ask", ()).into_future()));
    let scale_up = async {
        eventually("the calls run", || latch.started() == 10).await;
        let second = start().await.unwrap();
        latch.open.cancel();
        second
    };
    let (answers, second) = join(calls, scale_up).await;
    answers.unwrap();
    stop([first, second]).await;
    assert_eq!(latch.started(), 10);
}

#[tokio::test]
async fn callers_that_share_a_reply_partition_each_get_their_own_answers() {
    let namespace = fresh_name();
    let start = |service, routes| {
        app(service, &namespace, transport(Kafka::shared()).request_partitions(1))
            .routes(routes)
            .start()
    };
    let worker = start("worker", Seen::default().worker()).await.unwrap();
    let callers = try_join_all((0..3).map(|_| start("caller", Router::new()))).await.unwrap();
    let calls =
        (0..300).map(|n| callers[n % 3].client().send::<usize>("job.ask", &n).into_future());
    assert_eq!(try_join_all(calls).await.unwrap(), (0..300).collect::<Vec<_>>());
    stop(callers.into_iter().chain([worker])).await;
}

#[tokio::test]
async fn a_paused_partition_holds_up_no_other_and_goes_on_in_order() {
    const HOT: u32 = 6000;
    let (namespace, latch, seen) = (fresh_name(), Latch::default(), Seen::default());
    let order = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let hot = {
        let (latch, order) = (latch.clone(), order.clone());
        move |Json(n): Json<u32>| {
            order.lock().push(n);
            latch.clone().pass()
        }
    };
    let worker = app("worker", &namespace, transport(Kafka::shared()))
        .max_waiting(1000)
        .handler_timeout(LIMIT);
    let worker = worker.routes(seen.events("calm.x").event("hot.x", hot)).start().await.unwrap();
    let client = worker.client();
    client.emit_all((0..HOT).map(|n| client.emit("hot.x", &n).key("one"))).await.unwrap();
    eventually("the key's events wait", || count(&worker, Counter::InHand) >= 1000).await;
    client.emit_all((0..100).map(|n| client.emit("calm.x", &n))).await.unwrap();
    seen.until(100).await;
    latch.open.cancel();
    eventually("the key's events are handled", || latch.started() >= HOT as usize).await;
    assert!(order.lock().iter().copied().eq(0..HOT));
    stop([worker]).await;
}

#[tokio::test]
async fn a_service_reads_the_calls_of_all_its_first_segments_in_one_group() {
    let namespace = fresh_name();
    let subjects = ["a.ask", "b.ask", "c.ask"];
    let add = |routes: Router, subject| routes.request(subject, async |body: Bytes| body);
    let worker = app("worker", &namespace, transport(Kafka::shared()));
    let worker =
        worker.routes(subjects.into_iter().fold(Router::new(), add)).start().await.unwrap();
    for subject in subjects {
        assert_eq!(worker.client().send::<u8>(subject, &7).await.unwrap(), 7);
    }
    let mut groups = Raw(Kafka::shared()).groups(&namespace);
    groups.sort();
    assert_eq!(groups, ["requests", "service"].map(|kind| format!("{namespace}.{kind}.worker")));
    stop([worker]).await;
}

#[tokio::test]
async fn services_that_start_together_and_share_a_subject_run_each_call_once() {
    let (namespace, latch) = (fresh_name(), Latch::default());
    latch.open.cancel();
    let start = |service| {
        let latch = latch.clone();
        let routes = Router::new().request("job.ask", move || latch.clone().pass());
        app(service, &namespace, transport(Kafka::shared())).routes(routes).start()
    };
    let apps = try_join_all(["first", "second"].map(start)).await.unwrap();
    let members = |service| Raw(Kafka::shared()).members(&format!("{namespace}.calls.{service}"));
    let have_met = || members("first").len().max(members("second").len()) == 2;
    eventually("both are in the owner's group", have_met).await;
    for client in [apps[0].client(), apps[0].client().to("first"), apps[0].client().to("second")] {
        let calls = (0..10).map(|_| client.send_as::<Bytes>("job.ask", ()).into_future());
        try_join_all(calls).await.unwrap();
    }
    stop(apps).await;
    assert_eq!(latch.started(), 30);
}

#[tokio::test]
async fn a_record_of_a_newer_format_waits_and_shows_in_the_status() {
    let (namespace, seen, raw) = (fresh_name(), Seen::default(), Raw(Kafka::shared()));
    let worker = app("worker", &namespace, transport(raw.0).partitions(1)).routes(seen.worker());
    let worker = worker.start().await.unwrap();
    let topics = ["event.job", "requests.worker"].map(|topic| format!("{namespace}.{topic}"));
    for topic in &topics {
        let headers = OwnedHeaders::new().insert(Header { key: "postroad-v", value: Some("2") });
        raw.produce(FutureRecord::to(topic).partition(0).payload(&b"?"[..]).headers(headers)).await;
    }
    let is_shown = async || {
        let status = Admin::new(&worker.client()).service("worker").await.unwrap();
        assert_eq!(status.dead_letters, 0);
        status.stalls.iter().any(|stall| (stall.kind, stall.count) == (StallKind::NewerFormat, 2))
    };
    eventually_async("the status names the stall", is_shown).await;
    seen.assert_working(&worker, "later").await;
    stop([worker]).await;
    assert_eq!(raw.commit_of(&format!("{namespace}.service.worker"), &topics[0], 0).0, Some(0));
}
