//! Describing an app, and checking the description.

use std::{pin::pin, sync::Arc, time::Duration};

use postroad_core::{
    Attempts, Backoff, Client, Component, DEFAULT_TRANSPORT, Error, ErrorKind, HandlerError,
    Inbound, Outbound, Outlet, Result, Settings, StartFrom,
    transport::{DynTransport, Identity, IntoTransport},
};
use postroad_interceptors::{Layers, MessageLayer, Router, Routes};
use scopeguard::ScopeGuard;

use super::{
    App,
    lifecycle::{Hook, Resources},
    observing::Observing,
};
use crate::{Monitor, monitor::MonitoredTransport, stop_signal};

/// Describes an [`App`]. The order of calls matters only among layers and among hooks.
#[must_use = "an app does nothing until `start` is awaited"]
pub struct AppBuilder {
    service: String,
    settings: Settings,
    transports: Vec<(String, DynTransport)>,
    router: Router,
    inbound: Layers<Inbound>,
    outbound: Layers<Outbound>,
    components: Vec<Arc<dyn Component>>,
    start_hooks: Vec<Hook>,
    stop_hooks: Vec<Hook>,
    pub(super) observing: Observing,
}

macro_rules! setters {
    ($($name:ident: $value:ty,)*) => {$(
        #[doc = concat!("Sets [`Settings::", stringify!($name), "`].")]
        pub fn $name(mut self, value: $value) -> Self {
            self.settings.$name = value.into();
            self
        }
    )*};
}

impl AppBuilder {
    pub(super) fn new(service: String) -> Self {
        Self {
            service,
            settings: Settings::default(),
            transports: Vec::new(),
            router: Router::new(),
            inbound: Layers::default(),
            outbound: Layers::default(),
            components: Vec::new(),
            start_hooks: Vec::new(),
            stop_hooks: Vec::new(),
            observing: Observing::default(),
        }
    }

    /// Adds the transport named `default`.
    pub fn transport(self, transport: impl IntoTransport) -> Self {
        self.named_transport(DEFAULT_TRANSPORT, transport)
    }

    /// Adds a transport that routers and clients choose by `name`.
    pub fn named_transport(
        mut self,
        name: impl Into<String>,
        transport: impl IntoTransport,
    ) -> Self {
        self.transports.push((name.into(), transport.into_transport()));
        self
    }

    /// Adds handlers. An app with none only sends.
    pub fn routes(mut self, router: impl Routes) -> Self {
        self.router = self.router.merge(router.into());
        self
    }

    /// Describes the routes added so far in AsyncAPI 3. `version` is the service's own.
    #[cfg(feature = "asyncapi")]
    pub fn asyncapi(&self, version: impl Into<String>) -> crate::AsyncApi {
        crate::AsyncApi::new(&self.service, version).routes(&self.router)
    }

    /// Adds a layer around every attempt of every handler. The first added sees a message first.
    ///
    /// Events share one instance of it, and each request route has its own. So a limit that slow
    /// events have used up holds up no call.
    pub fn inbound_layer(mut self, layer: impl MessageLayer<Inbound>) -> Self {
        self.inbound.push(layer);
        self
    }

    /// Adds a layer around every emit and call, once for each transport.
    pub fn outbound_layer(mut self, layer: impl MessageLayer<Outbound>) -> Self {
        self.outbound.push(layer);
        self
    }

    /// Adds background work that starts and stops with the app, such as an outbox's relay.
    pub fn component(mut self, component: impl Component) -> Self {
        self.components.push(Arc::new(component));
        self
    }

    /// Runs `hook` when the app can send but does not yet listen. Its error fails the start.
    pub fn on_start<F>(mut self, hook: impl FnOnce(Client) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.start_hooks.push(Box::new(|client| Box::pin(hook(client))));
        self
    }

    /// Runs `hook` after the drain, while the app can still send, for at most the handler timeout.
    pub fn on_stop<F>(mut self, hook: impl FnOnce(Client) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.stop_hooks.push(Box::new(|client| Box::pin(hook(client))));
        self
    }

