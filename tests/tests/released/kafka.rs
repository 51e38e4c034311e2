//! Version 1 of the Kafka format.

use std::collections::BTreeMap;

use postroad_testbed::{Kafka, LIMIT, eventually};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    consumer::{BaseConsumer, CommitMode, Consumer},
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord},
};
use serde::Deserialize;

use crate::{
    sample::{Encoded, json_lines},
    upgrade,
};

/// A line of the sample. Its names lack the namespace, since the broker is shared.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stored {
    Topic(Topic),
    Record(Record),
    Commit(Commit),
}

#[derive(Deserialize)]
struct Topic {
    name: String,
    partitions: i32,
    settings: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Record {
    topic: String,
    partition: i32,
    offset: i64,
    key: Option<Encoded>,
    headers: Vec<(String, Option<Encoded>)>,
    value: Option<Encoded>,
}

#[derive(Deserialize)]
struct Commit {
    group: String,
    topic: String,
    partition: i32,
    offset: i64,
    metadata: String,
}

/// Writes a sample with clients that know nothing of Postroad.
struct Loader {
    namespace: String,
    config: ClientConfig,
    producer: FutureProducer,
}

impl Loader {
    fn new(kafka: &Kafka) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", kafka.direct_address());
        let producer = config.clone().set("enable.idempotence", "true").create().unwrap();
        Self { namespace: format!("released{:08x}", fastrand::u32(..)), config, producer }
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.namespace)
    }

    async fn create(&self, topic: Topic) {
        let name = self.full_name(&topic.name);
        let mut new = NewTopic::new(&name, topic.partitions, TopicReplication::Fixed(1));
        new.config.extend(topic.settings.iter().map(|(name, value)| (&**name, &**value)));
        let admin: AdminClient<_> = self.config.create().unwrap();
        let options = AdminOptions::new().request_timeout(Some(LIMIT));
        let created = admin.create_topics([&new], &options).await.unwrap();
        assert!(created.iter().all(Result::is_ok), "{created:?}");
        let has_leader =
            |partition| admin.inner().fetch_watermarks(&name, partition, LIMIT).is_ok();
        eventually("the topic has leaders", || (0..topic.partitions).all(has_leader)).await;
    }

    async fn produce(&self, record: Record) {
        let mut headers = OwnedHeaders::new();
        for (key, value) in &record.headers {
            headers = headers.insert(Header { key, value: bytes(value) });
        }
        let topic = self.full_name(&record.topic);
        let mut new = FutureRecord::to(&topic).partition(record.partition).headers(headers);
        (new.key, new.payload) = (bytes(&record.key), bytes(&record.value));
        let delivery = self.producer.send(new, LIMIT).await.unwrap();
        assert_eq!(delivery.offset, record.offset, "commits would name other records of {topic}");
    }

    async fn commit(&self, commit: Commit) {
        let mut offsets = TopicPartitionList::new();
        let mut partition = offsets.add_partition(&self.full_name(&commit.topic), commit.partition);
        partition.set_offset(Offset::Offset(commit.offset)).unwrap();
        partition.set_metadata(&commit.metadata);
        let group = self.full_name(&commit.group);
        let consumer: BaseConsumer = self.config.clone().set("group.id", group).create().unwrap();
        // A new broker refuses commits until it has made its topic of offsets.
        eventually("a commit is taken", || consumer.commit(&offsets, CommitMode::Sync).is_ok())
            .await;
    }
}

fn bytes(value: &Option<Encoded>) -> Option<&[u8]> {
    value.as_ref().map(|value| &*value.0)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_the_release_left_in_kafka_is_handled_whole() {
    let kafka = Kafka::shared();
    let loader = Loader::new(kafka);
    for stored in json_lines(include_str!("samples/kafka.jsonl")) {
        match stored {
            Stored::Topic(topic) => loader.create(topic).await,
            Stored::Record(record) => loader.produce(record).await,
            Stored::Commit(commit) => loader.commit(commit).await,
        }
    }
    let sent = json_lines(include_str!("samples/kafka-events.jsonl"));
    upgrade::check(&kafka.url(), &loader.namespace, &sent).await;
}
