//! The current connection to the broker, with a time limit on everything that is asked of it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::RwLock;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Broker, Capacity, Connector, GroupState, Inspect, Stored, Wait, clock::Clock, tasks::Tasks,
};
use crate::{
    Backoff, Error, ErrorKind, Result,
    cluster::{Address, Entry, Position, Store, Version},
    transport::{Identity, Vitals},
};

/// The pauses between tries of anything that the broker has failed.
pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_millis(20), factor: 2, max: Duration::from_millis(250) };
/// The most that one read asks for. Each reader may have this much beyond the engine's room.
pub(super) const LARGEST_READ: Capacity = Capacity { messages: 512, bytes: 1 << 20 };
/// How long a question with a small answer may take.
const ANSWER_LIMIT: Duration = Duration::from_secs(4);
/// The pause after a read that found nothing and did not wait.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// As a [`Store`] and as [`Inspect`] it passes each call on to the current connection.
pub(super) struct Connection {
    pub identity: Identity,
    pub tasks: Tasks,
    pub vitals: Vitals,
    pub clock: Clock,
    connector: Arc<dyn Connector>,
    broker: RwLock<Arc<dyn Broker>>,
}

impl Connection {
    /// Tries to connect for as long as the publish timeout.
    pub async fn open(connector: Arc<dyn Connector>, identity: &Identity) -> Result<Arc<Self>> {
        let deadline = Instant::now() + identity.settings.publish_timeout;
        let mut failures = 0;
        let broker = loop {
            let error = match within(ANSWER_LIMIT, connector.connect(identity)).await {
                Ok(broker) => break broker,
                Err(error) => error,
            };
            if error.kind() == ErrorKind::InvalidConfig || Instant::now() >= deadline {
                return Err(error);
            }
            failures += 1;
            sleep(RETRY.wait(failures)).await;
        };
        Ok(Arc::new(Self {
            identity: identity.clone(),
            tasks: Tasks::new(identity.supervisor.clone()),
            vitals: Vitals::default(),
            clock: Clock::default(),
            connector,
            broker: RwLock::new(broker.into()),
        }))
    }

    /// Replaces the connection. What is under way on the old one goes on, since it may only be slow.
    pub async fn reconnect(&self) -> Result<()> {
        let broker = within(ANSWER_LIMIT, self.connector.connect(&self.identity)).await?;
        *self.broker.write() = broker.into();
        Ok(())
    }

    pub fn name(&self) -> &'static str {
        self.connector.name()
    }

    pub fn broker(&self) -> Arc<dyn Broker> {
        Arc::clone(&self.broker.read())
    }

    /// How often leases are renewed, and the longest that a read waits.
    pub fn heartbeat_interval(&self) -> Duration {
        self.identity.settings.lease / 4
    }

    pub async fn read_clock(&self) -> Result<()> {
        let asked = Instant::now();
        self.clock.set(answered(self.broker().now()).await?, asked);
        Ok(())
    }

    /// The next messages, or none if there are none now.
    pub async fn read_now(
        &self,
        from: &Address,
        after: Position,
        capacity: Capacity,
    ) -> Result<Vec<Stored>> {
        let broker = self.broker();
        within(self.transfer_limit(), broker.read(from, after, capacity, Wait::none())).await
    }

    /// The next messages, or none if none came for a while or `stop` was cancelled.
    pub async fn read(
        &self,
        from: &Address,
        after: Position,
        capacity: Capacity,
        stop: &CancellationToken,
    ) -> Result<Vec<Stored>> {
        let broker = self.broker();
        self.long_poll(stop, |wait| broker.read(from, after, capacity, wait)).await
    }

    /// Runs one read that may wait, and keeps a broker that never waits from being asked without pause.
    pub async fn long_poll<T, F: Future<Output = Result<Vec<T>>>>(
        &self,
        stop: &CancellationToken,
        read: impl FnOnce(Wait) -> F,
    ) -> Result<Vec<T>> {
        let (began, longest_wait) = (Instant::now(), self.heartbeat_interval());
        let wait = Wait::new(longest_wait, stop);
        let messages = within(longest_wait + self.transfer_limit(), read(wait)).await?;
        if stop.is_cancelled() {
            // No read waits any more, and a task that never waits cannot be dropped.
            tokio::task::yield_now().await;
        } else if messages.is_empty() && began.elapsed() < POLL_INTERVAL {
            stop.run_until_cancelled(sleep(POLL_INTERVAL)).await;
        }
        Ok(messages)
    }

    /// How long messages may take on their way. A user with a slow link sets a longer publish timeout.
    pub fn transfer_limit(&self) -> Duration {
        self.identity.settings.publish_timeout.max(ANSWER_LIMIT)
    }
}

/// Fails `operation` if it takes longer than `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    operation: impl Future<Output = Result<T>>,
) -> Result<T> {
    timeout(limit, operation).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

/// Fails a question with a small answer if it takes too long.
pub(super) async fn answered<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    within(ANSWER_LIMIT, question).await
}

pub(super) fn no_answer(limit: Duration) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("the broker did not answer within {limit:?}"))
}

#[async_trait]
impl Store for Connection {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        answered(self.broker().get(key)).await
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Option<Version>> {
        answered(self.broker().put(key, value, expected)).await
    }

    async fn remove(&self, key: &str) -> Result<()> {
        answered(self.broker().remove(key)).await
    }

    async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        answered(self.broker().keys(prefix)).await
    }

    async fn changed(&self, key: &str, seen: Option<Version>) {
        // A notice that is missed costs a delay, and no more.
        let _ = timeout(self.heartbeat_interval(), self.broker().changed(key, seen)).await;
    }

    fn has_ended(&self, replica: &str) -> bool {
        self.broker().has_ended(replica)
    }
}

/// How long counting or removing may take, which on some brokers visits every message.
const BULK_LIMIT: Duration = Duration::from_secs(60);

#[async_trait]
impl Inspect for Connection {
    async fn count(&self, address: &Address, after: Position) -> Result<u64> {
        within(BULK_LIMIT, self.broker().count(address, after)).await
    }

    async fn last(&self, address: &Address) -> Result<Position> {
        within(self.transfer_limit(), self.broker().last(address)).await
    }

    async fn group(&self, address: &Address, group: &str) -> Result<Option<GroupState>> {
        within(BULK_LIMIT, self.broker().group(address, group)).await
    }

    async fn trim(&self, address: &Address, up_to: Position) -> Result<()> {
        within(BULK_LIMIT, self.broker().trim(address, up_to)).await
    }

    async fn delete(&self, address: &Address, position: Position) -> Result<()> {
        answered(self.broker().delete(address, position)).await
    }

    async fn delete_group(&self, address: &Address, group: &str) -> Result<()> {
        within(BULK_LIMIT, self.broker().delete_group(address, group)).await
    }

    async fn delete_namespace(&self) -> Result<()> {
        within(BULK_LIMIT, self.broker().delete_namespace()).await
    }
}
