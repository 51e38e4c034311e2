//! Postroad's transport trait, envelope, delivery engine and client.
