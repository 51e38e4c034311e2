//! Postroad.
