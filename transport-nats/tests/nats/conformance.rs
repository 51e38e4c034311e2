//! The whole conformance suite. Each case has a server of its own.

use async_nats::jetstream::{self, stream::Stream};
use futures::TryStreamExt;
use postroad_conformance::{
    Adapter, DataLoss, Disconnect, Fixture, Garbage, IdleExpiry, Leftovers, Outage,
    RefuseDeadLetters, Secrets, SmallHistory, suite,
};
use postroad_core::{
    async_trait,
    broker::Connector,
    transport::{DynTransport, IntoTransport},
};
use postroad_nats::NatsTransport;
use postroad_testbed::{Nats, Proxy};

suite! {
    Server::start("") =>
        events, retries, stops, progress, history, start_from_now, fan_out, addressing,
        ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects,
        keys, keys_across_replicas, calls, call_errors, not_found, clock_skew, durable_calls,
        takeover, fencing, poison, rolling_deploy, rollback, stalls, operations,
        adapter, refused_dead_letters, garbage, data_loss, outage, reconnect, leftovers, idle_expiry, secrets;
    Server::start(&format!("?history_events={HISTORY}")) => trimming;
}

const HISTORY: u32 = 200;

struct Server {
    nats: Nats,
    proxy: Proxy,
    options: String,
}

impl Server {
    fn start(options: &str) -> Self {
        let filter = tracing_subscriber::EnvFilter::from_default_env();
        let _ = tracing_subscriber::fmt().with_env_filter(filter).with_test_writer().try_init();
        let nats = Nats::start();
        Self { proxy: Proxy::start(nats.port()), nats, options: options.into() }
    }

    async fn jetstream(&self) -> jetstream::Context {
        jetstream::new(async_nats::connect(self.nats.url()).await.unwrap())
    }

    async fn stream(&self, namespace: &str, stream: &str) -> Stream {
        self.jetstream().await.get_stream(format!("postroad_{namespace}_{stream}")).await.unwrap()
    }

    /// Each subject that matches, with its number of messages.
    async fn subjects(&self, namespace: &str, stream: &str, filter: &str) -> Vec<(String, usize)> {
        let filter = format!("postroad.{namespace}.{stream}.{filter}");
        let stream = self.stream(namespace, stream).await;
        stream.info_with_subjects(filter).await.unwrap().try_collect().await.unwrap()
    }

    async fn consumers(&self, namespace: &str) -> Vec<jetstream::consumer::Info> {
        let mut all = Vec::new();
        for stream in ["events", "calls", "dead", "store"] {
            let consumers = self.stream(namespace, stream).await.consumers();
            all.extend(consumers.try_collect::<Vec<_>>().await.unwrap());
        }
        all
    }

    async fn limit_dead_letters(&self, namespace: &str, max_message_size: i32) {
        let mut config = self.stream(namespace, "dead").await.cached_info().config.clone();
        config.max_message_size = max_message_size;
        self.jetstream().await.update_stream(config).await.unwrap();
    }
}

impl Fixture for Server {
    fn transport(&self, _: &str) -> DynTransport {
        let url = format!("nats://{}{}", self.proxy.address(), self.options);
        NatsTransport::new(&url).unwrap().into_transport()
    }
}

impl Adapter for Server {
    fn connector(&self) -> Box<dyn Connector> {
        Box::new(NatsTransport::new(&self.nats.url()).unwrap())
    }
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
        let subject = format!("postroad.{namespace}.events.events.job.all");
        self.jetstream()
            .await
            .publish(subject, bytes.to_vec().into())
            .await
            .unwrap()
            .await
            .unwrap();
    }
}

#[async_trait]
impl DataLoss for Server {
    async fn lose_data(&self, _: &str) {
        self.nats.restart_empty();
    }
}

#[async_trait]
impl Outage for Server {
    async fn begin_outage(&self) {
        self.nats.kill();
    }

    async fn end_outage(&self) {
        self.nats.restart();
    }
}

#[async_trait]
impl Disconnect for Server {
    async fn disconnect(&self) {
        self.proxy.cut();
    }
}

#[async_trait]
impl Leftovers for Server {
    async fn groups(&self, namespace: &str) -> Vec<String> {
        let consumers = self.consumers(namespace).await;
        consumers.into_iter().filter_map(|consumer| consumer.config.durable_name).collect()
    }

    async fn leftovers(&self, namespace: &str) -> Vec<String> {
        let mut left = self.subjects(namespace, "calls", "replies.>").await;
        left.extend(self.subjects(namespace, "store", "caller.>").await);
        let mut left = Vec::from_iter(left.into_iter().map(|(subject, _)| subject));
        for consumer in self.consumers(namespace).await {
            if consumer.config.durable_name.is_none()
                && consumer.config.inactive_threshold.is_zero()
            {
                left.push(consumer.name);
            }
        }
        left
    }
}

#[async_trait]
impl SmallHistory for Server {
    fn history(&self) -> u32 {
        HISTORY
    }

    async fn stored(&self, namespace: &str, first_segment: &str) -> u32 {
        let subjects =
            self.subjects(namespace, "events", &format!("events.{first_segment}.>")).await;
        subjects.iter().map(|(_, messages)| *messages as u32).sum()
    }
}

#[async_trait]
impl IdleExpiry for Server {
    async fn expire_idle_state(&self, namespace: &str, _: &str) {
        for consumer in self.consumers(namespace).await {
            if !consumer.config.inactive_threshold.is_zero() {
                let jetstream = self.jetstream().await;
                jetstream
                    .delete_consumer_from_stream(consumer.name, consumer.stream_name)
                    .await
                    .unwrap();
            }
        }
    }
}

impl Secrets for Server {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        // The test server takes any password, so the start has to fail for another reason.
        self.nats.kill();
        let url = format!("nats://user:{password}@127.0.0.1:{}", self.nats.port());
        NatsTransport::new(&url).unwrap().into_transport()
    }
}
