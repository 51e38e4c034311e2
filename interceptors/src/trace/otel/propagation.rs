//! Carrying trace context and baggage in a message's headers, with an OpenTelemetry propagator.

use std::sync::Arc;

use opentelemetry::{
    Context,
    propagation::{Extractor, Injector, TextMapCompositePropagator, TextMapPropagator},
};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};
use postroad_core::Headers;

/// A propagator that reads and writes [`Headers`].
#[derive(Clone, Debug)]
pub(super) struct Propagator(Arc<dyn TextMapPropagator + Send + Sync>);

impl Propagator {
    pub fn new(propagator: impl TextMapPropagator + Send + Sync + 'static) -> Self {
        Self(Arc::new(propagator))
    }

    /// The propagator of W3C trace context and W3C baggage.
    pub fn w3c() -> Self {
        Self::new(TextMapCompositePropagator::new(vec![
            Box::new(TraceContextPropagator::new()),
            Box::new(BaggagePropagator::new()),
        ]))
    }

    pub fn inject(&self, context: &Context, headers: &mut Headers) {
        self.0.inject_context(context, &mut HeaderInjector(headers));
    }

    /// Gives a context with what `headers` carry, and nothing of the current context.
    pub fn extract(&self, headers: &Headers) -> Context {
        self.0.extract_with_context(&Context::new(), &HeaderExtractor(headers))
    }
}

struct HeaderInjector<'a>(&'a mut Headers);

impl Injector for HeaderInjector<'_> {
    fn set(&mut self, name: &str, value: String) {
        // The W3C propagator sets an empty `tracestate` on nearly every message. That header is not
        // worth its bytes, but it must still replace an older one.
        if value.is_empty() {
            self.0.remove(name);
        } else {
            self.0.insert(name, value);
        }
    }
}

struct HeaderExtractor<'a>(&'a Headers);

impl Extractor for HeaderExtractor<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| name).collect()
    }
}
