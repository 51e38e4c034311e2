//! Postroad's tower layers: routing, tracing, metrics and the circuit breaker.
