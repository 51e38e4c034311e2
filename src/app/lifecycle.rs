//! The steps of a start and of a stop, in their order.

use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, join_all};
use postroad_core::{
    Client, Component, Error, ErrorKind, HandlerError, Inbound, Outlet, Result, Settings, Stack,
    engine::{Engine, EngineParts, IsolationLock, RouteKind},
};
use postroad_interceptors::RouteTable;
use tokio::{sync::oneshot, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{Lifecycle, Monitor};

pub(super) type Hook =
    Box<dyn FnOnce(Client) -> BoxFuture<'static, Result<(), HandlerError>> + Send + Sync>;

/// All that has been started, and so has to be stopped.
pub(super) struct Resources {
    pub client: Client,
    pub monitor: Monitor,
    pub drain: Duration,
    hook_timeout: Duration,
    connected: Vec<Outlet>,
    components: Vec<Arc<dyn Component>>,
    engines: Vec<Engine>,
    stop_hooks: Vec<Hook>,
    backlog_polls: JoinSet<()>,
    #[cfg(feature = "http")]
    pub health_server: Option<crate::http::Server>,
}

impl Resources {
    pub fn new(client: Client, monitor: Monitor, settings: &Settings) -> Self {
        Self {
            client,
            monitor,
            drain: settings.drain,
            hook_timeout: settings.handler_timeout,
            connected: Vec::new(),
            components: Vec::new(),
            engines: Vec::new(),
            stop_hooks: Vec::new(),
            backlog_polls: JoinSet::new(),
            #[cfg(feature = "http")]
            health_server: None,
        }
    }

    /// Whether the app does more than send.
    fn has_work(&self) -> bool {
        #[cfg(feature = "http")]
        if self.health_server.is_some() {
            return true;
        }
        !(self.engines.is_empty() && self.components.is_empty() && self.stop_hooks.is_empty())
    }

    pub async fn connect(&mut self) -> Result<()> {
        let outlets = Outlet::all_of(&self.client);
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
        let isolation_lock = IsolationLock::default();
        for outlet in &self.connected {
            let (service, transport) = (outlet.identity().service.as_str(), outlet.name());
            let routes = table.routes_on(transport);
            for route in &routes {
                let kind = if route.kind == RouteKind::Event { "event" } else { "request" };
                tracing::info!(service, transport, "{kind} {} -> {}", route.pattern, route.name);
            }
            if !routes.is_empty() {
                let mut parts =
                    EngineParts::new(self.client.clone(), transport, routes, stack_for(outlet));
                parts.isolation_lock = isolation_lock.clone();
                self.engines.push(Engine::start(parts).await?);
                let poll = self.monitor.clone().poll_backlog(transport.into());
                self.backlog_polls
                    .spawn(outlet.identity().supervisor.watch("the backlog's poll", poll));
            }
        }
        self.stop_hooks = stop_hooks;
        self.monitor.enter(Lifecycle::Running);
        Ok(())
    }

    /// Keeps the app until it is `asked` to stop, is dropped, or one of its tasks dies.
    pub async fn run(mut self, mut asked: oneshot::Receiver<Duration>) -> Result<()> {
        let drain = tokio::select! {
            drain = &mut asked => match drain {
                Ok(drain) => drain,
                Err(_) if self.has_work() => self.drain,
                // The clients of an app that only sends outlive it.
                Err(_) => return Ok(()),
            },
            () = self.monitor.task_died() => {
                let stopped = self.stop_work(self.drain).await;
                // The health server stays, to tell the liveness probe why.
                let _ = asked.await;
                return stopped;
            }
        };
        self.stop(drain).await
    }

    pub async fn stop(mut self, drain: Duration) -> Result<()> {
        let stopped = self.stop_work(drain).await;
        #[cfg(feature = "http")]
        if let Some(server) = self.health_server {
            server.stop().await;
        }
        stopped
    }

    async fn stop_work(&mut self, drain: Duration) -> Result<()> {
        self.monitor.enter(Lifecycle::Stopping);
        join_all(self.engines.drain(..).map(|engine| engine.drain(drain))).await;
        let mut results = Vec::new();
        for hook in self.stop_hooks.drain(..) {
            results.push(run_hook("stop", hook, &self.client, self.hook_timeout).await);
        }
        let stop_component = |component: Arc<dyn Component>| {
            run_user_code("a component's stop".into(), Duration::MAX, async move {
                component.stop().await;
                Ok(())
            })
        };
        results.extend(join_all(self.components.drain(..).map(stop_component)).await);
        self.backlog_polls.abort_all();
        self.monitor.retire_breakers();
        results.extend(join_all(self.connected.iter().map(Outlet::close)).await);
        self.monitor.enter(Lifecycle::Stopped);
        results.into_iter().collect()
    }
}

async fn run_hook(when: &str, hook: Hook, client: &Client, limit: Duration) -> Result<()> {
    let client = client.clone();
    run_user_code(format!("a {when} hook"), limit, async move { hook(client).await }).await
}

/// Runs `work` in a task, which keeps every panic in it from the rest of the start or stop.
async fn run_user_code(
    what: String,
    limit: Duration,
    work: impl Future<Output = Result<(), HandlerError>> + Send + 'static,
) -> Result<()> {
    let task =
        AbortOnDropHandle::new(tokio::spawn(tokio::time::timeout(limit, work).in_current_span()));
    let cause = match task.await {
        Ok(Ok(Ok(()))) => return Ok(()),
        Ok(Ok(Err(error))) => error.to_string(),
        Ok(Err(_)) => format!("it timed out after {limit:?}"),
        Err(_) => "it panicked".into(),
    };
    Err(Error::new(ErrorKind::HandlerError, format_args!("{what} failed: {cause}")))
}
