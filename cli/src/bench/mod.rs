//! `postroad bench`.

mod order;
mod workloads;

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use postroad::{Admin, Client, ErrorKind};
use serde::Serialize;

use crate::{
    broker::Broker,
    failure::{Failure, Outcome},
    text::{Output, json::Line, terminal},
};
use workloads::{Measured, Run};

/// Measure your own broker, in a scratch namespace that is deleted afterwards
#[derive(Args)]
#[command(after_help = "Examples:
  postroad bench events
  postroad bench drain --count 1000000 --json
  postroad bench calls --callers 1")]
pub struct Bench {
    workload: Workload,
    /// Messages of about 200 bytes [default: 200000 events; 5000 calls a caller, at most 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=100_000_000))]
    count: Option<u64>,
    /// Tasks that send, each one message at a time [default: 256; 64 for calls]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=100_000))]
    callers: Option<u64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// Emit and handle at once; timed until all are handled
    Events,
    /// Handle a waiting backlog; timed from the consumer's start
    Drain,
    /// Call a handler that echoes
    Calls,
}

impl Bench {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let (count, callers) = if self.workload == Workload::Calls {
            let callers = self.callers.unwrap_or(64);
            (self.count.unwrap_or((5000 * callers).min(100_000)), callers)
        } else {
            (self.count.unwrap_or(200_000), self.callers.unwrap_or(256))
        };
        // A dialect's streams are the fleet's, whatever the namespace.
        let url = broker.url.as_deref().unwrap_or_default();
        if url.contains("dialect=") && !url.contains("dialect=native") {
            let why =
                "bench would write into the fleet's own streams: leave `dialect` out of the URL";
            return Err(Failure::Misuse(why.into()));
        }
        let scratch = scratch_on(broker);
        let run = Run::new(&scratch, count, callers);
        let measure = async |client| self.measure(run, client, &scratch.namespace).await;
        let measured = scratch.with_client(measure).await?;
        Output::print(&self.report(count, callers, measured)).await
    }

    async fn measure(
        &self,
        mut run: Run<'_>,
        client: Client,
        namespace: &str,
    ) -> Outcome<Measured> {
        let signal = postroad::stop_signal()?;
        let spinner = terminal::spinner("measuring");
        let work = async {
            match self.workload {
                Workload::Events => run.events().await,
                Workload::Drain => run.drain(&client).await,
                Workload::Calls => run.calls().await,
            }
        };
        let measured = tokio::select! {
            measured = work => measured,
            () = signal => Err(Failure::new(ErrorKind::Shutdown, "stopped by a signal")),
        };
        spinner.set_message("cleaning up");
        let stopped = run.stop().await;
        if let Err(error) = Admin::new(&client).remove_namespace().await {
            tracing::warn!("the scratch namespace {namespace} is left on the broker: {error}");
        }
        let measured = measured?;
        stopped.and_then(|()| run.verify()).map(|()| measured)
    }

    fn report(&self, count: u64, callers: u64, measured: Measured) -> Vec<u8> {
        let Measured { elapsed, mut latencies } = measured;
        let seconds = elapsed.as_secs_f64();
        let per_second = (count as f64 / seconds).round() as u64;
        latencies.sort_unstable();
        let percentiles = percentile(&latencies, 50).zip(percentile(&latencies, 99));
        if self.json {
            let mut line = Line::new().field("workload", self.workload).field("count", count);
            line = line.field("callers", callers).field("seconds", seconds);
            line = line.field("per_second", per_second);
            if let Some((p50, p99)) = percentiles {
                line = line.field("p50_us", p50).field("p99_us", p99);
            }
            return line.end();
        }
        let (things, latency) = match percentiles {
            Some((p50, p99)) => ("calls", format!(", p50 {p50} µs, p99 {p99} µs")),
            None => ("events", String::new()),
        };
        format!("{count} {things} in {seconds:.2} s: {per_second} per second{latency}\n").into()
    }
}

fn scratch_on(broker: &Broker) -> Broker {
    let namespace = format!("bench-{:016x}", fastrand::u64(..));
    // The run's apps must share a broker, and a nameless one in memory is private.
    let is_private = broker.url.as_deref().is_some_and(|url| url.trim() == "memory://");
    let url = if is_private { Some(format!("memory://{namespace}")) } else { broker.url.clone() };
    Broker { url, namespace, ..broker.clone() }
}

/// By nearest rank, in microseconds.
fn percentile(sorted: &[Duration], percent: usize) -> Option<u128> {
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).map(Duration::as_micros)
}
