//! Choosing a transport by URL.

use postroad_core::{
    Error, ErrorKind, Result,
    transport::{DynTransport, from_registered_scheme, registered_schemes},
};

const REDIS: [&str; 6] =
    ["redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster"];
const KAFKA: [&str; 1] = ["kafka"];
const NATS: [&str; 1] = ["nats"];

/// The transport for a URL, such as `redis://localhost`, `kafka://localhost:9092`,
/// `nats://localhost` or `memory://`.
///
/// It connects when the app starts. Other adapters join with
/// [`register_scheme`](postroad_core::transport::register_scheme).
pub fn transport(url: &str) -> Result<DynTransport> {
    let url = url.trim();
    // What is not plainly a scheme may be a password, and stays out of the error.
    let is_scheme =
        |text: &&str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
    let Some(scheme) = url.split_once("://").map(|(scheme, _)| scheme).filter(is_scheme) else {
        return Err(invalid(
            "the broker's URL has no scheme: write it as in redis://localhost:6379",
        ));
    };
    let scheme = scheme.to_ascii_lowercase();
    if let Some(registered) = from_registered_scheme(&scheme, url) {
        return registered;
    }
    match scheme.as_str() {
        "memory" => Ok(std::sync::Arc::new(postroad_memory::MemoryTransport::from_url(url)?)),

        #[cfg(feature = "redis")]
        scheme if REDIS.contains(&scheme) => {
            Ok(std::sync::Arc::new(postroad_redis::RedisTransport::new(url)?))
        }

        #[cfg(feature = "kafka")]
        "kafka" => Ok(std::sync::Arc::new(postroad_kafka::KafkaTransport::new(url)?)),

        #[cfg(feature = "nats")]
        "nats" => {
            let nats = postroad_nats::NatsTransport::new(url)?;
            Ok(postroad_core::transport::IntoTransport::into_transport(nats))
        }

        scheme => Err(unknown_scheme(scheme)),
    }
}

fn unknown_scheme(scheme: &str) -> Error {
    let features = [("redis", &REDIS[..]), ("kafka", &KAFKA[..]), ("nats", &NATS[..])];
    if let Some((feature, _)) = features.iter().find(|(_, schemes)| schemes.contains(&scheme)) {
        return invalid(format!(
            "{scheme}:// needs the `{feature}` feature of postroad, which this program was built without"
        ));
    }
    let known = [&["memory"][..], &REDIS, &KAFKA, &NATS, &registered_schemes()].concat().join(", ");
    invalid(format!("no transport has the scheme {scheme}://; known schemes: {known}"))
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}
