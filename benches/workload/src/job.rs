//! What a contender is asked to do.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::{Deserialize, Serialize};

use crate::fail;

/// One run of one workload.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Job {
    /// Which of the program's contenders runs.
    pub framework: String,
    /// The broker.
    pub url: String,
    /// The broker's processes, whose CPU time is measured.
    pub broker_pids: Vec<u32>,
    /// A name that nothing on the broker has used: the namespace, stream or topic, and the group.
    pub name: String,
    /// The part of the run that this process does.
    pub step: Step,
    /// The workload and how to run it.
    pub settings: Settings,
}

/// This process's job, from its first argument.
pub fn job() -> &'static Job {
    static JOB: LazyLock<Job> = LazyLock::new(|| {
        serde_json::from_str(&std::env::args().nth(1).unwrap_or_default()).unwrap_or_else(|error| {
            fail(format!("the argument must be a job, as scripts/bench passes it: {error}"))
        })
    });
    &JOB
}

impl Job {
    /// The URL's scheme, and what follows `://`.
    pub fn scheme_and_address(&self) -> (&str, &str) {
        self.url.split_once("://").unwrap_or_default()
    }
}

/// A backlog is written by a process of its own, so that the consumer's peak memory is its own too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Writes the backlog.
    Fill,
    /// Runs the workload. Its backlog, if it has one, is on the broker.
    Measure,
    /// Does both, for a broker that lives in the process.
    FillAndMeasure,
}

/// What is timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// 256 tasks emit and wait for each confirmation, until all is handled.
    #[default]
    Events,
    /// A backlog is handled.
    Drain,
    /// A drain whose handler sleeps 10 ms.
    Slow,
    /// 64 callers have their orders echoed.
    Calls,
    /// One caller makes one call at a time.
    Latency,
}

impl Workload {
    /// Whether the events are on the broker before the consumer starts.
    pub fn has_backlog(self) -> bool {
        matches!(self, Self::Drain | Self::Slow)
    }

    /// Whether the messages are requests.
    pub fn is_calls(self) -> bool {
        matches!(self, Self::Calls | Self::Latency)
    }
}

/// How the broker is set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Server {
    /// One node, on loopback.
    #[default]
    Plain,
    /// Behind a proxy that adds 1 ms in each direction.
    Delayed,
    /// Three Redis Cluster nodes.
    Cluster,
    /// With TLS, and on Kafka with SASL too.
    Tls,
}

/// The workload's parameters and the contender's. What is unset stays at the framework's default.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// What is timed.
    pub workload: Workload,
    /// How many messages are sent while the clock runs, or wait in the backlog.
    pub count: u64,
    /// The payload's bytes, if not the usual order's 200 or so.
    pub payload: Option<usize>,
    /// The handler computes for this long.
    pub compute_us: Option<u64>,
    /// Handlers wait until this long after the first began, while the consumer reads ahead.
    pub hold_ms: Option<u64>,
    /// How the broker is set up.
    pub server: Server,
    /// Appended to the broker's URL.
    pub url_suffix: String,
    /// The partitions of the Kafka topics that are created for the contender.
    pub partitions: Option<i32>,

    /// Runs on tokio's single-threaded runtime.
    pub current_thread: bool,
    /// Handlers at once, for each consumer.
    pub concurrency: Option<usize>,
    /// Consumers in the group: for Postroad, replicas.
    pub consumers: Option<usize>,
    /// Messages that are read or acknowledged together.
    pub batch: Option<usize>,
    /// Pipelines commands to Redis, where that is an option.
    pub pipeline: bool,
    /// Options of the Kafka producer.
    pub producer: BTreeMap<String, String>,
    /// Options of the Kafka consumer.
    pub consumer: BTreeMap<String, String>,

    /// Postroad and rdkafka: events take this many keys in turn.
    pub keys: Option<u64>,
    /// Postroad and rdkafka: each message has this many headers.
    pub headers: usize,
    /// Postroad: events are spread over this many routes with wildcards.
    pub routes: Option<usize>,
    /// Postroad: the service has a route for one event in this many.
    pub wants_one_in: Option<u64>,
    /// Postroad: one event in this many fails its first attempt.
    pub fails_one_in: Option<u64>,
    /// Postroad: this many services each handle every event.
    pub services: Option<u64>,
    /// Postroad: messages are addressed to the service.
    pub to_service: bool,
}

impl Settings {
    /// Whether the service has a route for the order with this id.
    pub fn wants(&self, id: u64) -> bool {
        self.wants_one_in.is_none_or(|period| id.is_multiple_of(period))
    }
}
