//! Metrics in Prometheus's text format, version 0.0.4.
//!
//! Every label is a name from the app's own description, so no message can add a series.

use std::{collections::BTreeMap, fmt::Write};

use postroad_core::{Counter, Histogram, MeasurementKind, engine::RouteKind, transport::StallKind};
use postroad_interceptors::BreakerState;

use crate::{Monitor, monitor::Watched};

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
        self.want_backlog();
        let mut page = Page::default();
        let service = label("service", self.service());
        let is_ready = self.health().is_ready();
        page.gauge("ready", "1 while the app is ready.", &service, is_ready.into());
        let uptime = self.uptime().as_secs() as f64;
        page.gauge("uptime_seconds", "How long ago the app began to start.", &service, uptime);
        for watched in self.transports() {
            let labels = format!("{service},{}", label("transport", watched.outlet.name()));
            add_state(&mut page, &labels, watched);
            add_traffic(&mut page, &labels, watched);
        }
        add_components(&mut page, &service, self);
        page.0.into_values().collect()
    }
}

#[rustfmt::skip]
fn add_state(page: &mut Page, labels: &str, watched: &Watched) {
    let is_up = watched.outlet.transport().health().is_ready();
    page.gauge("transport_up", "1 while consuming and replies work.", labels, is_up.into());

    let stalls = watched.stalls();
    for &kind in StallKind::ALL {
        let count = stalls.iter().find(|stall| stall.kind == kind).map_or(0, |stall| stall.count);
        let labels = format!("{labels},{}", label("kind", kind.name()));
        page.gauge("stalled", "Events, writes or streams that cannot go on.", &labels, count as f64);
    }

    let breaker = watched.breaker();
    let is_open = breaker.state != BreakerState::Closed;
    page.gauge("breaker_open", "1 while the circuit breaker refuses messages.", labels, is_open.into());
    page.counter("breaker_trips", "Times that the circuit breaker opened.", labels, breaker.trips as f64);
    page.counter("breaker_rejections", "Emits and calls that the circuit breaker refused.", labels, breaker.rejected as f64);

    let Some(backlog) = watched.backlog() else { return };
    page.gauge("backlog_unread", "The service's events that no replica has read.", labels, backlog.unread as f64);
    page.gauge("backlog_in_hand", "The service's events that are read and not settled.", labels, backlog.in_hand as f64);
    page.gauge("backlog_stranded", "The service's events that wait where no running replica reads.", labels, backlog.stranded as f64);
    page.gauge("backlog_age_seconds", "How long the service's oldest unsettled event has waited.", labels, backlog.age_seconds);
    page.gauge("dead_letters", "The service's dead letters on the broker.", labels, backlog.dead_letters as f64);
}

fn add_traffic(page: &mut Page, labels: &str, watched: &Watched) {
    let counters = &watched.outlet.identity().counters;
    let Some(call_durations) = counters.call_durations() else { return };
    for (counter, name, help) in COUNTERS {
        page.counter(name, help, labels, counters.get(counter) as f64);
    }
    let help = "Messages that this replica has read and not settled.";
    page.gauge("in_hand", help, labels, counters.get(Counter::InHand) as f64);
    let help = "Time from a call to its reply, error or timeout.";
    page.histogram("call_duration_seconds", help, labels, call_durations);
    for runs in counters.handlers() {
        let route = &runs.route;
        let kind = label("kind", if route.kind == RouteKind::Event { "event" } else { "request" });
        let (pattern, handler) =
            (label("pattern", route.pattern.as_str()), label("handler", &route.name));
        let labels = format!("{labels},{kind},{pattern},{handler}");
        let help = "Time that one run of a handler took.";
        page.histogram("handler_duration_seconds", help, &labels, &runs.durations);
        let help = "Runs of a handler that failed, panicked or timed out.";
        page.counter("handler_failures", help, &labels, runs.failures() as f64);
    }
}

/// Two components of one kind, such as two outboxes, are told apart by their order.
fn add_components(page: &mut Page, service: &str, monitor: &Monitor) {
    let mut seen = BTreeMap::<_, usize>::new();
    for measurement in monitor.measurements() {
        let nth = *seen.entry(measurement.name).and_modify(|nth| *nth += 1).or_insert(1);
        let labels = if nth == 1 { service.into() } else { format!("{service},nth=\"{nth}\"") };
        let add = match measurement.kind {
            MeasurementKind::Counter => Page::counter,
            MeasurementKind::Gauge => Page::gauge,
        };
        add(page, measurement.name, measurement.help, &labels, measurement.value);
    }
}

/// The text of each family by its name, since the format wants a family's lines together.
#[derive(Default)]
struct Page(BTreeMap<String, String>);

impl Page {
    fn counter(&mut self, name: &str, help: &str, labels: &str, value: f64) {
        self.sample(&format!("{name}_total"), "counter", help, labels, value);
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &str, value: f64) {
        self.sample(name, "gauge", help, labels, value);
    }

    fn sample(&mut self, name: &str, kind: &str, help: &str, labels: &str, value: f64) {
        let _ = writeln!(self.family(name, kind, help), "postroad_{name}{{{labels}}} {value}");
    }

    fn histogram(&mut self, name: &str, help: &str, labels: &str, histogram: &Histogram) {
        let text = self.family(name, "histogram", help);
        let mut count = 0;
        for (bound, at_most) in histogram.cumulative() {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            let _ = writeln!(text, "postroad_{name}_bucket{{{labels},le=\"{bound}\"}} {at_most}");
            count = at_most;
        }
        let _ = writeln!(text, "postroad_{name}_sum{{{labels}}} {}", histogram.sum());
        let _ = writeln!(text, "postroad_{name}_count{{{labels}}} {count}");
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) -> &mut String {
        self.0.entry(name.into()).or_insert_with(|| {
            format!("# HELP postroad_{name} {}\n# TYPE postroad_{name} {kind}\n", escape(help))
        })
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escape(value).replace('"', "\\\""))
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}
