//! The circuit breaker, on a paused clock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use postroad::{
    App, BreakerSettings, BreakerState, Client, Envelope, Error, ErrorKind, HandlerError, Result,
    Router, async_trait,
    memory::MemoryBroker,
    transport::{
        Deliveries, Identity, MicroserviceTransport, Reply, Subscriptions, TransportHealth,
    },
};
use postroad_core::{Outlet, Staged};
use tokio::time::{Instant, sleep};

use crate::support::{millis, nothing, shop};

async fn emit(client: &Client) -> Result<(), ErrorKind> {
    client.emit("order.created", ()).await.map(drop).map_err(|error| error.kind())
}

async fn fail_writes(broker: &MemoryBroker, client: &Client, count: usize) {
    broker.fail_next_publishes(count);
    for _ in 0..count {
        assert_eq!(emit(client).await, Err(ErrorKind::PublishFailed));
    }
}

fn state(app: &App) -> BreakerState {
    app.metrics().circuit_breaker.state
}

#[tokio::test(start_paused = true)]
async fn opens_after_five_failed_writes_in_a_row_and_closes_with_no_traffic() {
    let broker = MemoryBroker::recording();
    let app = shop(&broker).start().await.unwrap();
    let client = app.client();

    fail_writes(&broker, &client, 4).await;
    assert_eq!(app.metrics().circuit_breaker.failures, 4);
    emit(&client).await.unwrap();
    fail_writes(&broker, &client, 4).await;
    assert!(app.health().is_ready());

    broker.fail_next_publishes(1);
    let call = || client.send::<()>("order.get", ());
    assert_eq!(call().await.unwrap_err().kind(), ErrorKind::PublishFailed);
    assert_eq!(emit(&client).await, Err(ErrorKind::CircuitOpen));
    assert_eq!(call().await.unwrap_err().kind(), ErrorKind::CircuitOpen);
    assert!(!app.health().is_ready());
    assert_eq!(broker.events().len(), 1);
    let metrics = app.metrics();
    let breaker = metrics.circuit_breaker;
    assert_eq!((breaker.state, breaker.trips, breaker.rejected), (BreakerState::Open, 1, 2));
    assert_eq!((metrics.emit.failed, metrics.rpc.called, metrics.rpc.failed), (9, 2, 2));

    sleep(millis(1100)).await;
    assert!(app.health().is_ready());
    emit(&client).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn counts_no_error_of_a_handler_a_slow_reply_or_a_bad_message() {
    let broker = MemoryBroker::new();
    let routes = Router::new()
        .request("own", || async { Err::<(), _>(HandlerError::new("PUBLISH_FAILED", "mine")) })
        .request("private", || async { Err::<(), _>(Error::new(ErrorKind::PublishFailed, "mine")) })
        .request("slow", || sleep(millis(5000)));
    let settings = BreakerSettings { threshold: 1, ..Default::default() };
    let app = shop(&broker).routes(routes).circuit_breaker(settings).max_message_size(1000);
    let app = app.start().await.unwrap();

    for subject in ["own", "private", "slow", "unserved"] {
        app.client().send::<()>(subject, ()).timeout(millis(100)).await.unwrap_err();
    }
    app.client().emit("large", &"x".repeat(2000)).await.unwrap_err();
    assert_eq!(app.metrics().circuit_breaker, Default::default());
}

#[tokio::test(start_paused = true)]
async fn replies_dead_letters_the_outbox_and_other_transports_pass_an_open_breaker() {
    let broker = MemoryBroker::recording();
    let routes = Router::new()
        .request("ping", nothing)
        .event("bad", || async { Err::<(), _>(HandlerError::new("BAD", "no").permanent()) });
    let settings = BreakerSettings { threshold: 1, probe_interval: Duration::MAX };
    let app = shop(&broker).named_transport("other", MemoryBroker::new().transport());
    let app = app.routes(routes).circuit_breaker(settings).start().await.unwrap();
    let peer = App::builder("peer").transport(broker.transport()).start().await.unwrap();
    let client = app.client();
    fail_writes(&broker, &client, 1).await;

    peer.client().send::<()>("ping", ()).await.unwrap();
    peer.client().emit("bad", ()).await.unwrap();
    let staged = Staged::new(client.emit("order.stored", ())).await.unwrap();
    Outlet::of(&client).unwrap().emit(staged.envelope).await.unwrap();
    emit(&client.transport("other")).await.unwrap();
    sleep(millis(100)).await;
    assert_eq!(broker.dead_letters("shop").len(), 1);
    assert_eq!(broker.events().len(), 2);
    assert_eq!(emit(&client).await, Err(ErrorKind::CircuitOpen));

    app.shutdown().await.unwrap();
    assert_eq!(emit(&client).await, Err(ErrorKind::Shutdown));
}

#[tokio::test(start_paused = true)]
async fn can_be_removed_but_not_set_to_zero() {
    let broker = MemoryBroker::new();
    let app = shop(&broker).circuit_breaker(None).start().await.unwrap();
    fail_writes(&broker, &app.client(), 20).await;
    assert!(app.health().is_ready());

    let settings = BreakerSettings { threshold: 0, ..Default::default() };
    let error = shop(&broker).circuit_breaker(settings).start().await.unwrap_err();
    assert!(error.message().contains("threshold"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_outage_gives_bounded_errors_and_traffic_within_two_seconds_of_its_end() {
    let broker = MemoryBroker::new();
    let app = shop(&broker).start().await.unwrap();
    let client = app.client();

    broker.begin_outage();
    let began = Instant::now();
    let results = join_all((0..10).map(async |nth| {
        sleep(millis(10 * nth)).await;
        emit(&client).await
    }));
    assert_eq!(results.await, [Err(ErrorKind::PublishFailed); 10]);
    assert!(began.elapsed() < millis(10_200));
    sleep(millis(10_000)).await;
    assert_eq!(emit(&client).await, Err(ErrorKind::CircuitOpen));
    assert!(!app.health().is_ready());

    broker.end_outage();
    sleep(millis(2000)).await;
    assert!(app.health().is_ready());
    emit(&client).await.unwrap();
}

/// Fails every write and probe with clones of `failure`, if it has one. A probe takes 3 s.
#[derive(Clone, Default)]
struct Scripted {
    failure: Arc<Mutex<Option<Error>>>,
    probes: Arc<AtomicUsize>,
}

impl Scripted {
    fn fail_anew(&self) {
        *self.failure.lock() = Some(Error::new(ErrorKind::PublishFailed, "the broker is away"));
    }

    fn outcome(&self) -> Result<()> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }
}

#[async_trait]
impl MicroserviceTransport for Scripted {
    fn name(&self) -> &'static str {
        "scripted"
    }

    async fn init(&self, _: &Identity) -> Result<()> {
        Ok(())
    }

    async fn listen(&self, _: Subscriptions) -> Result<Deliveries> {
        Err(Error::new(ErrorKind::Unsupported, "it only sends"))
    }

    async fn send(&self, _: Envelope) -> Reply {
        self.outcome().map(|()| Default::default())
    }

    async fn emit(&self, _: Envelope) -> Result<()> {
        self.outcome()
    }

    async fn destroy(&self) -> Result<()> {
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        TransportHealth::default()
    }

    async fn probe(&self) -> Result<()> {
        self.probes.fetch_add(1, SeqCst);
        sleep(millis(3000)).await;
        self.outcome()
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_write_counts_once_and_half_open_has_one_trial() {
    let transport = Scripted::default();
    let app = App::builder("shop").transport(transport.clone()).start().await.unwrap();
    let client = app.client();
    for writes in 1..=4 {
        transport.fail_anew();
        for _ in 0..32 {
            assert_eq!(emit(&client).await, Err(ErrorKind::PublishFailed));
        }
        assert_eq!(app.metrics().circuit_breaker.failures, writes);
    }
    transport.fail_anew();
    assert_eq!(emit(&client).await, Err(ErrorKind::PublishFailed));

    sleep(millis(3500)).await;
    assert_eq!((state(&app), transport.probes.load(SeqCst)), (BreakerState::HalfOpen, 1));
    assert_eq!(emit(&client).await, Err(ErrorKind::CircuitOpen));
    sleep(millis(1000)).await;
    assert_eq!(state(&app), BreakerState::Open);

    *transport.failure.lock() = None;
    sleep(millis(60_000)).await;
    assert_eq!((state(&app), transport.probes.load(SeqCst)), (BreakerState::Closed, 2));
    assert_eq!(app.metrics().circuit_breaker.trips, 1);
}
