#![doc = include_str!("../docs/testing.md")]

use std::{any::type_name, collections::HashMap, ops::Deref, sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::transport::DeadLetter;
use postroad_memory::{MemoryBroker, MemoryTransport};
use serde::de::DeserializeOwned;

use crate::{
    App, AppBuilder, Bytes, Client, Envelope, Event, FromPayload, HandlerError, Health,
    IntoPayload, Json, Pattern, Request, Result, Router,
};

/// Far longer than the default attempts take, and soon reached on a paused clock.
const SETTLE_LIMIT: Duration = Duration::from_secs(3600);

/// A private in-memory broker, and the services of one test. They stop when it is dropped.
///
/// It dereferences to its [`MemoryBroker`], which injects faults. Its methods panic where a test
/// could only unwrap.
#[derive(Debug)]
pub struct TestBroker {
    broker: MemoryBroker,
    own: App,
    replicas: Mutex<Vec<Replica>>,
    /// By service and subject.
    stubs: Mutex<HashMap<(String, String), Replica>>,
}

impl TestBroker {
    /// An empty broker that shares nothing with other tests.
    pub async fn new() -> Self {
        let broker = MemoryBroker::recording();
        let own = started("test", App::builder("test").transport(broker.transport())).await;
        Self { broker, own, replicas: Mutex::default(), stubs: Mutex::default() }
    }

    /// A client that emits and calls as the service `test`.
    pub fn client(&self) -> Client {
        self.own.client()
    }

    /// Starts a replica of `service` with default settings.
    pub async fn start(&self, service: &str, routes: Router) -> Replica {
        self.start_with(service, |app| app.routes(routes)).await
    }

    /// Starts a replica of `service` that `describe` gives its routes, layers, hooks and settings.
    pub async fn start_with(
        &self,
        service: &str,
        describe: impl FnOnce(AppBuilder) -> AppBuilder,
    ) -> Replica {
        let transport = self.broker.transport();
        let app = describe(App::builder(service).transport(transport.clone()));
        let app = started(service, app).await;
        let (client, monitor) = (app.client(), app.monitor());
        let replica = Replica { app: Arc::new(Mutex::new(Some(app))), transport, client, monitor };
        self.replicas.lock().push(replica.clone());
        replica
    }

    /// Makes `service` answer every call to `subject` with `reply`, in place of an earlier stub.
    pub async fn stub(&self, service: &str, subject: &str, reply: impl IntoPayload) {
        let reply = reply.into_payload();
        let reply = reply.unwrap_or_else(|why| panic!("the stub's reply does not encode: {why}"));
        let answer = move || async move { reply };
        self.replace_stub(service, subject, Router::new().request(subject, answer)).await;
    }

    /// Like [`stub`](Self::stub), with the subject and reply that the contract `R` declares.
    pub async fn stub_request<R: Request>(&self, service: &str, reply: R::Reply) {
        self.stub(service, &R::SUBJECT, Json(reply)).await;
    }

    /// Makes `service` answer every call to `subject` with an error of its own.
    pub async fn stub_error(&self, service: &str, subject: &str, code: &str, message: &str) {
        let (code, message) = (code.to_owned(), message.to_owned());
        let refuse = move || async move { Err::<Bytes, _>(HandlerError::new(code, message)) };
        self.replace_stub(service, subject, Router::new().request(subject, refuse)).await;
    }

    async fn replace_stub(&self, service: &str, subject: &str, routes: Router) {
        let stub = self.start(service, routes).await;
        let earlier = self.stubs.lock().insert((service.into(), subject.into()), stub);
        if let Some(earlier) = earlier {
            earlier.stop().await.unwrap_or_else(|why| panic!("a stub did not stop: {why}"));
        }
    }

    /// Waits until every event and call that a running service can take is finished with, retries
    /// and what their handlers emit included.
    ///
    /// # Panics
    /// After an hour on tokio's clock.
    pub async fn settled(&self) {
        assert!(
            tokio::time::timeout(SETTLE_LIMIT, self.broker.settled()).await.is_ok(),
            "messages were still unsettled after an hour: does a handler fail with unlimited \
             attempts, or is an injected fault still in force?"
        );
    }

    /// The JSON payloads of the confirmed events that match `pattern`, in order.
    #[track_caller]
    pub fn emitted<T: DeserializeOwned>(&self, pattern: &str) -> Vec<T> {
        decode_matching(&self.broker.events(), pattern)
    }

    /// The JSON payloads of the calls whose subjects match `pattern`, in order.
    #[track_caller]
    pub fn called<T: DeserializeOwned>(&self, pattern: &str) -> Vec<T> {
        decode_matching(&self.broker.calls(), pattern)
    }

    /// The confirmed events of the contract `E`, in order.
    #[track_caller]
    pub fn published<E: Event>(&self) -> Vec<E> {
        self.emitted(&E::SUBJECT)
    }

    /// The calls of the contract `R`, in order.
    #[track_caller]
    pub fn requested<R: Request>(&self) -> Vec<R> {
        self.called(&R::SUBJECT)
    }

    /// The dead letters of `service`, oldest first, each after its JSON payload.
    #[track_caller]
    pub fn dead_lettered<T: DeserializeOwned>(&self, service: &str) -> Vec<(T, DeadLetter)> {
        let mut decoded = Vec::new();
        for letter in self.broker.dead_letters(service) {
            decoded.push((decode(&letter.envelope), letter));
        }
        decoded
    }
}

impl Deref for TestBroker {
    type Target = MemoryBroker;

    fn deref(&self) -> &MemoryBroker {
        &self.broker
    }
}

/// A replica that a [`TestBroker`] runs. Dropping this handle does not stop it.
#[derive(Clone, Debug)]
pub struct Replica {
    app: Arc<Mutex<Option<App>>>,
    transport: MemoryTransport,
    client: Client,
    monitor: crate::Monitor,
}

impl Replica {
    /// A client that emits and calls as this service.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Whether it is ready.
    pub fn health(&self) -> Health {
        self.monitor.health()
    }

    /// Acts as if its process had been killed: its handlers are cancelled, and its work goes to
    /// other replicas.
    pub fn crash(&self) {
        self.transport.crash();
    }

    /// Stops it cleanly, as [`App::shutdown`] does.
    pub async fn stop(&self) -> Result<()> {
        let app = self.app.lock().take();
        match app {
            Some(app) => app.shutdown().await,
            None => Ok(()),
        }
    }
}

async fn started(service: &str, app: AppBuilder) -> App {
    app.start().await.unwrap_or_else(|why| panic!("{service} did not start: {why}"))
}

// Loops and matches, since a panic in a closure would not name the caller's line.
#[track_caller]
fn decode_matching<T: DeserializeOwned>(messages: &[Envelope], pattern: &str) -> Vec<T> {
    let pattern = match Pattern::new(pattern) {
        Ok(pattern) => pattern,
        Err(why) => panic!("{why}"),
    };
    let mut decoded = Vec::new();
    for message in messages.iter().filter(|message| pattern.matches(&message.subject)) {
        decoded.push(decode(message));
    }
    decoded
}

#[track_caller]
fn decode<T: DeserializeOwned>(message: &Envelope) -> T {
    match Json::from_payload(message.body()) {
        Ok(Json(value)) => value,
        Err(why) => panic!("{} does not decode as `{}`: {why}", message.subject, type_name::<T>()),
    }
}
