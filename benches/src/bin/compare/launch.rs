//! Running a contender's process.

use std::{
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use postroad_testbed::Process;
use postroad_workload::{Job, Outcome, Result, Settings, Step};

use crate::{
    plan::{self, Broker, Entry, Kind},
    servers::{Endpoint, Servers},
};

/// Postroad's default, which every contender gets.
const PARTITIONS: i32 = 12;
const RUN_LIMIT: Duration = Duration::from_secs(120);

/// The Kafka topics that a run needs, each with its number of partitions.
type Topics = Vec<(String, i32)>;

/// One run of an entry, on a broker.
pub struct Launch {
    entry: Entry,
    name: String,
    endpoint: Endpoint,
}

/// Runs `entry` once, on an empty broker.
pub fn measure(entry: &Entry, servers: &mut Servers) -> Result<Outcome> {
    let (settings, name) = (entry.settings()?, fresh_name());
    let topics = topics(entry, &settings, &name);
    servers.with_broker(entry.broker, settings.server, &topics, |endpoint| {
        Launch { entry: entry.clone(), name, endpoint: endpoint.clone() }.run()
    })
}

/// Runs that make the broker's JVM compile its code before anything is measured.
pub fn kafka_warm_up(url: &str) -> Result<Vec<(Launch, Topics)>> {
    let bare = plan::load(&[], 2.0)?.into_iter().filter(|entry| {
        entry.framework == "rdkafka" && ["events", "latency"].contains(&entry.case.as_str())
    });
    let launch = |entry: Entry| {
        let (name, endpoint) = (fresh_name(), Endpoint { url: url.into(), ..Endpoint::default() });
        let topics = topics(&entry, &entry.settings()?, &name);
        Ok((Launch { entry, name, endpoint }, topics))
    };
    bare.map(launch).collect()
}

fn fresh_name() -> String {
    static RUNS: AtomicU32 = AtomicU32::new(0);
    format!("bench{}", RUNS.fetch_add(1, Relaxed))
}

/// Postroad creates its own.
fn topics(entry: &Entry, settings: &Settings, name: &str) -> Topics {
    let suffixes: &[&str] = match entry.kind {
        Kind::Postroad => &[],
        _ if settings.workload.is_calls() => &["", ".reply"],
        _ => &[""],
    };
    let partitions = settings.partitions.unwrap_or(PARTITIONS);
    suffixes.iter().map(|suffix| (format!("{name}{suffix}"), partitions)).collect()
}

/// The file that building the entry's contender makes.
fn built_file(entry: &Entry) -> Result<PathBuf> {
    let suffix = if entry.mimalloc { "-mimalloc" } else { "" };
    let peers = plan::directory().join("peers");
    Ok(match entry.kind {
        Kind::Postroad | Kind::Bare => {
            std::env::current_exe()?.with_file_name(format!("contender{suffix}"))
        }
        Kind::DefaultPeer | Kind::TunedPeer => peers.join(format!("target/release/peer{suffix}")),
        Kind::Nestjs => peers.join("nestjs/node_modules"),
    })
}

pub fn check_built(entry: &Entry) -> Result {
    let file = built_file(entry)?;
    if file.exists() {
        return Ok(());
    }
    Err(format!("{} is missing: `scripts/bench` builds it", file.display()).into())
}

impl Launch {
    pub fn run(&self) -> Result<Outcome> {
        let settings = self.entry.settings()?;
        let printed = if self.entry.broker == Broker::Memory {
            self.run_step(Step::FillAndMeasure, settings)?
        } else {
            if settings.workload.has_backlog() {
                self.run_step(Step::Fill, settings.clone())?;
            }
            self.run_step(Step::Measure, settings)?
        };
        Ok(serde_json::from_str(printed.lines().last().unwrap_or_default())?)
    }

    fn run_step(&self, step: Step, settings: Settings) -> Result<String> {
        let job = Job {
            framework: self.entry.framework.clone(),
            url: format!("{}{}", self.endpoint.url, settings.url_suffix),
            broker_pids: self.endpoint.pids.clone(),
            name: self.name.clone(),
            step,
            settings,
        };
        let file = built_file(&self.entry)?;
        let mut command = Command::new(&file);
        if self.entry.kind == Kind::Nestjs {
            command = Command::new("node");
            command.arg(file.with_file_name("main.js"));
        }
        command.envs(self.endpoint.ca.iter().map(|ca| ("SSL_CERT_FILE", ca)));
        let process = Process::spawn(command.arg(serde_json::to_string(&job)?));
        let began = Instant::now();
        // Seldom, so as to leave the cores to the contender.
        while process.status().is_none() {
            if began.elapsed() > RUN_LIMIT {
                return Err(format!("no end after {RUN_LIMIT:?}: {}", process.stderr()).into());
            }
            sleep(Duration::from_millis(25));
        }
        match process.wait() {
            status if status.success() => Ok(process.stdout()),
            status => Err(format!("{status}: {}", process.output().trim()).into()),
        }
    }
}
