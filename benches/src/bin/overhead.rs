//! What metrics, the circuit breaker, logging and unsampled tracing cost in the events workload.
//!
//! `cargo run --release -p postroad-benches --bin overhead`. It starts a Redis of its own. Each run
//! is a fresh process, since a process has one subscriber, and the set-ups take turns.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clap::{Parser, ValueEnum};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use postroad::{App, AppBuilder, BoxError, Json, Router, State};
use postroad_testbed::Redis;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, task::JoinSet};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

const SENDERS: u64 = 256;

#[derive(Parser)]
struct Options {
    /// The set-ups to compare. Default: all.
    setups: Vec<Setup>,
    /// Events in each run.
    #[arg(long, default_value_t = 200_000)]
    count: u64,
    /// Runs of each set-up.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Runs the first set-up once on this broker, and prints its rate.
    #[arg(long, hide = true)]
    once: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Setup {
    /// No metrics, breaker or subscriber.
    Bare,
    /// Metrics and the breaker.
    Default,
    /// The default, with tracing that samples nothing.
    Traced,
    /// The same, with an OpenTelemetry layer that does not filter out `postroad::message`.
    TracedUnfiltered,
    /// The default, with a log subscriber.
    Logged,
    /// A log subscriber, and tracing that samples nothing.
    LoggedTraced,
}

impl Setup {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// The set-up that this one adds something to.
    fn baseline(self) -> Option<Self> {
        match self {
            Self::Bare => None,
            Self::Default => Some(Self::Bare),
            Self::Traced | Self::TracedUnfiltered | Self::Logged => Some(Self::Default),
            Self::LoggedTraced => Some(Self::Logged),
        }
    }

    fn apply(self, app: AppBuilder) -> Result<AppBuilder, BoxError> {
        let filter = match self {
            Self::Bare => return Ok(app.metrics(false).circuit_breaker(None)),
            Self::Default => return Ok(app),
            Self::Logged => None,
            Self::TracedUnfiltered => Some("info"),
            Self::Traced | Self::LoggedTraced => Some("info,postroad::message=off"),
        };
        let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(0.0)));
        let provider = SdkTracerProvider::builder().with_sampler(sampler).build();
        let traces = filter.map(str::parse::<Targets>).transpose()?.map(|filter| {
            tracing_opentelemetry::layer().with_tracer(provider.tracer("bench")).with_filter(filter)
        });
        let logs = tracing_subscriber::fmt::layer().with_writer(std::io::sink);
        let logs = logs.with_filter("info".parse::<Targets>()?);
        let logs = matches!(self, Self::Logged | Self::LoggedTraced).then_some(logs);
        let layers = [traces.map(Layer::boxed), logs.map(Layer::boxed)];
        tracing_subscriber::registry().with(Vec::from_iter(layers.into_iter().flatten())).init();
        Ok(if filter.is_some() { app.tracing(&provider) } else { app })
    }
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    customer: String,
    items: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
    cents: u32,
}

#[derive(Default)]
struct Tally {
    remaining: AtomicU64,
    checksum: AtomicU64,
    done: Notify,
}

async fn handle(State(tally): State<Arc<Tally>>, Json(order): Json<Order>) {
    tally.checksum.fetch_add(order.id, Relaxed);
    if tally.remaining.fetch_sub(1, Relaxed) == 1 {
        tally.done.notify_one();
    }
}

/// Events a second, from the first emit until the last is handled.
#[tokio::main]
async fn run_once(setup: Setup, url: &str, count: u64) -> Result<f64, BoxError> {
    let tally = Arc::new(Tally { remaining: count.into(), ..Tally::default() });
    let routes = Router::new().event("order.created", handle).with_state(Arc::clone(&tally));
    let app = App::builder("bench").transport(postroad::transport(url)?).routes(routes);
    let app = setup.apply(app)?.start().await?;

    let started = Instant::now();
    let mut senders = JoinSet::new();
    for first in 0..SENDERS {
        let client = app.client();
        senders.spawn(async move {
            let item = |n| Item { sku: format!("SKU-0000{n}"), quantity: n, cents: 1250 * n };
            let items = (1..=3).map(item).collect();
            let mut order = Order { id: 0, customer: "customer-0000042".into(), items };
            for id in (first..count).step_by(SENDERS as usize) {
                order.id = id;
                client.emit("order.created", &order).await?;
            }
            Ok(())
        });
    }
    senders.join_all().await.into_iter().collect::<postroad::Result<()>>()?;
    tokio::time::timeout(Duration::from_secs(60), tally.done.notified()).await?;
    let rate = count as f64 / started.elapsed().as_secs_f64();

    app.shutdown().await?;
    if tally.remaining.load(Relaxed) != 0 || tally.checksum.load(Relaxed) != (0..count).sum::<u64>()
    {
        return Err("the handler did not see each event once".into());
    }
    Ok(rate)
}

fn run_in_child(setup: Setup, redis: &Redis, count: u64) -> Result<f64, BoxError> {
    redis.cli(["FLUSHALL"]);
    let output = Command::new(std::env::current_exe()?)
        .args([&setup.name(), "--once", &redis.url(), "--count", &count.to_string()])
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
}

fn main() -> Result<(), BoxError> {
    let Options { mut setups, count, rounds, once } = Options::parse();
    if setups.is_empty() {
        setups = Setup::value_variants().into();
    }
    if let Some(url) = once {
        println!("{}", run_once(setups[0], &url, count)?);
        return Ok(());
    }

    let redis = Redis::start();
    let mut rates = vec![Vec::new(); setups.len()];
    for _ in 0..rounds {
        for (setup, rates) in setups.iter().zip(&mut rates) {
            rates.push(run_in_child(*setup, &redis, count)?);
        }
    }
    rates.iter_mut().for_each(|rates| rates.sort_by(f64::total_cmp));
    let median = |rates: &[f64]| rates[rates.len() / 2];
    println!("{:<18} {:>9} {:>9} {:>9}  cost", "set-up", "median/s", "least", "most");
    for (setup, own) in setups.iter().zip(&rates) {
        let (name, least, most) = (setup.name(), own[0], own[own.len() - 1]);
        let baseline = setups.iter().position(|&other| Some(other) == setup.baseline());
        let cost = baseline.map_or(String::new(), |baseline| {
            let percent = 100.0 * (1.0 - median(own) / median(&rates[baseline]));
            format!("{percent:.1}% of {}", setups[baseline].name())
        });
        println!("{name:<18} {:>9.0} {least:>9.0} {most:>9.0}  {cost}", median(own));
    }
    Ok(())
}
