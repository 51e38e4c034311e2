//! A running replica, put together from core's parts as an app does.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{
    Client, Counter, DEFAULT_TRANSPORT, Outlet, Result, Settings,
    engine::{Engine, EngineParts},
    transport::{DynTransport, Identity, Operations},
};
use postroad_interceptors::Router;

use super::{Numbered, WORKER, numbered};

pub(super) struct Plan {
    pub service: String,
    pub router: Router,
    pub settings: Settings,
    pub addresses_everything: bool,
}

impl Plan {
    pub async fn start(self, transport: DynTransport) -> Result<Replica> {
        let identity = Identity::new(&self.service, self.settings)?;
        transport.init(&identity).await?;
        let outlet = Outlet::new(DEFAULT_TRANSPORT, transport, identity, |bottom| bottom);
        let mut client = Outlet::client([outlet.clone()]);
        if self.addresses_everything {
            client = client.to(WORKER);
        }
        let table = self.router.resolve()?;
        let routes = table.routes_on(DEFAULT_TRANSPORT);
        let parts = EngineParts::new(client.clone(), DEFAULT_TRANSPORT, routes, table.stack());
        let engine = if parts.routes.is_empty() { None } else { Some(Engine::start(parts).await?) };
        Ok(Replica { client, outlet, running: Arc::new(Mutex::new(Some(Running { engine }))) })
    }
}

#[derive(Clone)]
pub(crate) struct Replica {
    /// Where every message needs an address, this one's is [`WORKER`].
    pub client: Client,
    pub outlet: Outlet,
    running: Arc<Mutex<Option<Running>>>,
}

struct Running {
    engine: Option<Engine>,
}

impl Replica {
    /// Emits an event for each number.
    pub async fn emit(&self, subject: &str, numbers: Range<u32>) {
        let events = numbers.map(|n| self.client.emit(subject, numbered(n)));
        self.client.emit_all(events).await.expect("emits are confirmed");
    }

    /// Makes a call that a [`Journal`](super::Journal)'s handler answers with the same number.
    pub async fn call(&self, subject: &str, n: u32) -> Result<u32> {
        self.client.send(subject, numbered(n)).await.map(|reply: Numbered| reply.n)
    }

    pub async fn assert_answered(&self, subject: &str, n: u32) {
        let answer = self.call(subject, n).await.expect("a call is answered");
        assert_eq!(answer, n, "a call got another's answer");
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.outlet.identity().counters.get(counter)
    }

    /// `Ok` if it is ready, or else its problem.
    pub fn readiness(&self) -> Result<(), String> {
        self.outlet.transport().health().problem.map_or(Ok(()), Err)
    }

    pub fn operations(&self) -> &dyn Operations {
        self.outlet.transport().operations().expect("the transport has `Operations`")
    }

    pub async fn stop(&self) {
        self.stop_within(self.outlet.identity().settings.drain).await;
    }

    pub async fn stop_within(&self, drain: Duration) {
        self.try_stop(drain).await.expect("a replica stops cleanly");
    }

    pub async fn try_stop(&self, drain: Duration) -> Result<()> {
        let Some(Running { engine }) = self.running.lock().take() else { return Ok(()) };
        if let Some(engine) = engine {
            engine.drain(drain).await;
        }
        self.outlet.close().await
    }
}
