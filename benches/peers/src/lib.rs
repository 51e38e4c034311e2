//! Other frameworks as contenders. Their tuned settings are in `benches/plan.toml`.

mod ruststream;
mod sea_streamer;
mod shove;

use postroad_workload::{fail, job, run};

/// Runs this process's job, and exits.
pub fn run_job() -> ! {
    match (job().framework.as_str(), job().scheme_and_address().0) {
        ("shove", "redis") => run::<shove::Shove<::shove::Redis>>(),
        ("shove", "kafka") => run::<shove::Shove<::shove::Kafka>>(),
        ("shove", "memory") => run::<shove::Shove<::shove::InMemory>>(),
        ("ruststream", "redis") => run::<ruststream::redis::Service>(),
        ("ruststream", "kafka") => run::<ruststream::kafka::Service>(),
        ("ruststream", "memory") => run::<ruststream::memory::Service>(),
        ("sea-streamer", "redis") => run::<sea_streamer::OnRedis>(),
        ("sea-streamer", "kafka") => run::<sea_streamer::OnKafka>(),
        (framework, broker) => fail(format!("there is no peer {framework} on {broker}")),
    }
}
