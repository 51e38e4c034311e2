//! What health and the metrics say of a task that has died, and of work that cannot go on.

use std::future::pending;

use postroad::{
    App, Envelope, ErrorKind, Handler, Lifecycle, Result, Router, async_trait,
    memory::{MemoryBroker, MemoryTransport},
    transport::{
        Deliveries, Identity, MicroserviceTransport, Reply, Subscriptions, TransportHealth, Vitals,
    },
};
use postroad_testbed::eventually;
use serde_json::json;

use crate::support::{ANY_PORT, get_json, shop};

#[derive(Clone, Copy)]
enum Bug {
    /// In its code that the engine's dispatcher calls.
    OnTheDispatcher,
    InASupervisedTask,
    /// In a task that has only a `Vital`.
    InALoop,
}

/// A transport that panics.
struct Buggy(MemoryTransport, Bug, Vitals);

fn blow_up() -> ! {
    std::panic::resume_unwind(Box::new("a bug"))
}

#[async_trait]
impl MicroserviceTransport for Buggy {
    fn name(&self) -> &'static str {
        "buggy"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let vital = self.2.register("the reader");
        match self.1 {
            Bug::OnTheDispatcher => {}
            Bug::InASupervisedTask => {
                tokio::spawn(identity.supervisor.watch("the reader", async { blow_up() }));
            }
            Bug::InALoop => {
                tokio::spawn(async move {
                    let _vital = vital;
                    blow_up()
                });
            }
        }
        self.0.init(identity).await
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let deliveries = self.0.listen(wanted).await?;
        Ok(match self.1 {
            Bug::OnTheDispatcher => deliveries.map(|_| blow_up()),
            _ => deliveries,
        })
    }

    async fn send(&self, request: Envelope) -> Reply {
        self.0.send(request).await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        self.0.emit(event).await
    }

    async fn destroy(&self) -> Result<()> {
        self.0.destroy().await
    }

    fn health(&self) -> TransportHealth {
        self.2.health()
    }
}

async fn start_buggy(broker: &MemoryBroker, bug: Bug) -> App {
    let transport = Buggy(broker.transport(), bug, Vitals::default());
    let app = App::builder("shop").transport(transport).health_server(ANY_PORT);
    app.routes(Router::new().event("work", pending::<()>)).start().await.unwrap()
}

#[tokio::test]
async fn a_dead_task_fails_liveness_and_ends_the_run_with_its_error() {
    for bug in [Bug::OnTheDispatcher, Bug::InASupervisedTask, Bug::InALoop] {
        let broker = MemoryBroker::new();
        let sender = shop(&broker).start().await.unwrap();
        sender.client().emit("work", ()).await.unwrap();
        let app = start_buggy(&broker, bug).await;
        eventually("the app is not live", || !app.health().is_live()).await;

        for path in ["/healthz/live", "/healthz/ready"] {
            let (status, body) = get_json(app.health_address().unwrap(), path).await;
            assert_eq!((status, &body["status"]), (503, &json!("failed")));
            assert!(body["error"].as_str().unwrap().contains("panicked"), "{body}");
        }
        assert_eq!(app.run_until(pending()).await.unwrap_err().kind(), ErrorKind::Internal);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_with_a_dead_task_gives_its_work_to_another() {
    for bug in [Bug::OnTheDispatcher, Bug::InASupervisedTask, Bug::InALoop] {
        let broker = MemoryBroker::recording();
        let sender = shop(&broker).start().await.unwrap();
        sender.client().emit("work", ()).key("one").await.unwrap();
        let transport = Buggy(broker.transport(), bug, Vitals::default());
        let app = App::builder("shop").transport(transport);
        let app = app.routes(Router::new().event("work", pending::<()>)).start().await.unwrap();
        let monitor = app.monitor();

        let error = app.run_until(pending()).await.unwrap_err();

        assert_eq!(
            (error.kind(), monitor.health().lifecycle),
            (ErrorKind::Internal, Lifecycle::Stopped)
        );
        let sibling = shop(&broker).routes(Router::new().event("work", async || {}));
        let sibling = sibling.start().await.unwrap();
        broker.settled().await;
        assert_eq!(sibling.metrics().events.handled, 1);
    }
}

#[tokio::test]
async fn a_replica_with_a_dead_task_stops_unasked() {
    let app = start_buggy(&MemoryBroker::new(), Bug::InASupervisedTask).await;
    eventually("it has stopped", || app.health().lifecycle == Lifecycle::Stopped).await;
    assert_eq!(app.shutdown().await.unwrap_err().message(), "the reader panicked: a bug");
}

#[tokio::test]
async fn a_refused_dead_letter_is_named_and_leaves_the_app_ready() {
    let broker = MemoryBroker::new();
    broker.refuse_dead_letters(true);
    let fail = async || Err::<(), _>("no");
    let app = shop(&broker).health_server(ANY_PORT);
    let app = app.routes(Router::new().event("work", fail.attempts(1))).start().await.unwrap();
    let gauge = r#"postroad_stalled{service="shop",transport="default",kind="dead_letter"}"#;
    for _ in 0..2 {
        app.client().emit("work", ()).await.unwrap();
    }
    let is_counted = |count| app.monitor().prometheus().contains(&format!("{gauge} {count}"));
    eventually("the metrics count both", || is_counted(2)).await;

    let (status, body) = get_json(app.health_address().unwrap(), "/healthz/ready").await;
    assert_eq!((status, &body["stalls"][0]["kind"]), (200, &json!("dead_letter")));
    assert!(app.health().stalls[0].detail.contains("the broker refuses dead letters"));
    let (admin, since) = (postroad::Admin::new(&app.client()), app.health().stalls[0].since);
    postroad_testbed::eventually_async("the status names it", async || {
        admin.service("shop").await.unwrap().stalls.iter().any(|stall| stall.since == since)
    })
    .await;

    broker.refuse_dead_letters(false);
    eventually("the stall ends", || is_counted(0) && app.health().stalls.is_empty()).await;
}
