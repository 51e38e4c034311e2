//! The test tools, and the faults that they inject.

use postroad::{Client, Context, Counter, Handler, Json, Router, testing::TestBroker};
use postroad_core::Outlet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// Passes on the number and the attempt after a second.
async fn relay(context: Context, client: Client, Json(n): Json<u32>) -> postroad::Result<()> {
    take_a_second().await;
    client.emit("out", &(n, context.attempt())).await.map(drop)
}

fn relaying() -> Router {
    Router::new().event("in", relay)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn settling_waits_for_a_chain_of_services_on_a_real_clock() {
    let pass = |to| {
        move |client: Client, Json(n): Json<u32>| async move {
            client.emit(to, &n).key("one").await.map(drop)
        }
    };
    for _ in 0..50 {
        let test = shop(Router::new().event("a", pass("b"))).await;
        test.start("mail", Router::new().event("b", pass("c"))).await;
        test.start("mail", Router::new().event("b", pass("c"))).await;
        for n in 0..20 {
            test.client().emit("a", &n).key("one").await.unwrap();
        }
        test.settled().await;
        assert!(test.emitted::<u32>("c").into_iter().eq(0..20));
    }
}

#[tokio::test(start_paused = true)]
async fn ten_attempts_pass_on_the_paused_clock() {
    let (test, start) = (shop(Router::new().event("in", fail)).await, Instant::now());
    test.client().emit("in", &7).await.unwrap();
    test.settled().await;

    let (payload, letter) = &test.dead_lettered::<u32>("shop")[0];
    assert_eq!((*payload, letter.attempts), (7, 10));
    assert!((240..=340).contains(&start.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
#[should_panic = "still unsettled"]
async fn settling_gives_up_on_endless_retries() {
    let test = shop(Router::new().event("in", fail.attempts(postroad::Attempts::Unlimited))).await;
    emit_and_settle(&test, &["in"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_stub_replaces_the_one_before() {
    let test = TestBroker::new().await;
    test.stub("bank", "charge", "paid").await;
    assert_eq!(test.client().to("bank").send::<String>("charge", &1).await.unwrap(), "paid");

    test.stub_error("bank", "charge", "DECLINED", "no funds").await;
    for n in [2, 3] {
        assert_eq!(
            test.client().send::<String>("charge", &n).await.unwrap_err().code(),
            "DECLINED"
        );
    }
    assert_eq!(test.called::<u32>("charge"), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_publish_stores_nothing_and_a_duplicate_comes_twice() {
    let test = shop(relaying()).await;
    test.fail_next_publishes(1);
    test.duplicate_next_events(1);

    assert_eq!(test.client().emit("in", &1).await.unwrap_err().code(), "PUBLISH_FAILED");
    test.client().emit("in", &2).await.unwrap();
    test.settled().await;

    assert_eq!(test.emitted::<u32>("in"), [2]);
    assert_eq!(test.emitted::<(u32, u32)>("out"), [(2, 1), (2, 1)]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_fails_emits_in_time_and_passes_those_that_outlast_it_in_order() {
    let test = shop(Router::new()).await;
    let (client, start) = (test.client(), Instant::now());
    test.begin_outage();
    assert_eq!(client.emit("in", &99).await.unwrap_err().code(), "PUBLISH_FAILED");
    assert_eq!(start.elapsed(), seconds(10));

    let emits = client.emit_all((0..50).map(|n| client.emit("in", &n)));
    let (confirmed, ()) = tokio::join!(emits, async {
        sleep(seconds(5)).await;
        test.end_outage();
    });

    assert_eq!(confirmed.unwrap().len(), 50);
    assert!(test.emitted::<u32>("in").into_iter().eq(0..50));
}

#[tokio::test(start_paused = true)]
async fn a_crashed_replicas_work_is_taken_over_in_order() {
    let test = TestBroker::new().await;
    let first = test.start("shop", relaying()).await;
    for n in 0..3 {
        test.client().emit("in", &n).key("one").await.unwrap();
    }
    sleep(seconds(3) / 2).await;

    first.crash();
    let second = test.start("shop", relaying()).await.client();
    test.settled().await;

    assert_eq!(test.emitted::<(u32, u32)>("out"), [(0, 1), (1, 1), (2, 1)]);
    assert_eq!(Outlet::of(&second).unwrap().identity().counters.get(Counter::Takeovers), 2);
    assert!(!first.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn an_event_stays_until_its_dead_letter_is_taken() {
    let test = shop(Router::new().event("in", fail.attempts(1))).await;
    test.refuse_dead_letters(true);
    assert!(timeout(seconds(60), emit_and_settle(&test, &["in"])).await.is_err());

    test.refuse_dead_letters(false);
    test.settled().await;
    assert_eq!(test.dead_letters("shop").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_service_goes_on_after_the_broker_loses_its_data() {
    let test = shop(relaying()).await;
    test.client().emit("in", &1).await.unwrap();
    test.lose_data();
    test.client().emit("in", &2).await.unwrap();
    test.settled().await;

    assert_eq!(test.emitted::<(u32, u32)>("out"), [(2, 1)]);
}
