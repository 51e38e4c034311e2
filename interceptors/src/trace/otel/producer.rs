//! The span of an emit or a call.

use bytes::Bytes;
use futures::future::BoxFuture;
use opentelemetry::{
    Context,
    baggage::BaggageExt,
    trace::{SpanBuilder, SpanKind, TraceContextExt},
};
use postroad_core::{BoxError, Error, Headers, Outbound, OutboundKind, Result, Stack};
use tower::{Layer, Service};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::{
    Operation, SpanSource, Started, is_in_a_trace,
    propagation::Propagator,
    scope::{Ending, Scope},
    span_ids,
};

/// The outbound layer of [`Tracing`](super::Tracing).
#[derive(Clone, Debug)]
pub struct ProducerLayer(pub(super) SpanSource);

impl<S> Layer<S> for ProducerLayer
where
    S: Service<Outbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Outbound>;

    fn layer(&self, inner: S) -> Stack<Outbound> {
        let (source, inner) = (self.0.clone(), Stack::new(inner));
        Stack::from_fn(move |message| send(&source, &inner, message))
    }
}

fn send(
    source: &SpanSource,
    inner: &Stack<Outbound>,
    mut message: Outbound,
) -> BoxFuture<'static, Result<Bytes>> {
    let operation = match message.kind() {
        OutboundKind::Request => Operation { name: "send", kind: "send", is_call: true },
        OutboundKind::Staged => Operation { name: "create", kind: "create", is_call: false },
        _ => Operation { name: "publish", kind: "send", is_call: false },
    };
    let envelope = message.envelope_mut();
    let propagator = &source.tracing.propagator;
    let parent = parent(&envelope.headers, propagator);
    let span = SpanBuilder::from_name(operation.span_name(&envelope.subject));
    match source.start(span.with_kind(SpanKind::Producer), &parent) {
        Started::Recording(context) => {
            propagator.inject(&context, &mut envelope.headers);
            context.span().set_attributes(source.attributes(operation, envelope));
            let scope = Scope { context, log_span: Span::none(), ending: Ending::MarkAndEnd };
            scope.run(inner, message, Error::code)
        }
        Started::Dropped(ids) => {
            // A provider that has shut down makes no ids, and the trace goes on without it.
            let context =
                if ids.is_valid() { parent.with_remote_span_context(ids) } else { parent };
            propagator.inject(&context, &mut envelope.headers);
            inner.run(message)
        }
    }
}

/// The current span, or else the one that the sender's own headers name.
fn parent(headers: &Headers, propagator: &Propagator) -> Context {
    let current = Context::current();
    if is_in_a_trace(&current) {
        return current;
    }
    // A `tracing-opentelemetry` layer may be set not to make its spans the current context.
    let entered = Span::current().context();
    if is_in_a_trace(&entered) {
        if current.baggage().is_empty() {
            return entered;
        }
        return current.with_remote_span_context(entered.span().span_context().clone());
    }
    match span_ids(&propagator.extract(headers)) {
        Some(ids) => current.with_remote_span_context(ids),
        None => current,
    }
}
