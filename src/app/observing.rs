//! What an app puts around the user's layers: tracing, metrics and the circuit breaker.

use std::sync::Arc;

use postroad_core::{
    Counters, Inbound, Outbound, Outlet, Result, Stack,
    transport::{DynTransport, Identity},
};
#[cfg(feature = "otel")]
use postroad_interceptors::Tracing;
use postroad_interceptors::{BreakerSettings, CircuitBreaker, Layers, MessageLayer, MessageSpans};

use super::AppBuilder;
use crate::monitor::MonitoredTransport;

pub(super) struct Observing {
    metrics: bool,
    breaker: Option<BreakerSettings>,
    #[cfg(feature = "otel")]
    tracing: Option<Tracing>,
    #[cfg(feature = "http")]
    pub health_address: Option<String>,
}

impl Default for Observing {
    fn default() -> Self {
        Self {
            metrics: true,
            breaker: Some(BreakerSettings::default()),
            #[cfg(feature = "otel")]
            tracing: None,
            #[cfg(feature = "http")]
            health_address: None,
        }
    }
}

impl AppBuilder {
    /// Serves the [health and metrics endpoints](crate::Monitor::router) at `address`, such as
    /// `0.0.0.0:9090`, from before the app connects until after it has closed.
    #[cfg(feature = "http")]
    pub fn health_server(mut self, address: impl std::fmt::Display) -> Self {
        self.observing.health_address = Some(address.to_string());
        self
    }

    /// Whether to count messages and time handlers and calls. Default: `true`.
    pub fn metrics(mut self, on: bool) -> Self {
        self.observing.metrics = on;
        self
    }

    /// Tunes each transport's circuit breaker, or with `None` removes it.
    pub fn circuit_breaker(mut self, settings: impl Into<Option<BreakerSettings>>) -> Self {
        self.observing.breaker = settings.into();
        self
    }

    /// Turns distributed tracing on. Pass `&provider`, or a [`Tracing`] with options.
    #[cfg(feature = "otel")]
    pub fn tracing(mut self, tracing: impl Into<Tracing>) -> Self {
        self.observing.tracing = Some(tracing.into());
        self
    }
}

impl Observing {
    /// Puts `transport` under the outbound layers.
    ///
    /// Tracing lies above the user's layers and the breaker below, so that they see its refusals.
    pub fn outlet(
        &self,
        name: &str,
        transport: &DynTransport,
        mut identity: Identity,
        layers: &Layers<Outbound>,
    ) -> Result<MonitoredTransport> {
        if !self.metrics {
            identity.counters = Counters::off();
        }
        let breaker = |settings| CircuitBreaker::new(settings, name, transport, &identity);
        let breaker = self.breaker.map(breaker).transpose()?;
        let outlet = Outlet::new(name, Arc::clone(transport), identity.clone(), |bottom| {
            let stack = layers.wrap(match &breaker {
                Some(breaker) => breaker.wrap(bottom),
                None => bottom,
            });
            #[cfg(feature = "otel")]
            if let Some(tracing) = &self.tracing {
                return tracing.producer(transport, &identity).wrap(stack);
            }
            stack
        });
        if let Some(breaker) = breaker.clone() {
            outlet.watch_outcomes(move |error| breaker.record(error));
        }
        Ok(MonitoredTransport::new(outlet, breaker))
    }

    /// Puts each attempt on the transport of `outlet` in a span.
    #[cfg_attr(not(feature = "otel"), expect(unused_variables))]
    pub fn inbound(&self, outlet: &Outlet, stack: Stack<Inbound>) -> Stack<Inbound> {
        #[cfg(feature = "otel")]
        if let Some(tracing) = &self.tracing {
            return tracing.consumer(outlet.transport(), outlet.identity()).wrap(stack);
        }
        MessageSpans.wrap(stack)
    }
}
