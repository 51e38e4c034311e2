//! Postroad, through the API that its users have.

use futures::future::try_join_all;
use postroad::{App, Client, Context, HandlerError, Json, Router};
use postroad_workload::{Contender, Job, Order, Result, Role, Settings, handle, handle_reply, job};
use tokio::sync::Mutex;

const SERVICE: &str = "orders";

pub(crate) struct Service {
    settings: &'static Settings,
    client: Client,
    subjects: Vec<String>,
    headers: Vec<(String, String)>,
    apps: Mutex<Vec<App>>,
}

impl Contender for Service {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        let settings = &job.settings;
        let apps = if role.handles() {
            start_services(job).await?
        } else {
            let sender = start_app(job, "shop", Router::new()).await?;
            // A backlog is kept for a service that has run before. Kafka keeps it for anyone.
            if job.scheme_and_address().0 != "kafka" {
                stop_all(start_services(job).await?).await?;
            }
            vec![sender]
        };
        let client = apps.first().ok_or("there must be at least one service")?.client();
        let header = |number| (format!("x-header-{number}"), format!("the value of {number}"));
        Ok(Self {
            settings,
            client: if settings.to_service { client.to(SERVICE) } else { client },
            subjects: event_routes(settings).into_iter().map(|(_, subject)| subject).collect(),
            headers: (0..settings.headers).map(header).collect(),
            apps: Mutex::new(apps),
        })
    }

    async fn send(&self, order: &Order) -> Result {
        if self.settings.workload.is_calls() {
            let mut call = self.client.send::<Order>("order.echo", order);
            for (name, value) in &self.headers {
                call = call.header(name, value);
            }
            return handle_reply(order, &call.await?);
        }
        let subject = if self.settings.wants(order.id) {
            &self.subjects[order.id as usize % self.subjects.len()]
        } else {
            "order.viewed"
        };
        let mut event = self.client.emit(subject, order);
        if let Some(keys) = self.settings.keys {
            event = event.key(order.id % keys);
        }
        for (name, value) in &self.headers {
            event = event.header(name, value);
        }
        event.await?;
        Ok(())
    }

    async fn stop(&self) -> Result {
        stop_all(std::mem::take(&mut *self.apps.lock().await)).await
    }
}

async fn on_order(Json(order): Json<Order>) {
    handle(&order).await;
}

async fn on_order_failing(context: Context, Json(order): Json<Order>) -> Result<(), HandlerError> {
    let fails = job().settings.fails_one_in.is_some_and(|period| order.id.is_multiple_of(period));
    if fails && context.attempt() == 1 {
        return Err(HandlerError::new("BUSY", "try again"));
    }
    handle(&order).await;
    Ok(())
}

async fn echo(order: Json<Order>) -> Json<Order> {
    order
}

/// Patterns, each with a subject that it alone matches.
fn event_routes(settings: &Settings) -> Vec<(String, String)> {
    let Some(count) = settings.routes else {
        return vec![("order.created".into(), "order.created".into())];
    };
    let route = |number| match number % 3 {
        0 => format!("order.kind{number}.*"),
        1 => format!("order.*.kind{number}"),
        _ => format!("order.*.kind{number}.*"),
    };
    (0..count).map(route).map(|pattern| (pattern.clone(), pattern.replace('*', "eu"))).collect()
}

fn router(settings: &Settings) -> Router {
    if settings.workload.is_calls() {
        return Router::new().request("order.echo", echo);
    }
    event_routes(settings).into_iter().fold(Router::new(), |router, (pattern, _)| {
        match settings.fails_one_in {
            Some(_) => router.event(pattern, on_order_failing),
            None => router.event(pattern, on_order),
        }
    })
}

/// Starts every replica of every service.
async fn start_services(job: &Job) -> Result<Vec<App>> {
    let others = (1..job.settings.services.unwrap_or(1)).map(|number| format!("{SERVICE}{number}"));
    let names: Vec<_> = [SERVICE.to_owned()].into_iter().chain(others).collect();
    let replicas = job.settings.consumers.unwrap_or(1);
    let apps = names.iter().flat_map(|name| std::iter::repeat_n(name, replicas));
    try_join_all(apps.map(|name| start_app(job, name, router(&job.settings)))).await
}

async fn start_app(job: &Job, service: &str, routes: Router) -> Result<App> {
    let mut app = App::builder(service).transport(postroad::transport(&job.url)?);
    if let Some(at_once) = job.settings.concurrency {
        app = app.concurrency(at_once);
    }
    Ok(app.namespace(&job.name).routes(routes).start().await?)
}

async fn stop_all(apps: Vec<App>) -> Result {
    try_join_all(apps.into_iter().map(App::shutdown)).await?;
    Ok(())
}
