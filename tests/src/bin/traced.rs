//! One order's way through a gateway and a worker, for the tests of traces and logs.
//!
//! The gateway calls `order.create`. The worker emits `order.created` through its outbox, fails
//! twice at it, and bridges it to a second broker as `audit.recorded`. Then both exit.

use std::{sync::Arc, time::Duration};

use clap::Parser;
use opentelemetry::{
    KeyValue,
    baggage::BaggageExt,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use postroad::{
    App, AppBuilder, Backoff, BoxError, Client, Context, HandlerError, Router, State, Tracing,
    outbox::{EmitWithin, Outbox},
};
use postroad_testbed::eventually;
use tokio::sync::Notify;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Parser)]
struct Options {
    url: String,
    namespace: String,
    #[arg(long)]
    gateway: bool,
    /// Runs the worker, with its outbox in this database.
    #[arg(long)]
    worker: Option<String>,
    /// Turns tracing on, and exports to this endpoint.
    #[arg(long)]
    collector: Option<String>,
    /// The share of new traces to sample.
    #[arg(long, default_value_t = 1.0)]
    ratio: f64,
    /// The filter of the OpenTelemetry layer.
    #[arg(long, default_value = "info,postroad::message=off")]
    filter: Targets,
    #[arg(long)]
    link_events: bool,
}

#[derive(Clone)]
struct Worker {
    outbox: Outbox,
    done: Arc<Notify>,
}

/// Logs what the code at `place` sees of its trace.
fn report(place: &str) {
    let context = opentelemetry::Context::current();
    let trace = context.span().span_context().trace_id();
    let tenant = context.baggage().get("tenant").map_or("none", |tenant| tenant.as_str());
    tracing::warn!(%trace, tenant, "at {place}");
}

async fn create(State(worker): State<Worker>, client: Client) -> Result<(), HandlerError> {
    report("create");
    let mut transaction = worker.outbox.pool().begin().await?;
    client.emit("order.created", ()).within(&mut transaction).await?;
    Ok(transaction.commit().await?)
}

async fn bridge(context: Context, client: Client) -> Result<(), HandlerError> {
    tracing::info_span!("own work").in_scope(|| report("bridge"));
    match context.attempt() {
        1 => return Err("the ledger is busy".into()),
        2 => panic!("the ledger is on fire"),
        _ => {}
    }
    client.transport("far").emit("audit.recorded", ()).headers(context.headers()).await?;
    Ok(())
}

async fn audit(State(worker): State<Worker>, context: Context) {
    report(&format!("audit of {}", context.id()));
    worker.done.notify_one();
}

async fn start_worker(app: AppBuilder, database: &str, done: Arc<Notify>) -> Result<App, BoxError> {
    let outbox = Outbox::connect(database).await?;
    let routes = Router::new()
        .request("order.create", create)
        .event("order.*", bridge)
        .merge(Router::new().transport("far").event("audit.recorded", audit));
    let app = app
        .named_transport("far", postroad::transport("memory://")?)
        .backoff(Backoff::fixed(Duration::from_millis(10)))
        .component(outbox.relay())
        .routes(routes.with_state(Worker { outbox, done }));
    Ok(app.start().await?)
}

async fn check_out(gateway: &App) -> postroad::Result<()> {
    let span = tracing::info_span!("checkout");
    let baggage = opentelemetry::Context::new().with_baggage([KeyValue::new("tenant", "acme inc")]);
    // It fails where tracing is off.
    let _ = span.set_parent(baggage);
    let call = async {
        report("checkout");
        gateway.client().send("order.create", ()).await
    };
    call.instrument(span).await
}

#[tokio::main]
async fn run(options: &Options, tracing: Option<Tracing>) -> Result<(), BoxError> {
    let app = |service| -> postroad::Result<_> {
        let app = App::builder(service).namespace(&options.namespace);
        let app = app.transport(postroad::transport(&options.url)?);
        Ok(tracing.clone().into_iter().fold(app, AppBuilder::tracing))
    };
    let (done, mut worker) = (Arc::new(Notify::new()), None);
    if let Some(database) = &options.worker {
        worker = Some(start_worker(app("orders")?, database, Arc::clone(&done)).await?);
        println!("the worker is ready");
    }
    if options.gateway {
        let gateway = app("gateway")?.start().await?;
        check_out(&gateway).await?;
        gateway.shutdown().await?;
    }
    if let Some(worker) = worker {
        done.notified().await;
        eventually("the relay has counted its row", || worker.metrics().outbox.published > 0).await;
        println!("{}{}", worker.monitor().prometheus(), serde_json::to_string(&worker.metrics())?);
        worker.shutdown().await?;
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let options = Options::parse();
    let logs = tracing_subscriber::fmt::layer().with_ansi(false);
    let subscriber =
        tracing_subscriber::registry().with(logs.with_filter("warn".parse::<Targets>()?));
    let Some(collector) = &options.collector else {
        subscriber.init();
        return run(&options, None);
    };
    let exporter = SpanExporter::builder().with_http().with_endpoint(collector).build()?;
    let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(options.ratio)));
    let provider = SdkTracerProvider::builder().with_sampler(sampler);
    let provider = provider.with_batch_exporter(exporter).build();
    let traces = tracing_opentelemetry::layer().with_tracer(provider.tracer("traced"));
    subscriber.with(traces.with_filter(options.filter.clone())).init();

    let tracing = Tracing::new(&provider);
    run(&options, Some(if options.link_events { tracing.link_events() } else { tracing }))?;
    if let Err(error) = provider.shutdown() {
        println!("the export failed: {error}");
    }
    Ok(())
}
