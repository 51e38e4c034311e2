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
    Operation, Site, Started, is_in_a_trace,
    scope::{Ending, Scope},
    w3c,
};

/// The outbound layer of [`Tracing`](super::Tracing).
#[derive(Clone, Debug)]
pub struct ProducerLayer(pub(super) Site);

impl<S> Layer<S> for ProducerLayer
where
    S: Service<Outbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Outbound>;

    fn layer(&self, inner: S) -> Stack<Outbound> {
        let (site, inner) = (self.0.clone(), Stack::new(inner));
        Stack::from_fn(move |message| send(&site, &inner, message))
    }
}

fn send(
    site: &Site,
    inner: &Stack<Outbound>,
    mut message: Outbound,
) -> BoxFuture<'static, Result<Bytes>> {
    let operation = match message.kind() {
        OutboundKind::Request => Operation { name: "send", kind: "send", is_call: true },
        OutboundKind::Staged => Operation { name: "create", kind: "create", is_call: false },
        _ => Operation { name: "publish", kind: "send", is_call: false },
    };
    let envelope = message.envelope_mut();
    let parent = parent(&envelope.headers);
    w3c::inject_baggage(&parent, &mut envelope.headers);
    let span = SpanBuilder::from_name(operation.span_name(&envelope.subject));
    match site.start(span.with_kind(SpanKind::Producer), &parent) {
        Started::Recording(context) => {
            w3c::inject(context.span().span_context(), &mut envelope.headers);
            context.span().set_attributes(site.attributes(operation, envelope));
            let scope = Scope { context, log_span: Span::none(), ending: Ending::MarkAndEnd };
            scope.run(inner, message, Error::code)
        }
        Started::Dropped(ids) => {
            // A provider that has shut down makes no ids, and the trace goes on without it.
            let parent = parent.span();
            let ids = if ids.is_valid() { &ids } else { parent.span_context() };
            w3c::inject(ids, &mut envelope.headers);
            inner.run(message)
        }
    }
}

/// The current span, or else the one that the sender's own headers name.
fn parent(headers: &Headers) -> Context {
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
    match w3c::extract(headers) {
        Some(ids) => current.with_remote_span_context(ids),
        None => current,
    }
}
