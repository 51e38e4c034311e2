//! Running a job and timing it.

use std::{
    fmt::Display,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use crate::{
    Job, Order, Result, Step, Workload, fail, job,
    order::FIRST_ID,
    tally::{Totals, first_handler, tally},
    usage::{Usage, peak_megabytes},
};

/// A framework, set up for a [`Job`].
pub trait Contender: Send + Sync + Sized + 'static {
    /// Connects and, if `role` handles, starts consumers that call [`handle`](crate::handle) or echo.
    fn start(job: &'static Job, role: Role) -> impl Future<Output = Result<Self>>;

    /// Emits `order` and waits for the broker's confirmation, or makes a call and gives its reply
    /// to [`handle_reply`](crate::handle_reply).
    fn send(&self, order: &Order) -> impl Future<Output = Result> + Send;

    /// Stops cleanly, if that is to be measured. Otherwise the process just ends.
    fn stop(&self) -> impl Future<Output = Result> {
        async { Ok(()) }
    }
}

/// What a contender is started for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// To write a backlog.
    Send,
    /// To handle a backlog.
    Handle,
    /// To handle what it sends.
    Both,
}

impl Role {
    /// Whether consumers are needed.
    pub fn handles(self) -> bool {
        self != Self::Send
    }
}

/// What one run measured.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    /// Messages sent, or taken from the backlog, each second.
    pub per_second: f64,
    /// The median wait for a reply, or for the confirmation of an emit.
    pub p50_us: Option<f64>,
    /// The 99th percentile of that wait.
    pub p99_us: Option<f64>,
    /// This process's CPU time for each message.
    pub client_cpu_us: f64,
    /// The broker's CPU time for each message.
    pub broker_cpu_us: f64,
    /// This process's peak resident memory.
    pub peak_mb: f64,
    /// How long the contender's start took.
    pub start_ms: f64,
    /// How long its stop took.
    pub stop_ms: f64,
}

/// Runs this process's job on `C`, prints the outcome and exits.
pub fn run<C: Contender>() -> ! {
    let job = job();
    let single = job.settings.current_thread;
    let mut builder =
        if single { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.enable_all().build().unwrap_or_else(|error| fail(error));
    runtime.block_on(run_step::<C>(job)).unwrap_or_else(|error| fail(error));
    std::process::exit(0)
}

/// Spawns a task whose failure ends the run.
pub fn spawn_vital<E: Display>(task: impl Future<Output = Result<(), E>> + Send + 'static) {
    tokio::spawn(async { task.await.unwrap_or_else(|error| fail(error)) });
}

async fn run_step<C: Contender>(job: &'static Job) -> Result {
    let mut filler = None;
    if job.step != Step::Measure && job.settings.workload.has_backlog() {
        filler = Some(fill::<C>(job).await?);
    }
    if job.step != Step::Fill {
        println!("{}", serde_json::to_string(&measure::<C>(job).await?)?);
    }
    match filler {
        Some(filler) => filler.stop().await,
        None => Ok(()),
    }
}

/// Starts a contender that is never dropped: some peers take seconds over that.
async fn start<C: Contender>(job: &'static Job, role: Role) -> Result<&'static C> {
    Ok(Box::leak(Box::new(C::start(job, role).await?)))
}

async fn fill<C: Contender>(job: &'static Job) -> Result<&'static C> {
    const BYTES_UNDER_WAY: usize = 16 << 20;
    let tasks = (BYTES_UNDER_WAY / Order::of_size(job.settings.payload).json_len()).clamp(1, 4096);
    let filler = start(job, Role::Send).await?;
    send_all(filler, FIRST_ID..FIRST_ID + job.settings.count, tasks).await?;
    Ok(filler)
}

async fn measure<C: Contender>(job: &'static Job) -> Result<Outcome> {
    let settings = &job.settings;
    let (role, tasks, warm_up) = match settings.workload {
        Workload::Drain | Workload::Slow => (Role::Handle, 0, 0),
        Workload::Events => (Role::Both, 256, settings.count.div_ceil(10)),
        Workload::Calls => (Role::Both, 64, settings.count.div_ceil(4)),
        Workload::Latency => (Role::Both, 1, settings.count.div_ceil(4)),
    };
    let timed = FIRST_ID + warm_up..FIRST_ID + warm_up + settings.count;
    let all = Totals::expected(settings, FIRST_ID..timed.end);

    let mut begin = Usage::now()?;
    let contender = start::<C>(job, role).await?;
    let start_time = begin.at.elapsed();
    let mut waits = Vec::new();
    if role == Role::Both {
        // Once these are handled, every connection is open and the group is joined.
        send_all(contender, FIRST_ID..timed.start, tasks).await?;
        tally().reach(Totals::expected(settings, FIRST_ID..timed.start)).await?;
        begin = Usage::now()?;
        waits = send_all(contender, timed, tasks).await?;
    }
    tally().reach(all).await?;
    let end = Usage::now()?;
    // Joining a Kafka group is left out for every contender alike, and so is a hold.
    if role == Role::Handle && (job.scheme_and_address().0 == "kafka" || settings.hold_ms.is_some())
    {
        begin = first_handler().ok_or("no handler ran")?;
    }
    let peak_mb = peak_megabytes()?;

    let stopping = Instant::now();
    contender.stop().await?;
    let stop_time = stopping.elapsed();
    // A late repeat counts too.
    tally().reach(all).await?;

    waits.sort_unstable();
    let count = settings.count as f64;
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let percentile = |percent: usize| waits.get(waits.len() * percent / 100).copied().map(micros);
    Ok(Outcome {
        per_second: count / (end.at - begin.at).as_secs_f64(),
        p50_us: percentile(50),
        p99_us: percentile(99),
        client_cpu_us: micros(end.client_cpu - begin.client_cpu) / count,
        broker_cpu_us: micros(end.broker_cpu - begin.broker_cpu) / count,
        peak_mb,
        start_ms: micros(start_time) / 1e3,
        stop_ms: micros(stop_time) / 1e3,
    })
}

/// Sends the orders with these ids from `tasks` tasks, and returns a sample of how long each took.
async fn send_all<C: Contender>(
    contender: &'static C,
    ids: Range<u64>,
    tasks: usize,
) -> Result<Vec<Duration>> {
    // Few enough that they add nothing to the peak memory.
    const SAMPLES: u64 = 10_000;
    let count = ids.end - ids.start;
    // Odd, so that it does not keep step with the tasks.
    let sample_period = (count / SAMPLES) | 1;
    let next_id = Arc::new(AtomicU64::new(ids.start));
    let template = Order::of_size(job().settings.payload);
    let senders = (0..count.min(tasks as u64)).map(|_| {
        let (next_id, mut order) = (Arc::clone(&next_id), template.clone());
        tokio::spawn(async move {
            let mut waits = Vec::new();
            while let id = next_id.fetch_add(1, Relaxed)
                && id < ids.end
            {
                order.renumber(id);
                let sent = id.is_multiple_of(sample_period).then(Instant::now);
                contender.send(&order).await.unwrap_or_else(|error| fail(error));
                waits.extend(sent.map(|sent| sent.elapsed()));
                // A broker in memory may confirm without ever yielding.
                tokio::task::consume_budget().await;
            }
            waits
        })
    });
    Ok(try_join_all(senders).await?.concat())
}
