//! Mistakes that would make Redis grow for good.

use postroad::{Admin, Bytes, Counter, ErrorKind};
use postroad_core::Outlet;
use postroad_testbed::{Redis, eventually};

use crate::shop::{Handled, backlog, counted, entries, sender, shop};

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_keyed_first_segments_work_and_further_ones_are_refused() {
    let (redis, handled) = (Redis::start(), Handled::default());
    let app = sender(&redis.url()).publish_timeout(postroad_testbed::LIMIT);
    let app = app.start().await.unwrap();
    let client = app.client();
    let event = |number: u32| client.emit(format!("user{}.placed", number % 1024), &number).key(1);
    client.emit_all((0..1000).map(event)).await.unwrap();
    let consumer = shop(&redis.url(), &handled).await;
    handled.wait_for(0..1000).await;

    // With the replica's own first segment, these reach the limit.
    client.emit_all((1000..1023).map(event)).await.unwrap();
    let error = event(1023).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSubject);
    assert!(
        error.message().contains("1024") && error.message().contains("max_segments"),
        "{error}"
    );
    assert_eq!(redis.cli(["KEYS", "*user1023*"]), "");
    client.emit_all((1024..2024).map(event)).await.unwrap();
    handled.wait_for(0..1023).await;
    handled.wait_for(1024..2024).await;
    assert_eq!((handled.all().len(), counted(&consumer, Counter::DataLosses)), (2023, 0));
}

#[tokio::test]
async fn the_limit_is_an_option_and_also_applies_to_inboxes() {
    let redis = Redis::start();
    let app = sender(&format!("{}?max_segments=2", redis.url())).start().await.unwrap();
    let client = app.client();
    for name in ["a", "b"] {
        client.emit(format!("{name}.placed"), &0).await.unwrap();
        client.to(name).emit("order.placed", &0).await.unwrap();
    }
    // Refusals are no outage, so they leave the circuit breaker closed.
    for _ in 0..10 {
        let (segment, inbox) = (client.emit("c.placed", &0), client.to("c").emit("a.placed", &0));
        assert_eq!(segment.await.unwrap_err().kind(), ErrorKind::InvalidSubject);
        assert_eq!(inbox.await.unwrap_err().kind(), ErrorKind::InvalidTarget);
    }
    client.emit("a.placed", &0).key("k").await.unwrap();
}

#[tokio::test]
async fn a_target_that_has_never_run_is_known_as_such_and_its_inbox_is_bounded() {
    let redis = Redis::start();
    shop(&redis.url(), &Handled::default()).await.shutdown().await.unwrap();
    let app = sender(&redis.url()).start().await.unwrap();
    let (client, payload) = (app.client(), Bytes::from(vec![b' '; 999_000]));
    client.to("shop").emit("order.placed", &0).await.unwrap();
    client.to("shpo").emit("order.placed", &0).await.unwrap();
    client.to("shpo").emit("order.placed", &1).key("k").await.unwrap();
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    assert!(operations.is_unknown_target("shpo").await.unwrap());
    assert!(!operations.is_unknown_target("shop").await.unwrap());
    let stranded = backlog(&app, "shpo", "(inbox)").await;
    assert_eq!((stranded.unread, stranded.is_read), (2, false));

    for _ in 0..300 {
        client.to("shpo").emit("order.placed", payload.clone()).await.unwrap();
    }
    let kept = || u64::from(entries(&redis, "postroad:inbox:{shpo}*"));
    let all_counted = || kept() + counted(&app, Counter::UnsubscribedTrimmed) == 302;
    eventually("the oldest to be trimmed", || kept() < 290 && all_counted()).await;

    Admin::new(&client).remove_service("shpo").await.unwrap();
    assert_eq!(redis.cli(["KEYS", "*shpo*"]), "");
    assert!(!operations.is_unknown_target("shpo").await.unwrap());
}
