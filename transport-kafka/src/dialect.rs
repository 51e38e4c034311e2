//! The settings for joining a fleet of Asena services.

use std::collections::BTreeMap;

use crate::names::is_topic_name;

/// The format of an Asena fleet, for a service that joins it.
///
/// ```
/// use postroad_kafka::{Dialect, KafkaTransport};
///
/// let fleet = KafkaTransport::new("kafka://localhost")?.dialect(Dialect::asena().prefix("shop"));
/// # Ok::<(), postroad_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Dialect {
    pub(crate) prefix: String,
    pub(crate) in_order: bool,
}

impl Dialect {
    /// Asena's Kafka transport.
    pub fn asena() -> Self {
        Self { prefix: "asena.ms".into(), in_order: true }
    }

    /// The fleet's `topicPrefix`. Default: `asena.ms`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Whether the events of a fleet with one event partition are handled one at a time, in their
    /// order, as Asena handles them. With more partitions a fleet has no order. Default: true.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order, ..self }
    }

    /// Says why a fleet cannot be joined with this prefix or these settings of librdkafka.
    pub(crate) fn check(&self, settings: &BTreeMap<String, String>) -> Result<(), &'static str> {
        if !is_topic_name(&self.prefix) || self.prefix.len() > 180 {
            return Err("the prefix must be 1 to 180 of A-Z, a-z, 0-9, `.`, `_` and `-`");
        }
        let is_codec =
            |name: &str| name.ends_with("compression.type") || name.ends_with("compression.codec");
        let is_unreadable = |codec: &str| !matches!(codec, "none" | "gzip");
        if settings.iter().any(|(name, value)| is_codec(name) && is_unreadable(value)) {
            return Err("Asena's client reads no compression but gzip");
        }
        Ok(())
    }
}
