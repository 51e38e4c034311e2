//! Keeps in touch with the broker: health, latency, leases, and topics that vanish.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{Error, ErrorKind, Result, transport::Lease};
use rdkafka::{consumer::Consumer as _, error::RDKafkaErrorCode};

use super::Broker;
use crate::{
    client::{heartbeat_interval, poll_now, unavailable},
    config::invalid,
    threads,
};

const PING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Contact {
    latency: Mutex<Option<Duration>>,
    leases: Mutex<Vec<Lease>>,
    /// When the app's runtime last ran a task.
    runtime_ran: Mutex<Option<Instant>>,
}

impl Contact {
    pub fn latency(&self) -> Option<Duration> {
        *self.latency.lock()
    }
}

impl Broker {
    /// Waits for the broker's first answer, and then starts the monitor.
    pub fn first_contact(self: &Arc<Self>) -> Result<()> {
        let started = Instant::now();
        let mut patience = Duration::from_millis(500);
        while let Err(error) = self.ping(patience) {
            let is_late = started.elapsed() >= self.identity.settings.publish_timeout;
            if is_late || error.kind() == ErrorKind::InvalidConfig {
                return Err(error);
            }
            patience = (patience * 2).min(PING_TIMEOUT);
        }
        let broker = Arc::clone(self);
        self.runtime.spawn(self.closed.clone().run_until_cancelled_owned(async move {
            loop {
                *broker.contact.runtime_ran.lock() = Some(Instant::now());
                tokio::time::sleep(heartbeat_interval(&broker.identity.settings)).await;
            }
        }));
        let broker = Arc::clone(self);
        threads::spawn("kafka-monitor", move || broker.monitor())
    }

    /// Whether the app's runtime has stood still for a lease. librdkafka's threads would keep such
    /// a replica in its groups, and its work with it.
    pub fn is_runtime_stalled(&self) -> bool {
        self.lease_term(Instant::now()).into_std() <= Instant::now()
    }

    /// Renews `lease`, which the group confirmed after `confirmed`, for as long as the broker answers.
    ///
    /// Commits cannot do that, since they wait out a rebalance while the member stays in its group.
    pub fn keep_renewed(&self, lease: &Lease, confirmed: Instant) {
        lease.renew(self.lease_term(confirmed));
        self.contact.leases.lock().push(lease.clone());
    }

    /// The group may have heard its last heartbeat a little before `contact`.
    fn lease_term(&self, contact: Instant) -> tokio::time::Instant {
        let settings = &self.identity.settings;
        let contact = self.contact.runtime_ran.lock().map_or(contact, |ran| ran.min(contact));
        (contact + settings.lease - heartbeat_interval(settings)).into()
    }

    fn monitor(self: Arc<Self>) {
        let mut vital = self.vitals.register("the connection to Kafka");
        let interval = heartbeat_interval(&self.identity.settings);
        let mut was_down = false;
        while !self.closed.is_cancelled() {
            let asked = Instant::now();
            match self.ping(PING_TIMEOUT) {
                Ok(has_redialled) => {
                    let term = self.lease_term(asked);
                    self.contact.leases.lock().retain(|lease| lease.renew(term));
                    self.review_writes(std::mem::take(&mut was_down) || has_redialled);
                    vital.up();
                }
                Err(error) => {
                    was_down = true;
                    vital.down(error.message());
                }
            }
            self.retire_admin();
            std::thread::sleep(interval.saturating_sub(asked.elapsed()));
        }
    }

    /// Returns whether a connection had failed since the last ping.
    fn ping(&self, patience: Duration) -> Result<bool> {
        let asked = Instant::now();
        let answer = self.lookup.fetch_metadata(Some(&self.wire.names.ping()), patience);
        *self.contact.latency.lock() = answer.is_ok().then(|| asked.elapsed());
        while poll_now(&self.lookup).is_some() {}
        let trouble = self.lookup.context().take_trouble();
        match answer {
            Ok(_) => Ok(trouble.is_some()),
            Err(error) => Err(self.diagnose(
                trouble.unwrap_or_else(|| (RDKafkaErrorCode::Unknown, error.to_string())),
            )),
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
