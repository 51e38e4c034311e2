//! What was measured, as `results.json` holds it.

use std::fs::read_to_string;

use postroad_workload::Outcome;
use serde::{Deserialize, Serialize};

use crate::plan::Entry;

#[derive(Deserialize, Serialize)]
pub struct Results {
    pub version: u32,
    pub machine: String,
    pub series: Vec<Series>,
}

impl Default for Results {
    fn default() -> Self {
        let cpus = read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let machine =
            format!("{cores} cores of {}", model.map_or("an unnamed CPU", |(_, name)| name));
        Self { version: 1, machine, series: Vec::new() }
    }
}

impl Results {
    /// The series that have been run, by broker and case.
    pub fn in_order(&self) -> Vec<&Series> {
        let was_run = |series: &&Series| !series.runs.is_empty() || !series.failures.is_empty();
        let mut all: Vec<_> = self.series.iter().filter(was_run).collect();
        all.sort_by_key(|series| series.entry.place());
        all
    }
}

/// Every run of one entry.
#[derive(Deserialize, Serialize)]
pub struct Series {
    #[serde(flatten)]
    pub entry: Entry,
    pub runs: Vec<Outcome>,
    pub failures: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Rate,
    P50,
    P99,
    ClientCpu,
    BrokerCpu,
    Memory,
    Start,
    Stop,
}

impl Metric {
    fn of(self, outcome: &Outcome) -> Option<f64> {
        match self {
            Self::Rate => Some(outcome.per_second),
            Self::P50 => outcome.p50_us,
            Self::P99 => outcome.p99_us,
            Self::ClientCpu => Some(outcome.client_cpu_us),
            Self::BrokerCpu => Some(outcome.broker_cpu_us),
            Self::Memory => Some(outcome.peak_mb),
            Self::Start => Some(outcome.start_ms),
            Self::Stop => Some(outcome.stop_ms),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Series {
    pub fn new(entry: Entry) -> Self {
        Self { entry, runs: Vec::new(), failures: Vec::new() }
    }

    pub fn spread(&self, metric: Metric) -> Option<Spread> {
        let mut values: Vec<_> = self.runs.iter().filter_map(|run| metric.of(run)).collect();
        values.sort_by(f64::total_cmp);
        let (&least, &most) = (values.first()?, values.last()?);
        let median = f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]);
        Some(Spread { least, median, most })
    }

    pub fn median(&self, metric: Metric) -> Option<f64> {
        self.spread(metric).map(|spread| spread.median)
    }
}

/// Three significant digits: `1.25M`, `396k`, `5.90k`, `181`, `3.70`.
pub fn figure(value: f64) -> String {
    let (scaled, unit) = match value {
        999_500.0.. => (value / 1e6, "M"),
        999.5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let decimals = usize::from(scaled < 99.95) + usize::from(scaled < 9.995);
    format!("{scaled:.decimals$}{unit}")
}
