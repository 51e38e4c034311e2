//! The brokers under the faulty transport, with the hooks that the cases need.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use postroad_conformance::{
    Adapter, DataLoss, Disconnect, Fixture, Freezable, Garbage, IdleExpiry, Leftovers, Outage,
    RefuseDeadLetters, Secrets, SmallHistory,
};
use postroad_core::{
    Envelope, Settings, async_trait,
    broker::Connector,
    transport::{DynTransport, Identity, MicroserviceTransport, ServiceStatus, Subscriptions},
};
use postroad_memory::{MemoryBroker, MemoryTransport};
use postroad_redis::RedisTransport;
use postroad_testbed::Redis;

use crate::{
    adapter::FaultyConnector,
    faulty::{Fault, Faulty, GARBAGE},
};

const HISTORY: u32 = 100;

pub struct Planted {
    broker: MemoryBroker,
    fault: Option<Fault>,
    has_reconnected: Arc<AtomicBool>,
}

impl Planted {
    pub fn new(fault: Option<Fault>) -> Self {
        let broker = MemoryBroker::new();
        broker.set_history_limit(HISTORY as usize);
        Self { broker, fault, has_reconnected: Arc::default() }
    }

    fn wrap(&self, transport: MemoryTransport) -> Faulty {
        let mut faulty = Faulty::new(transport, self.fault);
        faulty.has_reconnected = Arc::clone(&self.has_reconnected);
        faulty
    }

    /// A correct transport, through which the hooks look at the broker.
    async fn observer(&self, namespace: &str) -> MemoryTransport {
        let mut settings = Settings::default();
        settings.namespace = namespace.into();
        let transport = self.broker.transport();
        transport.init(&Identity::new("observer", settings).unwrap()).await.unwrap();
        transport
    }

    async fn status(&self, namespace: &str) -> Vec<ServiceStatus> {
        self.observer(namespace).await.operations().unwrap().status(None).await.unwrap()
    }
}

impl Fixture for Planted {
    fn transport(&self, _: &str) -> DynTransport {
        Arc::new(self.wrap(self.broker.transport()))
    }

    fn freezable(&self, _: &str) -> Freezable {
        let transport = self.broker.transport();
        Freezable::self_crashing(Arc::new(self.wrap(transport.clone())), move || transport.crash())
    }
}

impl Adapter for Planted {
    fn connector(&self) -> Box<dyn Connector> {
        Box::new(FaultyConnector(self.broker.clone(), self.fault))
    }
}

#[async_trait]
impl RefuseDeadLetters for Planted {
    async fn refuse_dead_letters(&self, _: &str, _: &str) {
        self.broker.refuse_dead_letters(true);
    }

    async fn accept_dead_letters(&self, _: &str, _: &str) {
        self.broker.refuse_dead_letters(false);
    }
}

#[async_trait]
impl Outage for Planted {
    async fn begin_outage(&self) {
        self.broker.begin_outage();
    }

    async fn end_outage(&self) {
        self.broker.end_outage();
    }
}

#[async_trait]
impl DataLoss for Planted {
    async fn lose_data(&self, _: &str) {
        self.broker.lose_data();
    }
}

#[async_trait]
impl Disconnect for Planted {
    async fn disconnect(&self) {
        self.has_reconnected.store(true, SeqCst);
    }
}

#[async_trait]
impl Garbage for Planted {
    async fn write_garbage(&self, namespace: &str, _: &str, subject: &str, bytes: &[u8]) {
        let mut event = Envelope::new(subject.parse().unwrap(), "".into(), bytes.to_vec().into());
        event.headers.insert(GARBAGE, "yes");
        self.observer(namespace).await.emit(event).await.unwrap();
    }
}

#[async_trait]
impl Leftovers for Planted {
    async fn groups(&self, namespace: &str) -> Vec<String> {
        self.status(namespace).await.into_iter().map(|status| status.service).collect()
    }

    async fn leftovers(&self, namespace: &str) -> Vec<String> {
        self.status(namespace).await.into_iter().flat_map(|status| status.replicas).collect()
    }
}

#[async_trait]
impl SmallHistory for Planted {
    fn history(&self) -> u32 {
        HISTORY
    }

    /// What a new service would get.
    async fn stored(&self, namespace: &str, first_segment: &str) -> u32 {
        let observer = self.observer(namespace).await;
        let pattern = format!("{first_segment}.*").parse().unwrap();
        let _unread = observer.listen(Subscriptions::new(vec![pattern], vec![])).await.unwrap();
        let status = observer.operations().unwrap().status(Some("observer")).await.unwrap();
        status[0].backlogs.iter().map(|backlog| backlog.unread as u32).sum()
    }
}

#[async_trait]
impl IdleExpiry for Planted {
    async fn expire_idle_state(&self, namespace: &str, service: &str) {
        if self.fault == Some(Fault::LetsAPositionExpire) {
            let observer = self.observer(namespace).await;
            observer.operations().unwrap().remove_service(service, None).await.unwrap();
        }
    }
}

impl Secrets for Planted {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        let mut faulty = self.wrap(self.broker.transport());
        faulty.wrong_password = Some(password.into());
        Arc::new(faulty)
    }
}

pub struct OnRedis(Redis, Option<Fault>);

impl OnRedis {
    pub fn new(fault: Option<Fault>) -> Self {
        Self(Redis::start(), fault)
    }
}

impl Fixture for OnRedis {
    fn transport(&self, _: &str) -> DynTransport {
        Arc::new(Faulty::new(RedisTransport::new(&self.0.url()).unwrap(), self.1))
    }
}