    /// Replaces every setting.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    setters! {
        namespace: impl Into<String>,
        call_timeout: Duration,
        handler_timeout: Duration,
        publish_timeout: Duration,
        drain: Duration,
        lease: Duration,
        attempts: impl Into<Attempts>,
        backoff: impl Into<Backoff>,
        concurrency: usize,
        max_message_size: usize,
        max_waiting: usize,
        max_waiting_bytes: usize,
        start_from: StartFrom,
    }

    /// Checks the description, connects, runs the start hooks and begins to listen.
    pub async fn start(self) -> Result<App> {
        self.start_unless(std::future::pending()).await
    }

    /// Starts the app and runs it as [`App::run_until_signal`] does.
    ///
    /// It listens for signals from before the start. One that comes during the start cancels that,
    /// and stops what had started; the stop hooks do not run then.
    pub async fn run_until_signal(self) -> Result<()> {
        let mut signal = pin!(stop_signal()?);
        match self.start_unless(&mut signal).await {
            Ok(app) => app.run_until(signal).await,
            Err(error) if error.kind() == ErrorKind::Shutdown => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Like [`start`](Self::start), but if `stop` ends first, it stops what had started and fails
    /// with `SHUTDOWN`.
    pub async fn start_unless(self, stop: impl Future<Output = ()>) -> Result<App> {
        let monitored = self.outlets()?;
        let client = Outlet::client(monitored.iter().map(|monitored| monitored.outlet.clone()));
        let table = self.router.resolve()?;
        for (transport, route) in table.routes() {
            route.check(&self.settings)?;
            Outlet::of(&client.transport(transport)).map_err(|error| {
                Error::new(
                    error.kind(),
                    format_args!("route {}: {}", route.pattern, error.message()),
                )
            })?;
        }
        let stack = table.stack_under(&self.inbound);
        let monitor = Monitor::new(&self.service, monitored, self.components.clone());
        let resources = Resources::new(client, monitor, &self.settings);
        // A start that is dropped midway stops in the background.
        let mut resources = scopeguard::guard(resources, |resources| {
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(resources.stop(Duration::ZERO));
            }
        });
        let started = async {
            #[cfg(feature = "http")]
            if let Some(address) = &self.observing.health_address {
                resources.health_server =
                    Some(crate::http::Server::start(address, &resources.monitor).await?);
            }
            resources.connect().await?;
            resources.start_components(self.components).await?;
            resources.run_start_hooks(self.start_hooks).await?;
            let stack_for = |outlet: &Outlet| self.observing.inbound(outlet, stack.clone());
            resources.listen(&table, stack_for, self.stop_hooks).await
        };
        let started = tokio::select! {
            biased;
            () = stop => Err(Error::new(ErrorKind::Shutdown, "the app was stopped during its start")),
            started = started => started,
        };
        let app = App::running(ScopeGuard::into_inner(resources));
        match started {
            Ok(()) => Ok(app),
            Err(error) => {
                // What went wrong first is what the user needs to hear.
                let _ = app.shutdown_within(Duration::ZERO).await;
                Err(error)
            }
        }
    }

    fn outlets(&self) -> Result<Vec<MonitoredTransport>> {
        if self.service.is_empty() {
            let fix = "the app has no service name: pass one to `App::builder`";
            return Err(Error::new(ErrorKind::InvalidConfig, fix));
        }
        if self.transports.is_empty() {
            // The name and settings of an app with no transport must be valid too.
            Identity::new(&self.service, self.settings.clone())?;
        }
        let mut outlets = Vec::<MonitoredTransport>::new();
        for (name, transport) in &self.transports {
            let same = |outlet: &&Outlet| {
                outlet.name() == name || Arc::ptr_eq(outlet.transport(), transport)
            };
            if let Some(other) = outlets.iter().map(|monitored| &monitored.outlet).find(same) {
                let other = other.name();
                return Err(Error::new(
                    ErrorKind::InvalidConfig,
                    format_args!(
                        "transport {other:?} was added twice: give each its own instance, and its \
                         own name with `named_transport`"
                    ),
                ));
            }
            // Each transport has its own replica id, since two of them may lead to one broker.
            let identity = Identity::on(&**transport, &self.service, self.settings.clone())?;
            outlets.push(self.observing.outlet(name, transport, identity, &self.outbound)?);
        }
        Ok(outlets)
    }
}
