//! Postroad's Kafka transport.
