//! Postroad's in-memory broker.
