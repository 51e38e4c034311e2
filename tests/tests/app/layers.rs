//! Tower's layers and `from_fn`, in both directions.

use postroad::{
    Bytes, Context, ErrorKind, FromFn, Handler, HandlerError, Inbound, Json, Next, Outbound,
    RouteKind, Router, from_fn, testing::TestBroker,
};
use tokio::time::Instant;
use tower::{
    limit::{ConcurrencyLimitLayer, RateLimitLayer},
    timeout::TimeoutLayer,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn layers_run_from_the_app_inwards_in_the_order_added() {
    let (notes, test) = (Notes::default(), TestBroker::new().await);
    macro_rules! noting {
        ($message:ty, $label:literal) => {{
            let notes = notes.clone();
            from_fn(move |message: $message, next: Next<$message>| {
                notes.add($label);
                next.run(message)
            })
        }};
    }
    let handler = notes.handler("run").layer(noting!(Inbound, "7")).layer(noting!(Inbound, "8"));
    let inner = Router::new().layer(noting!(Inbound, "6")).request("ask", handler);
    let beside = Router::new().request("other", nothing).layer(noting!(Inbound, "never"));
    let routes = Router::new().nest("a", inner).merge(beside).layer(noting!(Inbound, "5"));
    let shop = test.start_with("shop", |app| {
        app.inbound_layer(noting!(Inbound, "3"))
            .outbound_layer(noting!(Outbound, "1"))
            .routes(routes)
            .inbound_layer(noting!(Inbound, "4"))
            .outbound_layer(noting!(Outbound, "2"))
    });

    shop.await.client().send::<()>("a.ask", ()).await.unwrap();

    assert_eq!(notes.take(), ["1", "2", "3", "4", "5", "6", "7", "8", "run a.ask"]);
}

#[tokio::test(start_paused = true)]
async fn a_layer_adds_a_header_and_another_refuses_without_it() {
    async fn require(message: Inbound, next: Next<Inbound>) -> Result<Bytes, HandlerError> {
        match message.envelope().headers.get("tenant") {
            Some(_) => next.run(message).await,
            None => Err(HandlerError::new("FORBIDDEN", "no tenant")),
        }
    }
    let add = from_fn(|mut message: Outbound, next: Next<Outbound>| {
        message.envelope_mut().headers.insert("tenant", "acme");
        next.run(message)
    });
    let tenant =
        |context: Context| async move { Json(context.headers().get("tenant") == Some("acme")) };
    // The refusal has to come back whole through a layer that boxes errors.
    let routes = Router::new().layer(TimeoutLayer::new(seconds(1))).layer(from_fn(require));
    let test = shop(routes.request("ask", tenant)).await;
    let gateway = test.start_with("gateway", |app| app.outbound_layer(add)).await;

    assert!(gateway.client().send::<bool>("ask", ()).await.unwrap());
    assert_eq!(test.client().send::<bool>("ask", ()).await.unwrap_err().code(), "FORBIDDEN");
}

#[tokio::test(start_paused = true)]
async fn a_function_returns_a_layer_that_tells_calls_from_events() {
    fn closed_to_calls() -> FromFn<Inbound> {
        from_fn(|message: Inbound, next: Next<Inbound>| async move {
            match message.route().kind {
                RouteKind::Event => next.run(message).await,
                RouteKind::Request => Err(HandlerError::new("CLOSED", "come back later")),
            }
        })
    }
    let notes = Notes::default();
    let routes = Router::new().event("a", notes.handler("event")).request("a", nothing);
    let test = shop(routes.layer(closed_to_calls())).await;

    assert_eq!(test.client().send::<()>("a", ()).await.unwrap_err().code(), "CLOSED");
    emit_and_settle(&test, &["a"]).await;
    assert_eq!(notes.take(), ["event a"]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_layer_costs_one_attempt_each_time() {
    let test = TestBroker::new().await;
    let routes = Router::new().event("a", hang.attempts(3));
    test.start_with("shop", |app| app.inbound_layer(TimeoutLayer::new(seconds(1))).routes(routes))
        .await;

    emit_and_settle(&test, &["a"]).await;

    let letter = &test.dead_letters("shop")[0];
    assert_eq!((letter.attempts, letter.error.as_str()), (3, "request timed out"));
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_holds_across_messages() {
    let limited = take_a_second.layer(ConcurrencyLimitLayer::new(4));
    let (test, start) = (shop(Router::new().event("a", limited)).await, Instant::now());

    emit_and_settle(&test, &["a"; 40]).await;

    assert_eq!((start.elapsed().as_secs(), test.dead_letters("shop").len()), (10, 0));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_that_is_not_clone_fits_both_directions() {
    let (notes, ten_a_second) = (Notes::default(), || RateLimitLayer::new(10, seconds(1)));
    let test = shop(Router::new().event("a", notes.handler("").layer(ten_a_second()))).await;
    let start = Instant::now();
    emit_and_settle(&test, &["a"; 50]).await;
    assert_eq!((start.elapsed().as_secs(), notes.take().len()), (4, 50));

    let sender = test.start_with("sender", |app| app.outbound_layer(ten_a_second())).await.client();
    sender.emit_all((0..50).map(|n| sender.emit("b", &n))).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 8);
    assert!(test.emitted::<u32>("b").into_iter().eq(0..50));
}

#[tokio::test(start_paused = true)]
async fn an_outbound_tower_layer_keeps_error_kinds_and_order() {
    let test = TestBroker::new().await;
    let sender = test.start_with("sender", |app| {
        app.outbound_layer(TimeoutLayer::new(seconds(1)))
            .outbound_layer(ConcurrencyLimitLayer::new(2))
    });
    let client = sender.await.client();

    client.emit_all((0..1000).map(|n| client.emit("a", &n))).await.unwrap();
    assert!(test.emitted::<u32>("a").into_iter().eq(0..1000));
    assert_eq!(client.send::<()>("ask", ()).await.unwrap_err().kind(), ErrorKind::NotFound);

    test.begin_outage();
    assert_eq!(client.emit("a", ()).await.unwrap_err().kind(), ErrorKind::PublishFailed);
}

#[tokio::test(start_paused = true)]
async fn the_call_timeout_covers_time_spent_in_outbound_layers() {
    let test = shop(Router::new().request("ask", nothing)).await;
    let once_a_minute = RateLimitLayer::new(1, seconds(60));
    let client = test.start_with("caller", |app| app.outbound_layer(once_a_minute)).await.client();
    client.send::<()>("ask", ()).await.unwrap();
    let start = Instant::now();

    let error = client.send::<()>("ask", ()).timeout(seconds(2)).await.unwrap_err();

    assert_eq!((error.kind(), start.elapsed().as_secs()), (ErrorKind::Timeout, 2));
}
