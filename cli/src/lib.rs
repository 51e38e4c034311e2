//! The postroad command.
