//! The steps of a start and of a stop, in their order.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use postroad_core::{
    Client, Component, Error, ErrorKind, HandlerError, Inbound, Outlet, Result, Stack,
    engine::{Engine, EngineParts, RouteKind, SoloTurn},
};
use postroad_interceptors::RouteTable;
use tokio::task::JoinSet;

use crate::{Lifecycle, Monitor};

pub(super) type Hook =
    Box<dyn FnOnce(Client) -> BoxFuture<'static, Result<(), HandlerError>> + Send + Sync>;

/// All that has been started, and so has to be stopped.
pub(super) struct Parts {
    client: Client,
    monitor: Monitor,
    hook_timeout: Duration,
    connected: Vec<Outlet>,
    components: Vec<Arc<dyn Component>>,
    engines: Vec<Engine>,
    stop_hooks: Vec<Hook>,
    backlog_polls: JoinSet<()>,
    #[cfg(feature = "http")]
    pub health_server: Option<crate::http::Server>,
}

impl Parts {
    pub fn new(client: Client, monitor: Monitor, hook_timeout: Duration) -> Self {
        let (connected, components, engines, stop_hooks, backlog_polls) = Default::default();
        Self {
            client,
            monitor,
            hook_timeout,
            connected,
            components,
            engines,
            stop_hooks,
            backlog_polls,
            #[cfg(feature = "http")]
            health_server: None,
        }
    }

    /// Whether the app does more than send.
    pub fn has_work(&self) -> bool {
        #[cfg(feature = "http")]
        if self.health_server.is_some() {
            return true;
        }
        !(self.engines.is_empty() && self.components.is_empty() && self.stop_hooks.is_empty())
    }

    pub async fn connect(&mut self) -> Result<()> {
        let outlets = self.client.outlets();
        let inits = outlets.iter().map(|outlet| outlet.transport().init(outlet.identity()));
        let mut first_error = Ok(());
        for (outlet, result) in outlets.iter().zip(join_all(inits).await) {
            if result.is_ok() {
                self.connected.push(outlet.clone());
            }
            first_error = first_error.and(result);
        }
        first_error
    }

    pub async fn start_components(&mut self, components: Vec<Arc<dyn Component>>) -> Result<()> {
        for component in components {
            component.start(&self.client).await?;
            self.components.push(component);
        }
        Ok(())
    }

    pub async fn run_start_hooks(&self, hooks: Vec<Hook>) -> Result<()> {
        for hook in hooks {
            run_hook("start", hook, &self.client, Duration::MAX).await?;
        }
        Ok(())
    }

    /// The last step of a start. Only an app that got this far runs its stop hooks.
    pub async fn listen(
        &mut self,
        table: &RouteTable,
        stack_for: impl Fn(&Outlet) -> Stack<Inbound>,
        stop_hooks: Vec<Hook>,
    ) -> Result<()> {
        let solo_turn = SoloTurn::default();
        for outlet in &self.connected {
            let (service, transport) = (outlet.identity().service.as_str(), outlet.name());
            let routes = table.routes_on(transport);
            for route in &routes {
                let kind = if route.kind == RouteKind::Event { "event" } else { "request" };
                tracing::info!(service, transport, "{kind} {} -> {}", route.pattern, route.name);
            }
            if !routes.is_empty() {
                let (client, stack, solo_turn) =
                    (self.client.clone(), stack_for(outlet), solo_turn.clone());
                let parts =
                    EngineParts { client, transport: transport.into(), routes, stack, solo_turn };
                self.engines.push(Engine::start(parts).await?);
                self.backlog_polls.spawn(self.monitor.clone().poll_backlog(transport.into()));
            }
        }
        self.stop_hooks = stop_hooks;
        self.monitor.enter(Lifecycle::Running);
        Ok(())
    }

    pub async fn stop(self, drain: Duration) -> Result<()> {
        self.monitor.enter(Lifecycle::Stopping);
        join_all(self.engines.into_iter().map(|engine| engine.drain(drain))).await;
        let mut first_error = Ok(());
        for hook in self.stop_hooks {
            first_error =
                first_error.and(run_hook("stop", hook, &self.client, self.hook_timeout).await);
        }
        join_all(self.components.iter().map(|component| component.stop())).await;
        drop(self.backlog_polls);
        self.monitor.retire_breakers();
        let closed = join_all(self.connected.iter().map(Outlet::close)).await;
        self.monitor.enter(Lifecycle::Stopped);
        #[cfg(feature = "http")]
        if let Some(server) = self.health_server {
            server.stop().await;
        }
        closed.into_iter().fold(first_error, Result::and)
    }
}

async fn run_hook(when: &str, hook: Hook, client: &Client, limit: Duration) -> Result<()> {
    let run = AssertUnwindSafe(async { hook(client.clone()).await }).catch_unwind();
    let cause = match tokio::time::timeout(limit, run).await {
        Ok(Ok(Ok(()))) => return Ok(()),
        Ok(Ok(Err(error))) => error.to_string(),
        Ok(Err(_)) => "it panicked".into(),
        Err(_) => format!("it timed out after {limit:?}"),
    };
    Err(Error::new(ErrorKind::HandlerError, format_args!("a {when} hook failed: {cause}")))
}
