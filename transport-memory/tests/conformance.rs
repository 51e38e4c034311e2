//! The conformance suite on the in-memory broker.
//!
//! It has no leases to lose, no connections, no encoding and no passwords, so the groups about those
//! do not apply.

use std::time::Duration;

use postroad_conformance::{
    Adapter, DataLoss, Fixture, Freezable, Outage, RefuseDeadLetters, Timings, suite,
};
use postroad_core::{
    async_trait,
    broker::Connector,
    transport::{DynTransport, IntoTransport},
};
use postroad_memory::MemoryBroker;

suite! {
    Memory::default() =>
        events, retries, stops, progress, history, start_from_now, fan_out, addressing,
        ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects,
        keys, keys_across_replicas, calls, call_errors, not_found, clock_skew, durable_calls,
        takeover, poison, rolling_deploy, rollback, stalls, operations,
        adapter, refused_dead_letters, data_loss, outage;
}

#[derive(Default)]
struct Memory(MemoryBroker);

impl Fixture for Memory {
    fn transport(&self, _: &str) -> DynTransport {
        self.0.transport().into_transport()
    }

    fn timings(&self) -> Timings {
        let (lease, quiet) = (Duration::from_millis(400), Duration::from_millis(50));
        Timings { lease, quiet, patience: Duration::from_secs(30) }
    }

    fn freezable(&self, _: &str) -> Freezable {
        let transport = self.0.transport();
        Freezable::self_crashing(transport.clone().into_transport(), move || transport.crash())
    }
}

impl Adapter for Memory {
    fn connector(&self) -> Box<dyn Connector> {
        Box::new(self.0.clone())
    }
}

#[async_trait]
impl RefuseDeadLetters for Memory {
    async fn refuse_dead_letters(&self, _: &str, _: &str) {
        self.0.refuse_dead_letters(true);
    }

    async fn accept_dead_letters(&self, _: &str, _: &str) {
        self.0.refuse_dead_letters(false);
    }
}

#[async_trait]
impl DataLoss for Memory {
    async fn lose_data(&self, _: &str) {
        self.0.lose_data();
    }
}

#[async_trait]
impl Outage for Memory {
    async fn begin_outage(&self) {
        self.0.begin_outage();
    }

    async fn end_outage(&self) {
        self.0.end_outage();
    }
}
