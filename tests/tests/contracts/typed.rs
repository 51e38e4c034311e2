//! Emitting, calling and routing by type.

use std::time::Duration;

use postroad::{
    Client, Context, ErrorKind, Handler, HandlerError, Json, MessageId, Router, State, Subject,
    batch, testing::TestBroker,
};
use postroad_core::Staged;

use crate::{
    broker::{Broker, Log},
    shop::{GetQuote, OrderPlaced, Ping, Quote},
};

const ORDER: OrderPlaced = OrderPlaced { id: 7, note: None };

type Seen = Log<(Context, OrderPlaced)>;

async fn record(State(seen): State<Seen>, context: Context, Json(order): Json<OrderPlaced>) {
    seen.add([(context, order)]);
}

async fn quote(Json(ask): Json<GetQuote>) -> Result<Json<Quote>, HandlerError> {
    match ask.items {
        0 => Err(HandlerError::new("EMPTY", "nothing to price")),
        items => Ok(Json(Quote { cents: items * 250 })),
    }
}

on_memory_and_redis!(contracts_take_no_prefix_on_either_side);

async fn contracts_take_no_prefix_on_either_side(broker: Broker) {
    let seen = Seen::new();
    let routes = Router::new().on(record).answer(quote).answer(|_: Json<Ping>| async {});
    let routes = Router::new().nest("inner", routes).with_state(seen.clone());
    let app = broker.app("shop").routes(routes).start().await.unwrap();
    let client = app.client().scoped("other");

    assert_eq!(client.call(&GetQuote { items: 2 }).await.unwrap(), Quote { cents: 500 });
    assert_eq!(client.call(&GetQuote { items: 0 }).await.unwrap_err().code(), "EMPTY");
    client.call(&Ping).await.unwrap();
    client.publish(&ORDER).await.unwrap();
    let (context, order) = &seen.wait_for(1).await[0];
    assert_eq!(
        (context.subject().as_str(), context.key(), order),
        ("order.placed", Some("7"), &ORDER)
    );
    app.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn types_and_strings_reach_each_other() {
    let (by_type, by_string) = (Seen::new(), Seen::new());
    let app = Broker::memory()
        .app("shop")
        .routes(Router::new().on(record).request("price.quote", quote).with_state(by_type.clone()))
        .routes(Router::new().event("order.*", record).with_state(by_string.clone()));
    let app = app.start().await.unwrap();
    app.client().emit("order.placed", &ORDER).await.unwrap();
    app.client().publish(&ORDER).await.unwrap();
    assert_eq!((by_type.wait_for(2).await.len(), by_string.wait_for(2).await.len()), (2, 2));
    assert_eq!(app.client().call(&GetQuote { items: 1 }).await.unwrap().cents, 250);
}

#[tokio::test(start_paused = true)]
async fn every_option_works_by_type() {
    let seen = Seen::new();
    let never = |_: Json<Ping>| std::future::pending::<()>();
    let routes = Router::new().on(record.named("audit").attempts(2)).answer(never);
    let app = Broker::memory().app("shop").routes(routes.with_state(seen.clone()));
    let app = app.start().await.unwrap();
    let client = app.client().to("shop").transport("default");

    let id: MessageId = Staged::new(client.emit("other", ())).await.unwrap().envelope.id;
    client.publish(&ORDER).key("mine").id(id.clone()).header("tenant", "a").await.unwrap();
    let (context, _) = &seen.wait_for(1).await[0];
    assert_eq!((context.key(), context.id(), context.handler()), (Some("mine"), &id, "audit"));
    assert_eq!(context.headers().iter().filter(|(name, _)| *name == "tenant").count(), 1);

    let staged = Staged::new(client.publish(&ORDER)).await.unwrap().envelope;
    assert_eq!((staged.subject.as_str(), staged.key), ("order.placed", Some("7".into())));
    assert_eq!(staged.target.as_deref(), Some("shop"));

    let started = tokio::time::Instant::now();
    let late = client.call(&Ping).timeout(Duration::from_secs(1)).await.unwrap_err();
    assert_eq!((late.kind(), started.elapsed().as_secs()), (ErrorKind::Timeout, 1));
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_routed_by_type() {
    async fn record_all(State(seen): State<Seen>, orders: Vec<(Context, Json<OrderPlaced>)>) {
        seen.add(orders.into_iter().map(|(context, Json(order))| (context, order)));
    }
    let seen = Seen::new();
    let routes = Router::new().on(batch(record_all, 10, Duration::from_millis(50)).attempts(1));
    let app = Broker::memory().app("shop").routes(routes.with_state(seen.clone()));
    let app = app.start().await.unwrap();
    app.client().publish(&ORDER).await.unwrap();
    let (context, order) = &seen.wait_for(1).await[0];
    assert_eq!((context.handler(), order), ("record_all", &ORDER));
}

#[tokio::test(start_paused = true)]
async fn a_test_stubs_and_reads_by_type() {
    async fn place(client: Client, _: Json<Ping>) -> postroad::Result<()> {
        let quote = client.call(&GetQuote { items: 3 }).await?;
        client.emit("order.other", "no contract").await?;
        client.publish(&OrderPlaced { id: quote.cents, note: None }).await.map(drop)
    }
    let test = TestBroker::new().await;
    test.stub_request::<GetQuote>("pricing", Quote { cents: 7 }).await;
    test.start("shop", Router::new().answer(place)).await;

    test.client().call(&Ping).await.unwrap();

    assert_eq!(test.published::<OrderPlaced>(), [ORDER]);
    assert!(matches!(test.requested::<GetQuote>()[..], [GetQuote { items: 3 }]));
}

/// The check that constants share works on bytes, so it is held against the standard library's.
#[test]
fn a_subject_refuses_exactly_white_space_controls_and_stars() {
    for c in char::MIN..=char::MAX {
        let is_banned = c.is_whitespace() || c.is_control() || c == '*';
        assert_eq!(Subject::new(&format!("a{c}b")).is_err(), is_banned, "{c:?}");
    }
}
