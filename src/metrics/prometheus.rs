//! The app's metrics as a collector of the `prometheus-client` crate.
//!
//! Every label is a name from the app's own description, so no message can add a series.

use std::{collections::BTreeMap, fmt};

use postroad_core::{Counter, MeasurementKind, engine::RouteKind, transport::StallKind};
use postroad_interceptors::BreakerState;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, prometheus_text},
    registry::Registry,
};

use super::scrape::{Labels, Scrape};
use crate::{Monitor, monitor::MonitoredTransport};

#[rustfmt::skip]
const COUNTERS: [(Counter, &str, &str); 19] = [
    (Counter::Emitted, "events_emitted", "Emits that the broker confirmed."),
    (Counter::EmitFailures, "emit_failures", "Emits that were not confirmed, or were refused by the circuit breaker."),
    (Counter::Calls, "calls", "Calls made."),
    (Counter::CallsSucceeded, "calls_succeeded", "Calls that got a result."),
    (Counter::CallFailures, "call_failures", "Calls that got an error other than a timeout."),
    (Counter::CallTimeouts, "call_timeouts", "Calls that got no reply in time."),
    (Counter::EventsReceived, "events_received", "Events read from the broker."),
    (Counter::EventsHandled, "events_handled", "Runs of an event handler that succeeded."),
    (Counter::EventFailures, "event_failures", "Runs of an event handler that failed."),
    (Counter::EventsSkipped, "events_skipped", "Events that match no pattern of the service."),
    (Counter::EventsHandedOver, "events_handed_over", "Events set aside for a replica that has a handler for them."),
    (Counter::Retries, "retries", "Failed runs that are tried again."),
    (Counter::DeadLetters, "dead_letters_written", "Dead letters written."),
    (Counter::RequestsHandled, "requests_handled", "Runs of a request handler that succeeded."),
    (Counter::RequestFailures, "request_failures", "Runs of a request handler that failed."),
    (Counter::RequestsExpired, "requests_expired", "Requests dropped because their caller had given up."),
    (Counter::Takeovers, "takeovers", "Messages taken over from a dead replica."),
    (Counter::UnsubscribedTrimmed, "unsubscribed_trimmed", "Events trimmed that no service subscribes to, or that were stranded."),
    (Counter::DataLosses, "data_losses", "Times that the broker was found to have lost data."),
];

impl Monitor {
    /// The app's metrics in Prometheus's text format, to append to your own `/metrics`.
    ///
    /// The backlog is read in the background from the first call on, so that one lacks it.
    pub fn prometheus(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }
}

/// Adds the app's metrics to a registry of your own: `registry.register_collector(Box::new(monitor))`.
impl Collector for Monitor {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        self.enable_backlog_poll();
        let mut scrape = Scrape::default();
        let service = Labels::default().with("service", self.service());
        let is_ready = self.health().is_ready();
        scrape.gauge("ready", "1 while the app is ready.", &service, is_ready.into());
        let uptime = self.uptime().as_secs() as f64;
        scrape.gauge("uptime_seconds", "How long ago the app began to start.", &service, uptime);
        for monitored in self.transports() {
            let labels = service.with("transport", monitored.outlet.name());
            add_state(&mut scrape, &labels, monitored);
            add_traffic(&mut scrape, &labels, monitored);
        }
        add_components(&mut scrape, &service, self);
        scrape.encode(encoder)
    }
}

#[rustfmt::skip]
fn add_state(scrape: &mut Scrape, labels: &Labels, monitored: &MonitoredTransport) {
    let is_up = monitored.outlet.transport().health().is_ready();
    scrape.gauge("transport_up", "1 while consuming and replies work.", labels, is_up.into());

    let stalls = monitored.stalls();
    for &kind in StallKind::ALL {
        let count = stalls.iter().find(|stall| stall.kind == kind).map_or(0, |stall| stall.count);
        let labels = labels.with("kind", kind.name());
        scrape.gauge("stalled", "Events, writes or streams that cannot go on.", &labels, count as f64);
    }

    let breaker = monitored.breaker();
    let is_open = breaker.state != BreakerState::Closed;
    scrape.gauge("breaker_open", "1 while the circuit breaker refuses messages.", labels, is_open.into());
    scrape.counter("breaker_trips", "Times that the circuit breaker opened.", labels, breaker.trips as f64);
    scrape.counter("breaker_rejections", "Emits and calls that the circuit breaker refused.", labels, breaker.rejected as f64);

    let Some(backlog) = monitored.backlog() else { return };
    scrape.gauge("backlog_unread", "The service's events that no replica has read.", labels, backlog.unread as f64);
    scrape.gauge("backlog_in_hand", "The service's events that are read and not settled.", labels, backlog.in_hand as f64);
    scrape.gauge("backlog_stranded", "The service's events that wait where no running replica reads.", labels, backlog.stranded as f64);
    scrape.gauge("backlog_age_seconds", "How long the service's oldest unsettled event has waited.", labels, backlog.age_seconds);
    scrape.gauge("dead_letters", "The service's dead letters on the broker.", labels, backlog.dead_letters as f64);
}

fn add_traffic(scrape: &mut Scrape, labels: &Labels, monitored: &MonitoredTransport) {
    let counters = &monitored.outlet.identity().counters;
    let Some(call_durations) = counters.call_durations() else { return };
    for (counter, name, help) in COUNTERS {
        scrape.counter(name, help, labels, counters.get(counter) as f64);
    }
    let help = "Messages that this replica has read and not settled.";
    scrape.gauge("in_hand", help, labels, counters.get(Counter::InHand) as f64);
    let help = "Time from a call to its reply, error or timeout.";
    scrape.histogram("call_duration_seconds", help, labels, call_durations);
    for runs in counters.handlers() {
        let route = &runs.route;
        let labels = labels
            .with("kind", if route.kind == RouteKind::Event { "event" } else { "request" })
            .with("pattern", &route.pattern)
            .with("handler", &route.name);
        let help = "Time that one run of a handler took.";
        scrape.histogram("handler_duration_seconds", help, &labels, &runs.durations);
        let help = "Runs of a handler that failed, panicked or timed out.";
        scrape.counter("handler_failures", help, &labels, runs.failures() as f64);
    }
}

/// Two components of one kind, such as two outboxes, are told apart by their order.
fn add_components(scrape: &mut Scrape, service: &Labels, monitor: &Monitor) {
    let mut seen = BTreeMap::<_, usize>::new();
    for measurement in monitor.measurements() {
        let nth = *seen.entry(measurement.name).and_modify(|nth| *nth += 1).or_insert(1);
        let labels = if nth == 1 { service.clone() } else { service.with("nth", nth) };
        let add = match measurement.kind {
            MeasurementKind::Counter => Scrape::counter,
            MeasurementKind::Gauge => Scrape::gauge,
        };
        add(scrape, measurement.name, measurement.help, &labels, measurement.value);
    }
}
