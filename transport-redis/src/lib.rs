//! Postroad's Redis Streams transport.
