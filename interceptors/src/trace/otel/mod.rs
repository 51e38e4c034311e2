//! OpenTelemetry spans that follow the messaging conventions, joined through message headers.
//!
//! A `tracing` span costs more than all other work on a message, sampled or not. So spans come
//! straight from the tracer and get their attributes only once they record. The exception is a
//! handler that may be sampled: it gets a `tracing` span, which its logs become events of.

mod consumer;
mod producer;
mod propagation;
mod scope;

use std::{fmt, sync::Arc};

use opentelemetry::{
    Context, InstrumentationScope, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span, SpanBuilder, SpanContext, TraceContextExt, Tracer, TracerProvider},
};
use postroad_core::{
    Envelope, SmolStr,
    transport::{DynTransport, Identity},
};

pub use consumer::ConsumerLayer;
pub use producer::ProducerLayer;
use propagation::Propagator;

/// Distributed tracing: a span for each emit, call and attempt, with trace context and baggage in
/// the message's headers. It uses no global propagator or provider.
///
/// A reference to a tracer provider converts into one.
#[derive(Clone)]
pub struct Tracing {
    start: Arc<Start>,
    propagator: Propagator,
    links_events: bool,
}

type Start = dyn Fn(SpanBuilder, &Context) -> Started + Send + Sync;

enum Started {
    /// The parent's context, with the new span in it.
    Recording(Context),
    /// The sampler dropped the span. Its ids still travel, unless they are invalid.
    Dropped(SpanContext),
}

impl Tracing {
    /// Traces through `provider`, which should be the one behind your `tracing-opentelemetry` layer.
    pub fn new<P>(provider: &P) -> Self
    where
        P: TracerProvider<Tracer: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static>,
    {
        let scope = InstrumentationScope::builder("postroad");
        let tracer =
            provider.tracer_with_scope(scope.with_version(env!("CARGO_PKG_VERSION")).build());
        let start = move |builder, parent: &Context| {
            let span = tracer.build_with_context(builder, parent);
            if span.is_recording() {
                Started::Recording(parent.with_span(span))
            } else {
                Started::Dropped(span.span_context().clone())
            }
        };
        Self { start: Arc::new(start), propagator: Propagator::w3c(), links_events: false }
    }

    /// Reads and writes headers with `propagator`, such as one for B3, in place of the default: W3C
    /// trace context and W3C baggage. A `TextMapCompositePropagator` combines several.
    #[must_use]
    pub fn propagator(
        mut self,
        propagator: impl TextMapPropagator + Send + Sync + 'static,
    ) -> Self {
        self.propagator = Propagator::new(propagator);
        self
    }

    /// Starts a new trace for each attempt at an event, with a link to its producer in place of a
    /// parent. Baggage still travels, and a call stays in its caller's trace.
    #[must_use]
    pub fn link_events(mut self) -> Self {
        self.links_events = true;
        self
    }

    /// The outbound tower layer for one transport.
    pub fn producer(&self, transport: &DynTransport, identity: &Identity) -> ProducerLayer {
        ProducerLayer(self.source(transport, identity))
    }

    /// The inbound tower layer for one transport. It does the work of `MessageSpans` too.
    pub fn consumer(&self, transport: &DynTransport, identity: &Identity) -> ConsumerLayer {
        ConsumerLayer(self.source(transport, identity))
    }

    fn source(&self, transport: &DynTransport, identity: &Identity) -> SpanSource {
        SpanSource {
            tracing: self.clone(),
            system: transport.name(),
            service: identity.service.clone(),
            replica: identity.replica.clone(),
        }
    }
}

impl<P> From<&P> for Tracing
where
    P: TracerProvider<Tracer: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static>,
{
    fn from(provider: &P) -> Self {
        Self::new(provider)
    }
}

impl fmt::Debug for Tracing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracing")
            .field("propagator", &self.propagator)
            .field("links_events", &self.links_events)
            .finish_non_exhaustive()
    }
}

/// Makes the spans of one replica on one transport.
#[derive(Clone, Debug)]
struct SpanSource {
    tracing: Tracing,
    system: &'static str,
    service: SmolStr,
    replica: SmolStr,
}

/// What a span stands for, in the terms of the conventions.
#[derive(Clone, Copy)]
struct Operation {
    name: &'static str,
    kind: &'static str,
    is_call: bool,
}

impl Operation {
    fn span_name(self, destination: &str) -> String {
        [self.name, " ", destination].concat()
    }
}

impl SpanSource {
    fn start(&self, span: SpanBuilder, parent: &Context) -> Started {
        (self.tracing.start)(span, parent)
    }

    fn attributes(&self, operation: Operation, envelope: &Envelope) -> Vec<KeyValue> {
        let mut attributes = vec![
            KeyValue::new("messaging.system", self.system),
            KeyValue::new("messaging.operation.name", operation.name),
            KeyValue::new("messaging.operation.type", operation.kind),
            KeyValue::new("messaging.destination.name", envelope.subject.to_string()),
            KeyValue::new("messaging.client.id", self.replica.to_string()),
            KeyValue::new("messaging.message.id", envelope.id.to_string()),
            KeyValue::new("messaging.message.body.size", envelope.body().len() as i64),
        ];
        if operation.is_call {
            attributes
                .push(KeyValue::new("messaging.message.conversation_id", envelope.id.to_string()));
        }
        let key = envelope.key.as_deref().and_then(|key| str::from_utf8(key).ok());
        if let ("kafka", Some(key)) = (self.system, key) {
            attributes.push(KeyValue::new("messaging.kafka.message.key", key.to_owned()));
        }
        attributes
    }
}

/// The ids of the span in `context`, if they are valid.
fn span_ids(context: &Context) -> Option<SpanContext> {
    is_in_a_trace(context).then(|| context.span().span_context().clone())
}

fn is_in_a_trace(context: &Context) -> bool {
    context.span().span_context().is_valid()
}
