//! Hooks, health and the order of a stop.

use postroad::{
    App, Client, Component, HandlerError, Lifecycle, Router, async_trait, memory::MemoryBroker,
    testing::TestBroker,
};
use postroad_core::Outlet;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Stands where an outbox's relay does.
struct Relay(std::sync::OnceLock<Client>);

#[async_trait]
impl Component for Relay {
    async fn start(&self, client: &Client) -> postroad::Result<()> {
        self.0.get_or_init(|| client.clone()).emit("step", "relay starts").await.map(drop)
    }

    async fn stop(&self) {
        self.0.get().unwrap().emit("step", "relay flushes").await.unwrap();
    }
}

async fn step(client: Client, name: &str) -> Result<(), HandlerError> {
    sleep(seconds(1)).await;
    client.emit("step", name).await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_start_and_a_stop_take_their_steps_in_order() {
    async fn work(client: Client) -> Result<(), HandlerError> {
        client.emit("step", "handler starts").await?;
        sleep(seconds(2)).await;
        client.send::<()>("ask", ()).await?;
        step(client, "handler ends").await
    }
    let test = shop(Router::new().request("ask", nothing).request("hang", hang)).await;
    test.client().emit("work", ()).await.unwrap();
    let worker = test.start_with("worker", |app| {
        app.on_stop(|client| step(client, "stop hook 1"))
            .on_start(|client| step(client, "start hook 1"))
            .routes(Router::new().event("work", work))
            .on_start(|client| step(client, "start hook 2"))
            .on_stop(|client| step(client, "stop hook 2"))
            .component(Relay(Default::default()))
    });
    let worker = worker.await;
    assert!(worker.health().is_ready());
    sleep(seconds(1)).await;

    let waiting_call = async {
        let error = worker.client().send::<()>("hang", ()).await.unwrap_err();
        test.client().emit("step", error.code()).await.unwrap();
    };
    let meanwhile = async {
        assert_eq!(worker.health().lifecycle, Lifecycle::Stopping);
        assert!(!worker.health().is_ready());
        tokio::task::yield_now().await;
        test.client().emit("work", ()).await.unwrap();
    };
    let (stopped, (), ()) = tokio::join!(biased; worker.stop(), waiting_call, meanwhile);

    stopped.unwrap();
    assert_eq!(
        test.emitted::<String>("step").join(", "),
        "relay starts, start hook 1, start hook 2, handler starts, handler ends, stop hook 1, \
         stop hook 2, relay flushes, SHUTDOWN"
    );
    assert_eq!(worker.health().lifecycle, Lifecycle::Stopped);
    assert_eq!(worker.client().emit("a", ()).await.unwrap_err().code(), "SHUTDOWN");
}

#[tokio::test(start_paused = true)]
async fn what_a_drain_cuts_off_moves_on_at_no_attempts_cost() {
    let test = TestBroker::new().await;
    let old = test.start("shop", Router::new().event("a", hang).request("ask", hang)).await;
    test.client().emit("a", ()).await.unwrap();
    let call = tokio::spawn(test.client().send::<()>("ask", ()).into_future());
    sleep(seconds(1)).await;
    let report = |context: postroad::Context, client: Client| async move {
        client.emit("attempt", &context.attempt()).await.map(drop)
    };
    test.start("shop", Router::new().event("a", report)).await;
    let start = Instant::now();

    old.stop().await.unwrap();
    test.settled().await;

    assert_eq!((start.elapsed(), test.emitted::<u32>("attempt")), (seconds(10), vec![1]));
    assert_eq!(call.await.unwrap().unwrap_err().code(), "SHUTDOWN");
}

#[tokio::test(start_paused = true)]
async fn a_failed_start_hook_fails_the_start_and_closes_the_transport() {
    let (broker, notes) = (MemoryBroker::new(), Notes::default());
    let (transport, stop_notes) = (broker.transport(), notes.clone());
    let app = App::builder("shop").transport(transport.clone());
    let app = app.on_start(|_| async { Err("no database".into()) }).on_stop(|_| async move {
        stop_notes.add("stop hook");
        Ok(())
    });

    let error = app.start().await.unwrap_err();

    assert_eq!(error.message(), "a start hook failed: no database");
    assert!(notes.take().is_empty());
    assert!(!postroad::transport::MicroserviceTransport::health(&transport).is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_stop_goes_on_past_a_hook_that_hangs() {
    let test = TestBroker::new().await;
    let shop = test.start_with("shop", |app| {
        app.on_stop(|_| std::future::pending()).on_stop(|client| step(client, "second"))
    });

    let error = shop.await.stop().await.unwrap_err();

    assert_eq!(error.message(), "a stop hook failed: it timed out after 30s");
    assert_eq!(test.emitted::<String>("step"), ["second"]);
}

#[tokio::test(start_paused = true)]
async fn an_app_that_only_sends_creates_no_group_and_its_client_outlives_it() {
    let broker = MemoryBroker::new();
    let client = App::builder("cron").transport(broker.transport()).start().await.unwrap().client();
    sleep(seconds(60)).await;

    client.emit("tick", ()).await.unwrap();

    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    assert_eq!(operations.status(None).await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_app_stops_cleanly_in_the_background() {
    let test = TestBroker::new().await;
    let app = App::builder("shop").transport(test.transport());
    let monitor = app.on_stop(|client| step(client, "stop")).start().await.unwrap().monitor();

    sleep(seconds(2)).await;

    assert_eq!(monitor.health().lifecycle, Lifecycle::Stopped);
    assert_eq!(test.emitted::<String>("step"), ["stop"]);
}

#[tokio::test(start_paused = true)]
async fn health_names_the_transport_that_is_down() {
    let (test, audit) = (TestBroker::new().await, MemoryBroker::new());
    let shop = test.start_with("shop", |app| app.named_transport("audit", audit.transport())).await;

    audit.begin_outage();
    let health = shop.health();
    assert!(!health.is_ready() && health.transports["default"].is_ready());
    assert_eq!(health.transports["audit"].problem.as_deref(), Some("the broker is down"));

    audit.end_outage();
    assert!(shop.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_stop_goes_on_when_its_future_is_dropped() {
    let test = TestBroker::new().await;
    let work = async |client: Client| step(client, "handler ends").await;
    let app = App::builder("shop").transport(test.transport());
    let app = app.routes(Router::new().event("work", work));
    let app = app.on_stop(|client| step(client, "stop hook")).start().await.unwrap();
    let monitor = app.monitor();
    test.client().emit("work", ()).await.unwrap();
    sleep(millis(100)).await;

    tokio::time::timeout(millis(100), app.shutdown()).await.unwrap_err();
    sleep(seconds(5)).await;

    assert_eq!(test.emitted::<String>("step"), ["handler ends", "stop hook"]);
    assert_eq!(monitor.health().lifecycle, Lifecycle::Stopped);
}

#[tokio::test(start_paused = true)]
async fn a_start_that_is_dropped_stops_what_it_had_started() {
    let test = TestBroker::new().await;
    let app = App::builder("shop").transport(test.transport()).component(Relay(Default::default()));

    let start = app.on_start(|_| std::future::pending()).start();
    tokio::time::timeout(seconds(1), start).await.unwrap_err();
    sleep(seconds(1)).await;

    assert_eq!(test.emitted::<String>("step"), ["relay starts", "relay flushes"]);
}
