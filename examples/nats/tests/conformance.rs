//! The conformance suite on a real NATS server, and choosing the transport by URL.

use std::{collections::HashSet, sync::Arc};

use async_nats::{HeaderMap, jetstream};
use parking_lot::Mutex;
use postroad::{App, Json, Router};
use postroad_conformance::{DataLoss, Fixture, Garbage, Outage, RefuseDeadLetters, Secrets, suite};
use postroad_core::{
    Bytes, Outlet, Result, async_trait,
    transport::{DeadLetter, DynTransport, HeaderFormat},
};
use postroad_nats_example::NatsTransport;
use postroad_testbed::{Nats, Proxy};
use tokio::{runtime::Handle, task::block_in_place};

suite! {
    Server::start() =>
        events, retries, stops, history, start_from_now, fan_out, addressing,
        ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects, keys,
        calls, call_errors, not_found, clock_skew, takeover, fencing,
        refused_dead_letters, garbage, outage, secrets;
    Server::behind_proxy() => data_loss;
}

struct Server {
    nats: Nats,
    proxy: Option<Proxy>,
    /// Those that have their streams.
    namespaces: Mutex<HashSet<String>>,
}

impl Server {
    fn start() -> Self {
        Self { nats: Nats::start(), proxy: None, namespaces: Mutex::default() }
    }

    fn behind_proxy() -> Self {
        let server = Self::start();
        Self { proxy: Some(Proxy::start(server.nats.port())), ..server }
    }

    /// NATS 2.9 mishandles two clients that create one stream at once, as replicas that a case
    /// starts together would. So one goes first.
    async fn make_streams(&self, namespace: &str) {
        let transport = NatsTransport::new(&self.nats.url()).unwrap();
        let app = App::builder("setup").namespace(namespace).transport(transport).start();
        app.await.unwrap().shutdown().await.unwrap();
    }

    async fn jetstream(&self) -> jetstream::Context {
        jetstream::new(async_nats::connect(self.nats.url()).await.unwrap())
    }

    async fn dead_letter_stream(&self, namespace: &str) -> jetstream::stream::Stream {
        self.jetstream().await.get_stream(format!("postroad_{namespace}_dead")).await.unwrap()
    }

    async fn limit_dead_letters(&self, namespace: &str, max_message_size: i32) {
        let mut config = self.dead_letter_stream(namespace).await.cached_info().config.clone();
        config.max_message_size = max_message_size;
        self.jetstream().await.update_stream(config).await.unwrap();
    }
}

#[async_trait]
impl Fixture for Server {
    fn transport(&self, namespace: &str) -> DynTransport {
        if self.namespaces.lock().insert(namespace.into()) {
            block_in_place(|| Handle::current().block_on(self.make_streams(namespace)));
        }
        let port = self.proxy.as_ref().map_or(self.nats.port(), Proxy::port);
        Arc::new(NatsTransport::new(&format!("nats://127.0.0.1:{port}")).unwrap())
    }

    async fn dead_letters(&self, outlet: &Outlet, service: &str) -> Result<Vec<DeadLetter>> {
        let stream = self.dead_letter_stream(&outlet.identity().settings.namespace).await;
        let mut letters = Vec::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            let stored = stream.get_raw_message(sequence).await.unwrap();
            if stored.subject.ends_with(&format!(".{service}")) {
                letters.push(read_letter(&stored.headers, stored.payload));
            }
        }
        Ok(letters)
    }
}

fn read_letter(headers: &HeaderMap, body: Bytes) -> DeadLetter {
    let headers =
        headers.iter().map(|(name, values)| (name.as_ref(), Some(values[0].as_str().as_bytes())));
    HeaderFormat::Text.read_dead_letter(headers, None, Some(body), || panic!("it has no id"))
}

#[async_trait]
impl RefuseDeadLetters for Server {
    async fn refuse_dead_letters(&self, namespace: &str, _: &str) {
        self.limit_dead_letters(namespace, 1).await;
    }

    async fn accept_dead_letters(&self, namespace: &str, _: &str) {
        self.limit_dead_letters(namespace, -1).await;
    }
}

#[async_trait]
impl Garbage for Server {
    async fn write_garbage(&self, namespace: &str, _: &str, _: &str, bytes: &[u8]) {
        let (subject, body) = (format!("postroad.{namespace}.events.all"), bytes.to_vec().into());
        self.jetstream().await.publish(subject, body).await.unwrap().await.unwrap();
    }
}

#[async_trait]
impl DataLoss for Server {
    async fn lose_data(&self, namespace: &str) {
        // NATS 2.9 corrupts a stream that is made again while it is still being deleted.
        let proxy = self.proxy.as_ref().unwrap();
        proxy.silence();
        let jetstream = self.jetstream().await;
        for kind in ["dead", "events"] {
            jetstream.delete_stream(format!("postroad_{namespace}_{kind}")).await.unwrap();
        }
        proxy.heal();
    }
}

#[async_trait]
impl Outage for Server {
    async fn begin_outage(&self) {
        self.nats.stop();
    }

    async fn end_outage(&self) {
        self.nats.restart();
    }
}

impl Secrets for Server {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        // The test server takes any password, so the start has to fail for another reason.
        self.nats.kill();
        let url = format!("nats://user:{password}@127.0.0.1:{}", self.nats.port());
        Arc::new(NatsTransport::new(&url).unwrap())
    }
}

#[tokio::test]
async fn an_app_chooses_it_by_url() {
    let server = Nats::start();
    postroad_nats_example::register();
    let app = App::builder("maths")
        .transport(postroad::transport(&server.url()).unwrap())
        .routes(Router::new().request("double", async |Json(n): Json<u32>| Json(2 * n)))
        .start()
        .await
        .unwrap();
    assert_eq!(app.client().send::<u32>("double", &21).await.unwrap(), 42);
    app.shutdown().await.unwrap();
}
