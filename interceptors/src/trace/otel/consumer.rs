//! The span of one attempt of one handler.

use bytes::Bytes;
use opentelemetry::{
    Context, KeyValue,
    trace::{Link, SpanBuilder, SpanContext, SpanKind, TraceContextExt},
};
use postroad_core::{BoxError, HandlerError, Inbound, Stack, engine::RouteKind};
use tower::{Layer, Service};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::{
    Operation, Site, Started, is_in_a_trace,
    scope::{Ending, Scope},
    w3c,
};
use crate::trace::logs::{has_subscriber, message_span};

/// The inbound layer of [`Tracing`](super::Tracing).
#[derive(Clone, Debug)]
pub struct ConsumerLayer(pub(super) Site);

impl<S> Layer<S> for ConsumerLayer
where
    S: Service<Inbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Inbound>;

    fn layer(&self, inner: S) -> Stack<Inbound> {
        let (site, inner) = (self.0.clone(), Stack::new(inner));
        Stack::from_fn(move |message: Inbound| {
            let scope = Attempt::new(&site, &message).open();
            scope.run(&inner, message, HandlerError::code)
        })
    }
}

struct Attempt<'a> {
    site: &'a Site,
    message: &'a Inbound,
    operation: Operation,
    /// The message's baggage, with its producer unless that is the link.
    parent: Context,
    link: Option<SpanContext>,
    is_producer_unsampled: bool,
}

impl<'a> Attempt<'a> {
    fn new(site: &'a Site, message: &'a Inbound) -> Self {
        let is_call = message.route().kind == RouteKind::Request;
        let headers = &message.envelope().headers;
        let (baggage, producer) = (w3c::extract_baggage(headers), w3c::extract(headers));
        let is_producer_unsampled = producer.as_ref().is_some_and(|ids| !ids.is_sampled());
        let (parent, link) = match producer {
            Some(ids) if is_call || !site.tracing.links_events => {
                (baggage.with_remote_span_context(ids), None)
            }
            link => (baggage, link),
        };
        let operation = Operation { name: "process", kind: "process", is_call };
        Self { site, message, operation, parent, link, is_producer_unsampled }
    }

    fn open(self) -> Scope {
        if !self.is_producer_unsampled
            && has_subscriber()
            && let Some(scope) = self.open_through_subscriber()
        {
            return scope;
        }
        self.open_through_tracer()
    }

    /// `None` if no OpenTelemetry layer takes the span: there is none, or a filter is in the way.
    fn open_through_subscriber(&self) -> Option<Scope> {
        let log_span = tracing::error_span!(
            target: "postroad::trace",
            "message",
            id = ?self.message.envelope().id,
            otel.name = self.span_name(),
            otel.kind = "consumer",
        );
        log_span.set_parent(self.parent.clone()).ok()?;
        if let Some(link) = &self.link {
            log_span.add_link(link.clone());
        }
        let context = Some(log_span.context()).filter(is_in_a_trace)?;
        self.describe(&context);
        Some(Scope { context, log_span, ending: Ending::Mark })
    }

    fn open_through_tracer(self) -> Scope {
        let mut span = SpanBuilder::from_name(self.span_name()).with_kind(SpanKind::Consumer);
        span.links = self.link.clone().map(|link| vec![Link::with_context(link)]);
        let (context, ending) = match self.site.start(span, &self.parent) {
            Started::Recording(context) => {
                self.describe(&context);
                (context, Ending::MarkAndEnd)
            }
            // The producer's ids say "not sampled" as well as new ones would.
            Started::Dropped(ids)
                if !ids.is_valid() || (self.is_producer_unsampled && self.link.is_none()) =>
            {
                (self.parent, Ending::Nothing)
            }
            Started::Dropped(ids) => (self.parent.with_remote_span_context(ids), Ending::Nothing),
        };
        // An OpenTelemetry layer that sees the log span must not take it for a new trace.
        let _attached = context.clone().attach();
        Scope { context, log_span: message_span(self.message), ending }
    }

    /// Named by the pattern, as subjects may be without number.
    fn span_name(&self) -> String {
        self.operation.span_name(self.message.route().pattern.as_str())
    }

    fn describe(&self, context: &Context) {
        let (span, message) = (context.span(), self.message);
        if !span.is_recording() {
            return;
        }
        let mut attributes = self.site.attributes(self.operation, message.envelope());
        attributes
            .push(KeyValue::new("messaging.consumer.group.name", self.site.service.to_string()));
        attributes.push(KeyValue::new("postroad.handler", message.route().name.to_string()));
        let pattern = message.route().pattern.as_str();
        if pattern != message.envelope().subject.as_str() {
            attributes.push(KeyValue::new("messaging.destination.template", pattern.to_owned()));
        }
        if message.attempt() > 1 {
            let redeliveries = i64::from(message.attempt() - 1);
            attributes.push(KeyValue::new("messaging.redelivery_count", redeliveries));
        }
        span.set_attributes(attributes);
    }
}
