//! What a namespace records about itself: its topics, its subscriptions and its running replicas.
//!
//! Whoever changes the records also writes a new token to the hash of versions. Every process polls
//! that hash, and reads the records again only when the token has changed.

mod records;
mod routes;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{Pattern, Result};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub(crate) use records::{Records, shard_count, subscription_field, subscriptions_key, topics_key};
pub(crate) use routes::{ReplicaKeys, Routes, running_replicas};

use crate::{
    connection::{Fault, command},
    names::Topic,
    script::Call,
    shared::Shared,
};

/// How often a transport polls the registry, which also checks its connection.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The field of the versions that stands for the records. A service's field is its name.
const RECORDS_FIELD: &str = "*";

/// What one poll found.
#[derive(Clone)]
struct Versions {
    records: RecordsVersion,
    /// It changes when some of this service's work has become free to take.
    service_token: Option<String>,
}

/// The counts are part of it because an eviction changes the records and not the token.
#[derive(Clone, PartialEq)]
struct RecordsVersion {
    token: Option<String>,
    topics: u64,
    subscriptions: u64,
}

/// This process's view of the registry, and its changes to it.
pub(crate) struct Registry {
    shared: Arc<Shared>,
    versions_key: String,
    last_polled: Mutex<Option<Versions>>,
    records: watch::Sender<Arc<Records>>,
    /// Whether the next poll also notifies this service's replicas.
    is_notification_due: AtomicBool,
    poll_now: Notify,
}

impl Registry {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            versions_key: shared.keys.namespace().registry("bell"),
            shared,
            last_polled: Mutex::default(),
            records: watch::Sender::default(),
            is_notification_due: false.into(),
            poll_now: Notify::new(),
        }
    }

    /// The records as they were last read.
    pub fn current(&self) -> Arc<Records> {
        Arc::clone(&self.records.borrow())
    }

    /// Tells when the records change, and also when this service's replicas are notified.
    pub fn watch(&self) -> watch::Receiver<Arc<Records>> {
        self.records.subscribe()
    }

    pub async fn reload(&self) -> Result<()> {
        self.records.send_replace(Arc::new(Records::read(&self.shared).await?));
        Ok(())
    }

    pub async fn keep_polling(self: Arc<Self>) {
        let mut vital = self.shared.vitals.register("the Redis connection");
        loop {
            if vital.report(self.poll().await).await.is_some() {
                let _ = tokio::time::timeout(POLL_INTERVAL, self.poll_now.notified()).await;
            }
        }
    }

    /// Brings the next poll forward.
    pub fn poll_soon(&self) {
        self.poll_now.notify_one();
    }

    pub async fn poll(&self) -> Result<()> {
        let versions = self.read_versions().await?;
        let before = self.last_polled.lock().clone();
        match before {
            Some(before) if before.records == versions.records => {
                if before.service_token != versions.service_token {
                    self.records.send_modify(|_| {});
                }
            }
            _ => self.reload().await?,
        }
        *self.last_polled.lock() = Some(versions);
        // A notification that fails is not repeated: the replicas also look at each renewal.
        if self.is_notification_due.swap(false, SeqCst) {
            self.notify_siblings().await?;
        }
        Ok(())
    }

    /// The same round trip measures the latency and reads the server's clock.
    async fn read_versions(&self) -> Result<Versions> {
        let Shared { servers, identity, clock, latency, .. } = &*self.shared;
        let questions = [
            command!("TIME"),
            command!("HMGET", &self.versions_key, RECORDS_FIELD, &*identity.service),
            command!("HLEN", topics_key(&self.shared)),
            command!("HLEN", subscriptions_key(&self.shared)),
        ];
        let asked = Instant::now();
        let (time, (token, service_token), topics, subscriptions) =
            servers.query_all(servers.slot(&self.versions_key), questions).await?;
        let (seconds, micros): (u64, u64) = time;
        clock.observe(seconds.saturating_mul(1000) + micros / 1000, asked);
        latency.observe(asked.elapsed());
        Ok(Versions { records: RecordsVersion { token, topics, subscriptions }, service_token })
    }

    /// Has this service's replicas look for work that is free to take.
    pub async fn notify_siblings(&self) -> Result<()> {
        Ok(self.change(Call::new("new_version"), &self.shared.identity.service).await?)
    }

    /// Leaves [`notify_siblings`](Self::notify_siblings) to the poll loop, so that the caller does
    /// not wait for the registry's server.
    pub fn notify_siblings_soon(&self) {
        self.is_notification_due.store(true, SeqCst);
        self.poll_soon();
    }

    /// Has every process read the records again.
    pub async fn notify_everyone(&self) -> Result<()> {
        Ok(self.change(Call::new("new_version"), RECORDS_FIELD).await?)
    }

    /// Records a topic that a sender wants. Returns false if there are too many of its kind.
    pub async fn admit(&self, topic: &Topic) -> Result<bool, Fault> {
        let most = match topic {
            Topic::Segment(_) | Topic::Inbox(_) => self.shared.config.max_segments,
            // Their number depends only on the services' own patterns.
            Topic::HandOver(..) | Topic::AllEvents => u32::MAX,
        };
        let call = Call::new("admit_topic")
            .key("topics", &topics_key(&self.shared))
            .text("topic", topic.to_string())
            .number("most", most);
        self.change(call, RECORDS_FIELD).await
    }

    /// Records topics with this shard count, unless they are on record with a higher one.
    pub async fn record_topics(&self, topics: &[&Topic], shards: u16) -> Result<(), Fault> {
        if topics.is_empty() {
            return Ok(());
        }
        let fields = topics.iter().map(ToString::to_string).collect();
        self.record(&topics_key(&self.shared), fields, shards).await
    }

    /// Records this service, and its subscriptions to `patterns`.
    pub async fn record_subscriptions(&self, patterns: &[Pattern]) -> Result<()> {
        let service = &self.shared.identity.service;
        let patterns = patterns.iter().map(Some).chain([None]);
        let fields = patterns.map(|pattern| subscription_field(service, pattern)).collect();
        Ok(self.record(&subscriptions_key(&self.shared), fields, 1).await?)
    }

    /// The patterns that this service has on record now.
    pub async fn recorded_patterns(&self) -> Result<Vec<Pattern>> {
        let key = subscriptions_key(&self.shared);
        let service = subscription_field(&self.shared.identity.service, None);
        let call = Call::new("patterns").key("subscriptions", &key).text("service", service);
        let patterns: Vec<String> = self.shared.servers.query(&key, call.build()).await?;
        Ok(patterns.iter().filter_map(|text| text.parse().ok()).collect())
    }

    async fn record(&self, hash: &str, fields: Vec<String>, number: u16) -> Result<(), Fault> {
        let call =
            Call::new("record").key("hash", hash).list("fields", fields).text("number", number);
        self.change(call, RECORDS_FIELD).await
    }

    /// Runs an operation that may write a new token to `version_field`.
    async fn change<T: redis::FromRedisValue>(
        &self,
        call: Call,
        version_field: &str,
    ) -> Result<T, Fault> {
        let call = call
            .key("versions", &self.versions_key)
            .text("version_field", version_field)
            .text("token", uuid::Uuid::new_v4().simple().to_string());
        self.shared.servers.query(&self.versions_key, call.build()).await
    }
}
