//! Postroad and the bare-client baselines as contenders in the comparison that `scripts/bench` runs.

mod bare_kafka;
mod bare_redis;
mod service;

use postroad_workload::{fail, job, run};

/// Runs this process's job, and exits.
pub fn run_job() -> ! {
    match (job().framework.as_str(), job().settings.workload.is_calls()) {
        ("postroad", _) => run::<service::Service>(),
        ("redis", false) => run::<bare_redis::Events>(),
        ("redis", true) => run::<bare_redis::Ping>(),
        ("redis-async", true) => run::<bare_redis::AsyncPing>(),
        ("rdkafka", false) => run::<bare_kafka::Events>(),
        ("rdkafka", true) => run::<bare_kafka::Hops>(),
        (framework, _) => fail(format!("there is no contender {framework}")),
    }
}
