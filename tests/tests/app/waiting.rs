//! Layers that make a message wait, which must not count as a failure.

use std::sync::Arc;

use futures::future::join_all;
use postroad::{
    AppBuilder, Client, Context, Handler, Inbound, Next, Router, batch, from_fn,
    testing::TestBroker, transport::StallKind,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};
use tower::{
    ServiceBuilder,
    limit::{ConcurrencyLimitLayer, GlobalConcurrencyLimitLayer, RateLimitLayer},
    load_shed::LoadShedLayer,
    timeout::TimeoutLayer,
};

use crate::support::*;

/// With one attempt, any wait that counts as a failure makes a dead letter.
async fn assert_no_dead_letter(routes: Router, describe: impl FnOnce(AppBuilder) -> AppBuilder) {
    let test = TestBroker::new().await;
    test.start_with("shop", |app| describe(app.attempts(1).routes(routes))).await;
    let start = Instant::now();
    emit_and_settle(&test, &["a"; 600]).await;
    assert_eq!(test.dead_letters("shop").len(), 0);
    assert!(start.elapsed() > seconds(100), "the limit had no effect");
}

fn slow() -> Router {
    Router::new().event("a", take_a_second)
}

fn five_a_second() -> RateLimitLayer {
    RateLimitLayer::new(5, seconds(1))
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_costs_no_attempt() {
    assert_no_dead_letter(slow(), |app| app.inbound_layer(five_a_second())).await;
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_costs_no_attempt() {
    assert_no_dead_letter(slow().layer(ConcurrencyLimitLayer::new(2)), |app| app).await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_longer_than_the_timeout_for_every_event_costs_none() {
    let test = shop(slow().layer(RateLimitLayer::new(1, seconds(600)))).await;
    emit_and_settle(&test, &["a"; 3]).await;
    assert_eq!(test.dead_letters("shop").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_limit_behind_a_buffer_costs_no_attempt() {
    let buffered = ServiceBuilder::new().buffer(1024).layer(five_a_second());
    assert_no_dead_letter(slow(), |app| app.inbound_layer(buffered)).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_ones_own_costs_no_attempt() {
    assert_no_dead_letter(limited_by_subject(slow(), 2, |_| 0), |app| app).await;
}

/// Puts the routes under two semaphores, of which `choose` picks one for each subject.
fn limited_by_subject(routes: Router, permits: usize, choose: fn(&str) -> usize) -> Router {
    let semaphores = [(); 2].map(|()| Arc::new(Semaphore::new(permits)));
    routes.layer(from_fn(move |message: Inbound, next: Next<Inbound>| {
        let permit = Arc::clone(&semaphores[choose(&message.envelope().subject)]).acquire_owned();
        async move {
            let _permit = permit.await?;
            next.run(message).await
        }
    }))
}

#[tokio::test(start_paused = true)]
async fn a_queue_for_each_tenant_costs_no_attempt() {
    let work = async |context: Context| {
        sleep(millis(if context.subject().as_str() == "a.big" { 1500 } else { 100 })).await;
    };
    let routes = Router::new().event("a.*", work.attempts(1).timeout(seconds(2)));
    let test = shop(limited_by_subject(routes, 1, |subject| (subject == "a.big").into())).await;
    for _ in 0..40 {
        test.client().emit("a.big", ()).await.unwrap();
    }
    for _ in 0..300 {
        sleep(millis(50)).await;
        test.client().emit("a.small", ()).await.unwrap();
    }
    test.settled().await;
    assert_eq!(test.dead_letters("shop").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_a_slower_handler_keeps_costs_no_attempt() {
    let routes = Router::new()
        .event("a.slow", hang.attempts(1).timeout(seconds(20)))
        .event("a.quick", nothing.attempts(1).timeout(seconds(2)));
    let test = shop(limited_by_subject(routes, 1, |_| 0)).await;
    emit_and_settle(&test, &["a.slow", "a.quick", "a.slow", "a.quick"]).await;
    let letters = test.dead_letters("shop");
    let subjects = Vec::from_iter(letters.iter().map(|letter| letter.envelope.subject.as_str()));
    assert_eq!(subjects, ["a.slow"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_layer_does_not_count_the_wait_for_a_layer_under_it() {
    let routes = slow().layer(TimeoutLayer::new(seconds(2))).layer(five_a_second());
    assert_no_dead_letter(routes, |app| app).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_a_batch_handler_costs_no_attempt() {
    let write = batch(async |_: Vec<Context>| {}, 64, millis(10)).timeout(seconds(1));
    assert_no_dead_letter(Router::new().event("a", write.layer(five_a_second())), |app| app).await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_what_a_handler_emits_costs_no_attempt() {
    let forward = async |client: Client| client.emit("b", ()).await.map(drop);
    let routes = Router::new().event("a", forward);
    assert_no_dead_letter(routes.clone(), |app| app.outbound_layer(five_a_second())).await;
    let buffered = ServiceBuilder::new().buffer(1024).layer(five_a_second());
    assert_no_dead_letter(routes, |app| app.outbound_layer(buffered)).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_passed_the_layers_counts_against_its_handlers_timeout() {
    let ask = async |client: Client| client.send::<()>("stuck", ()).await;
    let routes = Router::new().event("a", ask.attempts(1).timeout(seconds(2)));
    let (test, buffered) = (TestBroker::new().await, ServiceBuilder::new().buffer(8));
    let routes = routes.request("stuck", hang);
    test.start_with("shop", |app| app.outbound_layer(buffered).routes(routes)).await;
    test.client().emit("a", ()).await.unwrap();
    sleep(seconds(3)).await;
    assert_eq!(test.dead_letters("shop").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_has_waited_still_has_its_timeout() {
    let stuck = hang.attempts(1).layer(ConcurrencyLimitLayer::new(1));
    let (test, start) = (shop(Router::new().event("a", stuck)).await, Instant::now());
    emit_and_settle(&test, &["a"; 3]).await;
    assert_eq!((test.dead_letters("shop").len(), start.elapsed().as_secs()), (3, 90));
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_hangs_times_out() {
    let stuck = from_fn(|_: Inbound, _: Next<Inbound>| std::future::pending());
    let test = shop(Router::new().event("a", nothing.attempts(1).layer(stuck))).await;
    let start = Instant::now();
    emit_and_settle(&test, &["a"; 3]).await;
    assert_eq!((test.dead_letters("shop").len(), start.elapsed().as_secs()), (3, 31));
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_the_app_does_not_let_events_hold_up_calls() {
    let test = TestBroker::new().await;
    let routes = Router::new().event("a", hang).request("ask", nothing);
    let routes = routes.request("stuck", hang);
    test.start_with("shop", |app| app.inbound_layer(ConcurrencyLimitLayer::new(4)).routes(routes))
        .await;
    for _ in 0..10 {
        test.client().emit("a", ()).await.unwrap();
        tokio::spawn(test.client().send::<()>("stuck", ()).into_future());
    }
    sleep(seconds(1)).await;

    test.client().send::<()>("ask", ()).timeout(seconds(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn load_shedding_sheds_what_a_layer_under_it_has_no_room_for() {
    let limited = take_a_second.layer(LoadShedLayer::new()).layer(ConcurrencyLimitLayer::new(2));
    let client = shop(Router::new().request("ask", limited)).await;
    for _ in 0..2 {
        let calls = (0..10).map(|_| client.client().send::<()>("ask", ()).into_future());
        assert_eq!(join_all(calls).await.iter().filter(|reply| reply.is_ok()).count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_expires_while_it_waits_never_starts() {
    let notes = Notes::default();
    let limited = notes.handler("").layer(RateLimitLayer::new(1, seconds(5)));
    let test = shop(Router::new().request("ask", limited)).await;

    let call = |_| test.client().send::<()>("ask", ()).timeout(seconds(2)).into_future();
    join_all((0..4).map(call)).await;
    test.settled().await;

    assert_eq!(notes.take().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stop_gives_back_what_still_waits_for_a_layer() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    let limited = notes.handler("").layer(RateLimitLayer::new(1, seconds(2)));
    let old = test.start("shop", Router::new().event("a", limited)).await;
    for _ in 0..20 {
        test.client().emit("a", ()).await.unwrap();
    }
    sleep(seconds(1)).await;

    let start = Instant::now();
    old.stop().await.unwrap();
    assert_eq!((notes.take().len(), start.elapsed()), (1, seconds(0)));

    test.start("shop", Router::new().event("a", notes.handler(""))).await;
    test.settled().await;
    assert_eq!(notes.take().len(), 19);
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_is_never_ready_is_a_stall_and_a_slow_line_is_not() {
    for (limit, stalls) in [(0, &[StallKind::Layer][..]), (1, &[])] {
        let test = TestBroker::new().await;
        let shop = test.start("shop", slow().layer(ConcurrencyLimitLayer::new(limit))).await;
        for _ in 0..200 {
            test.client().emit("a", ()).await.unwrap();
        }
        sleep(seconds(100)).await;
        assert_eq!(Vec::from_iter(shop.health().stalls.iter().map(|stall| stall.kind)), stalls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_gives_back_a_call_that_waits_for_a_layer() {
    let test = TestBroker::new().await;
    let limited = nothing.layer(RateLimitLayer::new(1, seconds(60)));
    let old = test.start("shop", Router::new().request("ask", limited)).await;
    test.client().send::<()>("ask", ()).await.unwrap();
    let call = tokio::spawn(test.client().send::<()>("ask", ()).into_future());
    sleep(seconds(1)).await;
    test.start("shop", Router::new().request("ask", nothing)).await;

    old.stop().await.unwrap();

    call.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_that_gives_up_keeps_no_permit_of_a_shared_limit() {
    let test = TestBroker::new().await;
    let (limit, routes) = (GlobalConcurrencyLimitLayer::new(1), slow().request("ask", nothing));
    test.start_with("shop", |app| app.inbound_layer(limit).routes(routes)).await;
    test.client().emit("a", ()).await.unwrap();
    sleep(millis(10)).await;
    test.client().send::<()>("ask", ()).timeout(millis(200)).await.unwrap_err();
    sleep(seconds(5)).await;

    let start = Instant::now();
    emit_and_settle(&test, &["a"]).await;
    assert_eq!(start.elapsed().as_secs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_many_emits_at_once_or_on_those_of_a_batch_costs_no_attempt() {
    async fn forward(client: Client, count: usize) {
        join_all((0..count).map(|_| client.emit("b", ()).into_future())).await;
    }
    let each = async |client: Client| forward(client, 40).await;
    let all = async |client: Client, events: Vec<Context>| forward(client, events.len()).await;
    let all = batch(all, 64, millis(10)).timeout(seconds(2));
    let limit = |app: AppBuilder| app.outbound_layer(five_a_second());
    assert_no_dead_letter(Router::new().event("a", all), limit).await;
    let test = TestBroker::new().await;
    test.start_with("shop", |app| limit(app).routes(Router::new().event("a", each.attempts(1))))
        .await;
    emit_and_settle(&test, &["a"; 20]).await;
    assert_eq!(test.dead_letters("shop").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_emits_for_ever_under_a_limit_times_out_in_the_end() {
    async fn chatter(client: Client) {
        while client.emit("b", ()).await.is_ok() {}
    }
    let test = TestBroker::new().await;
    let routes = Router::new().event("a", chatter.attempts(1).timeout(seconds(1)));
    test.start_with("shop", |app| app.outbound_layer(five_a_second()).routes(routes)).await;
    emit_and_settle(&test, &["a"]).await;
    assert_eq!(test.dead_letters("shop").len(), 1);
}
