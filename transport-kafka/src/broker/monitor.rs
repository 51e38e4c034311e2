//! Keeps in touch with the broker: health, latency, the cluster's nodes, and topics that vanish.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result};
use rdkafka::{consumer::Consumer as _, error::RDKafkaErrorCode, metadata::Metadata};

use super::Broker;
use crate::{
    client::{Role, heartbeat_interval, poll_now, unavailable},
    config::invalid,
    threads::Detached,
};

const PING_TIMEOUT: Duration = Duration::from_secs(2);

/// What the monitor has last learnt.
#[derive(Default)]
pub(crate) struct ClusterView {
    latency: Mutex<Option<Duration>>,
    answered_at: Mutex<Option<Instant>>,
    nodes: Mutex<Nodes>,
    /// When the app's runtime last ran a task.
    runtime_ran: Mutex<Option<Instant>>,
}

/// The nodes that Kafka lists. One that has failed drops out after some seconds.
#[derive(Default)]
struct Nodes {
    /// Each node's `host:port`, by its id.
    addresses: BTreeMap<i32, String>,
    changed_at: Option<Instant>,
    were_several: bool,
}

impl ClusterView {
    pub fn latency(&self) -> Option<Duration> {
        *self.latency.lock()
    }

    pub fn has_answered_within(&self, time: Duration) -> bool {
        self.answered_at.lock().is_some_and(|at| at.elapsed() < time)
    }

    /// The ids of the nodes that were last listed.
    pub fn nodes(&self) -> BTreeSet<i32> {
        self.nodes.lock().addresses.keys().copied().collect()
    }

    /// Whether Kafka has been seen to have more than one node.
    pub fn has_several_nodes(&self) -> bool {
        self.nodes.lock().were_several
    }

    pub fn have_nodes_changed_within(&self, time: Duration) -> bool {
        self.nodes.lock().changed_at.is_some_and(|at| at.elapsed() < time)
    }

    fn note_answer(&self, metadata: &Metadata) {
        let listed = metadata.brokers().iter();
        let addresses: BTreeMap<_, _> =
            listed.map(|node| (node.id(), address(node.host(), node.port()))).collect();
        let now = Instant::now();
        *self.answered_at.lock() = Some(now);
        let mut nodes = self.nodes.lock();
        if !nodes.addresses.is_empty() && nodes.addresses != addresses {
            nodes.changed_at = Some(now);
        }
        nodes.were_several |= addresses.len() > 1;
        nodes.addresses = addresses;
    }
}

fn address(host: &str, port: i32) -> String {
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl Broker {
    /// The addresses at which a new client looks for the cluster: those in the URL, and the nodes
    /// that Kafka last listed. The URL may name only a node that has since failed.
    pub(super) fn bootstrap_servers(&self) -> String {
        let nodes = self.cluster.nodes.lock();
        let mut addresses: BTreeSet<_> = self.config.brokers.split(',').collect();
        if nodes.were_several {
            addresses.extend(nodes.addresses.values().map(String::as_str));
        }
        Vec::from_iter(addresses).join(",")
    }

    /// Waits for the broker's first answer, and then starts the producer and the monitor.
    pub fn connect(self: &Arc<Self>) -> Result<()> {
        let started = Instant::now();
        let mut timeout = Duration::from_millis(500);
        while let Err(error) = self.ping(timeout) {
            let is_late = started.elapsed() >= self.identity.settings.publish_timeout;
            if is_late || error.kind() == ErrorKind::InvalidConfig {
                return Err(error);
            }
            timeout = (timeout * 2).min(PING_TIMEOUT);
        }
        self.replace_producer()?;
        let broker = Arc::clone(self);
        self.spawn_task(
            "watching the runtime",
            self.closed.clone().run_until_cancelled_owned(async move {
                loop {
                    *broker.cluster.runtime_ran.lock() = Some(Instant::now());
                    tokio::time::sleep(heartbeat_interval(&broker.identity.settings)).await;
                }
            }),
        );
        let broker = Arc::clone(self);
        self.spawn_thread("kafka-monitor", move || broker.monitor())
    }

    /// Whether the app's runtime has stood still for a lease. librdkafka's threads would keep such
    /// a replica in its groups, and its work with it.
    pub fn is_runtime_stalled(&self) -> bool {
        self.lease_term(Instant::now()) <= Instant::now()
    }

    /// When a lease ends if the coordinator last heard from this replica at `heard_at`. That is a
    /// little before the coordinator would drop it. A runtime that stands still renews no lease.
    pub fn lease_term(&self, heard_at: Instant) -> Instant {
        let settings = &self.identity.settings;
        let alive_at = self.cluster.runtime_ran.lock().map_or(heard_at, |ran| ran.min(heard_at));
        alive_at + settings.lease - heartbeat_interval(settings)
    }

    fn monitor(self: Arc<Self>) {
        let mut vital = self.vitals.register("the connection to Kafka");
        let interval = heartbeat_interval(&self.identity.settings);
        let mut was_down = false;
        let mut lookup_servers = self.config.brokers.clone();
        while !self.closed.is_cancelled() {
            let asked = Instant::now();
            match self.ping(PING_TIMEOUT) {
                Ok(has_redialled) => {
                    self.review_writes(std::mem::take(&mut was_down) || has_redialled);
                    vital.up();
                }
                Err(error) => {
                    was_down = true;
                    vital.down(error.message());
                    // A client that has lost every node forgets them, and starts again from the
                    // addresses that it was made with. A new one gets the newer addresses.
                    let servers = self.bootstrap_servers();
                    if servers != lookup_servers && self.replace_lookup().is_ok() {
                        lookup_servers = servers;
                    }
                }
            }
            self.retire_admin();
            std::thread::sleep(interval.saturating_sub(asked.elapsed()));
        }
    }

    fn replace_lookup(&self) -> Result<()> {
        let lookup = Detached::new(self.consumer(Role::Lookup)?);
        *self.lookup.lock() = Arc::new(lookup);
        Ok(())
    }

    /// Returns whether a connection had failed since the last ping.
    fn ping(&self, timeout: Duration) -> Result<bool> {
        let (lookup, asked) = (self.lookup(), Instant::now());
        let answer = lookup.fetch_metadata(Some(&self.format.names().ping()), timeout);
        *self.cluster.latency.lock() = answer.is_ok().then(|| asked.elapsed());
        while poll_now(&lookup).is_some() {}
        let trouble = lookup.context().take_trouble();
        match answer {
            Ok(metadata) => {
                self.cluster.note_answer(&metadata);
                Ok(trouble.is_some())
            }
            Err(error) => {
                let trouble =
                    trouble.unwrap_or_else(|| (RDKafkaErrorCode::Unknown, error.to_string()));
                Err(self.diagnose(trouble).with_source(error))
            }
        }
    }

    fn diagnose(&self, (code, why): (RDKafkaErrorCode, String)) -> Error {
        let brokers = &self.config.brokers;
        match code {
            RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SaslAuthenticationFailed => {
                invalid(format_args!("Kafka at {brokers} refused the user name or password: {why}"))
            }
            RDKafkaErrorCode::SSL => {
                invalid(format_args!("TLS with Kafka at {brokers} failed: {why}"))
            }
            _ => unavailable(format_args!("reach Kafka at {brokers}"), why),
        }
    }
}
