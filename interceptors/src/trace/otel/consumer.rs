//! The span of one attempt of one handler.

use bytes::Bytes;
use opentelemetry::{
    Context, KeyValue,
    baggage::{BaggageExt, KeyValueMetadata},
    trace::{Link, SpanBuilder, SpanContext, SpanKind, TraceContextExt},
};
use postroad_core::{BoxError, HandlerError, Inbound, Stack, engine::RouteKind};
use tower::{Layer, Service};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::{
    Operation, SpanSource, Started, is_in_a_trace,
    scope::{Ending, Scope},
    span_ids,
};
use crate::trace::logs::{has_subscriber, message_span};

/// The inbound layer of [`Tracing`](super::Tracing).
#[derive(Clone, Debug)]
pub struct ConsumerLayer(pub(super) SpanSource);

impl<S> Layer<S> for ConsumerLayer
where
    S: Service<Inbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Inbound>;

    fn layer(&self, inner: S) -> Stack<Inbound> {
        let (source, inner) = (self.0.clone(), Stack::new(inner));
        Stack::from_fn(move |message: Inbound| {
            let scope = ConsumerSpan::new(&source, &message).open();
            scope.run(&inner, message, HandlerError::code)
        })
    }
}

struct ConsumerSpan<'a> {
    source: &'a SpanSource,
    message: &'a Inbound,
    operation: Operation,
    /// This holds the message's baggage, and its producer's span unless that is the link.
    parent: Context,
    link: Option<SpanContext>,
    is_producer_unsampled: bool,
}

impl<'a> ConsumerSpan<'a> {
    fn new(source: &'a SpanSource, message: &'a Inbound) -> Self {
        let is_call = message.route().kind == RouteKind::Request;
        let received = source.tracing.propagator.extract(&message.envelope().headers);
        let producer = span_ids(&received);
        let is_producer_unsampled = producer.as_ref().is_some_and(|ids| !ids.is_sampled());
        let (parent, link) = if source.tracing.links_events && !is_call {
            (only_baggage(&received), producer)
        } else {
            (received, None)
        };
        let operation = Operation { name: "process", kind: "process", is_call };
        Self { source, message, operation, parent, link, is_producer_unsampled }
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

    /// Gives `None` if no OpenTelemetry layer takes the span: there is none, or a filter is in the way.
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
        let context = log_span.context();
        if !is_in_a_trace(&context) {
            return None;
        }
        self.describe(&context);
        Some(Scope { context, log_span, ending: Ending::Mark })
    }

    fn open_through_tracer(self) -> Scope {
        let mut span = SpanBuilder::from_name(self.span_name()).with_kind(SpanKind::Consumer);
        span.links = self.link.clone().map(|link| vec![Link::with_context(link)]);
        let (context, ending) = match self.source.start(span, &self.parent) {
            Started::Recording(context) => {
                self.describe(&context);
                (context, Ending::MarkAndEnd)
            }
            // New ids are of no use if they are invalid, or if the parent's already say "not sampled".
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

    /// The span is named by the pattern, since there may be any number of subjects.
    fn span_name(&self) -> String {
        self.operation.span_name(self.message.route().pattern.as_str())
    }

    fn describe(&self, context: &Context) {
        let (span, message) = (context.span(), self.message);
        if !span.is_recording() {
            return;
        }
        let mut attributes = self.source.attributes(self.operation, message.envelope());
        attributes
            .push(KeyValue::new("messaging.consumer.group.name", self.source.service.to_string()));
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

/// A context with the baggage of `context` and no span, under which a new trace begins.
fn only_baggage(context: &Context) -> Context {
    let entries = context.baggage().iter().map(|(key, (value, metadata))| {
        KeyValueMetadata::new(key.clone(), value.clone(), metadata.clone())
    });
    Context::new().with_baggage(entries)
}
