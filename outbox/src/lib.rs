//! Postroad's PostgreSQL outbox and inbox.
