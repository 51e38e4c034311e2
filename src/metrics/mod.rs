//! A snapshot of what an app has sent and handled. [`Monitor::prometheus`] has more detail.

mod backlog;
mod prometheus;
mod scrape;

use postroad_core::Counter;
use postroad_interceptors::BreakerStatus;
use serde::Serialize;

pub use backlog::BacklogMetrics;
/// The crate whose `Registry` takes a [`Monitor`] as a collector.
pub use prometheus_client;

use crate::{Monitor, monitor::MonitoredTransport};

/// An app's counts since its start, over all its transports. It serialises with camel-case names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metrics {
    /// Events sent.
    pub emit: EmitMetrics,
    /// Events received.
    pub events: EventMetrics,
    /// Calls made and answered.
    pub rpc: RpcMetrics,
    /// The outbox's relay.
    pub outbox: OutboxMetrics,
    /// The breakers' counts added up, with the worst of their states.
    pub circuit_breaker: BreakerStatus,
    /// Events and requests that were read and are not yet settled.
    pub in_hand: u64,
    /// Messages taken over from a dead replica.
    pub takeovers: u64,
    /// The whole service's backlog, as last read. Reading begins when it is first asked for, and
    /// this is `None` until then, while the broker does not answer, and for an app with no handlers.
    pub backlog: Option<BacklogMetrics>,
}

/// Events sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EmitMetrics {
    /// Confirmed by the broker.
    pub direct: u64,
    /// Stored in the outbox.
    pub outbox: u64,
    /// Not confirmed by the broker, or refused by the circuit breaker.
    pub failed: u64,
}

/// Events received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EventMetrics {
    /// Read from the broker.
    pub received: u64,
    /// Handler runs that succeeded.
    pub handled: u64,
    /// Handler runs that failed.
    pub handler_failed: u64,
    /// Failed runs that are tried again.
    pub retried: u64,
    /// Skipped, since they match no pattern of the service.
    pub no_handler: u64,
    /// Dead letters written.
    pub dlq: u64,
}

/// Calls made and answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RpcMetrics {
    /// Calls made.
    pub called: u64,
    /// Those that got a result.
    pub succeeded: u64,
    /// Those that got an error other than a timeout.
    pub failed: u64,
    /// Those that got no reply in time.
    pub timed_out: u64,
    /// Runs of a request handler that succeeded.
    pub handler_executed: u64,
    /// Runs of a request handler that failed.
    pub handler_failed: u64,
    /// Requests dropped because their caller had given up.
    pub past_deadline: u64,
}

/// The outbox's relay. All is zero in an app that has none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct OutboxMetrics {
    /// Rows taken to publish.
    pub claimed: u64,
    /// Rows that the broker confirmed.
    pub published: u64,
    /// Rows that it did not.
    pub publish_failed: u64,
    /// Rows that wait now.
    pub pending: u64,
    /// Rows that the relay has set aside.
    pub parked: u64,
    /// How long the oldest pending row has waited.
    pub lag_seconds: f64,
}

impl Monitor {
    /// What the app has sent and handled so far.
    pub fn metrics(&self) -> Metrics {
        self.enable_backlog_poll();
        let transports = || self.transports().iter();
        let count = |counter| -> u64 {
            transports().map(|monitored| monitored.outlet.identity().counters.get(counter)).sum()
        };
        let measurements = self.measurements();
        let measured = |name| measurements.iter().filter(move |m| m.name == name).map(|m| m.value);
        let total = |name| measured(name).sum::<f64>() as u64;
        let mut backlogs = transports().filter_map(MonitoredTransport::backlog).peekable();
        Metrics {
            emit: EmitMetrics {
                direct: count(Counter::Emitted),
                outbox: total("outbox_staged"),
                failed: count(Counter::EmitFailures),
            },
            events: EventMetrics {
                received: count(Counter::EventsReceived),
                handled: count(Counter::EventsHandled),
                handler_failed: count(Counter::EventFailures),
                retried: count(Counter::Retries),
                no_handler: count(Counter::EventsSkipped),
                dlq: count(Counter::DeadLetters),
            },
            rpc: RpcMetrics {
                called: count(Counter::Calls),
                succeeded: count(Counter::CallsSucceeded),
                failed: count(Counter::CallFailures),
                timed_out: count(Counter::CallTimeouts),
                handler_executed: count(Counter::RequestsHandled),
                handler_failed: count(Counter::RequestFailures),
                past_deadline: count(Counter::RequestsExpired),
            },
            outbox: OutboxMetrics {
                claimed: total("outbox_claimed"),
                published: total("outbox_published"),
                publish_failed: total("outbox_publish_failed"),
                pending: total("outbox_pending"),
                parked: total("outbox_parked"),
                lag_seconds: measured("outbox_lag_seconds").fold(0.0, f64::max),
            },
            circuit_breaker: transports()
                .map(MonitoredTransport::breaker)
                .fold(Default::default(), combine),
            in_hand: count(Counter::InHand),
            takeovers: count(Counter::Takeovers),
            backlog: backlogs.peek().is_some().then(|| backlogs.sum()),
        }
    }
}

fn combine(mut all: BreakerStatus, one: BreakerStatus) -> BreakerStatus {
    all.state = all.state.max(one.state);
    all.failures += one.failures;
    all.trips += one.trips;
    all.rejected += one.rejected;
    all
}
