//! The NATS transport on real servers.

mod conformance;
