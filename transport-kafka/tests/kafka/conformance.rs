//! The conformance suite. Kafka trims by retention alone, so `trimming` does not apply.

use std::time::Duration;

use async_trait::async_trait;
use postroad_conformance::{
    DataLoss, Disconnect, Fixture, Garbage, IdleExpiry, Leftovers, Outage, RefuseDeadLetters,
    Secrets, Timings, suite,
};
use postroad_core::transport::{DynTransport, IntoTransport};
use postroad_testbed::{Kafka, eventually};
use rdkafka::producer::FutureRecord;

use crate::support::{Disturbed, Raw, secured, transport};

suite! {
    On(Kafka::shared(), None) =>
        events, retries, stops, progress, history, start_from_now, fan_out, addressing,
        ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects,
        keys, keys_across_replicas, calls, call_errors, not_found, clock_skew, durable_calls,
        takeover, fencing, poison, rolling_deploy, rollback, stalls, operations,
        refused_dead_letters, garbage, data_loss, leftovers, idle_expiry, secrets;
    On::disturbed().await => outage, reconnect;
}

struct On(&'static Kafka, #[expect(dead_code, reason = "it holds the turn")] Option<Disturbed>);

impl On {
    async fn disturbed() -> Self {
        let turn = Disturbed::take().await;
        Self(turn.kafka, Some(turn))
    }
}

impl Fixture for On {
    fn transport(&self, _: &str) -> DynTransport {
        transport(self.0).into_transport()
    }

    fn timings(&self) -> Timings {
        Timings { lease: Duration::from_secs(3), ..Timings::default() }
    }
}

#[async_trait]
impl RefuseDeadLetters for On {
    async fn refuse_dead_letters(&self, namespace: &str, service: &str) {
        Raw(self.0)
            .configure(&format!("{namespace}.dead.{service}"), "max.message.bytes", "0")
            .await;
    }

    async fn accept_dead_letters(&self, namespace: &str, service: &str) {
        let topic = format!("{namespace}.dead.{service}");
        Raw(self.0).configure(&topic, "max.message.bytes", "1000000").await;
    }
}

#[async_trait]
impl Garbage for On {
    async fn write_garbage(&self, namespace: &str, _: &str, subject: &str, bytes: &[u8]) {
        let topic = format!("{namespace}.event.{}", subject.split('.').next().unwrap());
        Raw(self.0).produce(FutureRecord::to(&topic).payload(bytes)).await;
    }
}

#[async_trait]
impl DataLoss for On {
    async fn lose_data(&self, namespace: &str) {
        let raw = Raw(self.0);
        let topics = raw.topics(namespace);
        raw.delete(&topics).await;
        // The broker learns of it after the controller. A topic may be back as soon as it has.
        let has_lost_one = || raw.topics(namespace).len() < topics.len();
        eventually("the broker has dropped the topics", has_lost_one).await;
    }
}

#[async_trait]
impl Outage for On {
    async fn begin_outage(&self) {
        self.0.proxy().silence();
    }

    async fn end_outage(&self) {
        self.0.proxy().heal();
    }
}

#[async_trait]
impl Disconnect for On {
    async fn disconnect(&self) {
        self.0.proxy().cut();
    }
}

#[async_trait]
impl Leftovers for On {
    async fn groups(&self, namespace: &str) -> Vec<String> {
        Raw(self.0).groups(namespace)
    }

    async fn leftovers(&self, namespace: &str) -> Vec<String> {
        let raw = Raw(self.0);
        let stays =
            |topic: &String| [".worker", ".job", ".store"].iter().any(|of| topic.contains(of));
        let topics = raw.topics(namespace).into_iter().filter(|topic| !stays(topic));
        topics.chain(raw.groups(namespace).iter().flat_map(|group| raw.members(group))).collect()
    }
}

#[async_trait]
impl IdleExpiry for On {
    async fn expire_idle_state(&self, namespace: &str, service: &str) {
        Raw(self.0).delete_group(&format!("{namespace}.service.{service}")).await;
    }
}

impl Secrets for On {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        let (kafka, user) = (secured(), Kafka::USER);
        let ca = kafka.ca_path().display();
        let url = format!("kafka://{user}:{password}@{}?ssl.ca.location={ca}", kafka.address());
        postroad::transport(&url).unwrap()
    }
}
