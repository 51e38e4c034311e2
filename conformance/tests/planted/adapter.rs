//! A correct adapter with one planted fault.

use postroad_core::{
    Bytes, Result, async_trait,
    broker::{
        Address, Broker, Capacity, Connector, Entry, Frame, GroupState, Inspect, Position,
        PublishError, Store, Stored, SubscribeOptions, Subscription, Version, Wait,
    },
    transport::Identity,
};
use postroad_memory::MemoryBroker;

use crate::faulty::Fault;

pub struct FaultyConnector(pub MemoryBroker, pub Option<Fault>);

struct FaultyBroker {
    inner: Box<dyn Broker>,
    fault: Option<Fault>,
}

#[async_trait]
impl Connector for FaultyConnector {
    fn name(&self) -> &'static str {
        "faulty"
    }

    async fn connect(&self, identity: &Identity) -> Result<Box<dyn Broker>> {
        Ok(Box::new(FaultyBroker { inner: self.0.connect(identity).await?, fault: self.1 }))
    }
}

#[async_trait]
impl Broker for FaultyBroker {
    async fn publish(&self, to: &Address, frames: &[Frame]) -> Result<(), PublishError> {
        self.inner.publish(to, frames).await
    }

    async fn read(
        &self,
        from: &Address,
        after: Position,
        mut capacity: Capacity,
        wait: Wait,
    ) -> Result<Vec<Stored>> {
        if self.fault == Some(Fault::IgnoresTheCapacityInBytes) {
            capacity.bytes = usize::MAX;
        }
        let mut messages = self.inner.read(from, after, capacity, wait).await?;
        if self.fault == Some(Fault::ShowsALaterPositionFirst) && messages.len() > 1 {
            messages.remove(0);
        }
        Ok(messages)
    }

    async fn subscribe(
        &self,
        to: &Address,
        how: &SubscribeOptions,
    ) -> Result<Box<dyn Subscription>> {
        self.inner.subscribe(to, how).await
    }

    async fn now(&self) -> Result<u64> {
        self.inner.now().await
    }
}

#[async_trait]
impl Store for FaultyBroker {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        self.inner.get(key).await
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Option<Version>> {
        self.inner.put(key, value, expected).await
    }

    async fn remove(&self, key: &str) -> Result<()> {
        self.inner.remove(key).await
    }

    async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.inner.keys(prefix).await
    }
}

#[async_trait]
impl Inspect for FaultyBroker {
    async fn count(&self, address: &Address, after: Position) -> Result<u64> {
        self.inner.count(address, after).await
    }

    async fn last(&self, address: &Address) -> Result<Position> {
        self.inner.last(address).await
    }

    async fn group(&self, address: &Address, group: &str) -> Result<Option<GroupState>> {
        let mut state = self.inner.group(address, group).await?;
        if let (Some(state), Some(Fault::SettlesPastAHeldMessage)) = (&mut state, self.fault) {
            state.settled_to = self.last(address).await? - state.unread;
        }
        Ok(state)
    }

    async fn trim(&self, address: &Address, up_to: Position) -> Result<()> {
        self.inner.trim(address, up_to).await
    }

    async fn delete(&self, address: &Address, position: Position) -> Result<()> {
        self.inner.delete(address, position).await
    }

    async fn delete_group(&self, address: &Address, group: &str) -> Result<()> {
        self.inner.delete_group(address, group).await
    }

    async fn delete_namespace(&self) -> Result<()> {
        self.inner.delete_namespace().await
    }
}
