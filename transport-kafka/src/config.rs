//! What a user configures, from a URL or with the builder's methods.

use std::{collections::BTreeMap, fmt::Display};

use postroad_core::{
    Error, ErrorKind, Result, Subject,
    transport::{BrokerUrl, UrlError},
};
use rdkafka::{ClientConfig, error::KafkaError};

use crate::{Dialect, ExternalTopic, names::is_topic_name};

/// librdkafka's settings on which a guarantee rests, and why.
const REFUSED: &[(&[&str], &str)] = &[
    (&["bootstrap.servers", "metadata.broker.list"], "the brokers are the URL's hosts"),
    (
        &["acks", "request.required.acks", "delivery.report.only.error"],
        "an emit waits for all in-sync replicas",
    ),
    (
        &["enable.idempotence", "retries", "message.send.max.retries", "queuing.strategy"],
        "resends must neither repeat nor reorder records",
    ),
    (&["transactional.id"], "records are written outside transactions"),
    (&["partitioner"], "all producers must agree on a key's partition"),
    (&["message.timeout.ms", "delivery.timeout.ms"], "set the app's publish timeout"),
    (&["message.max.bytes"], "set the app's message size"),
    (&["session.timeout.ms", "max.poll.interval.ms"], "set the app's lease and drain"),
    (&["auto.offset.reset"], "set the app's `start_from`"),
    (&["allow.auto.create.topics"], "topics are created explicitly: see `create_topics`"),
    (
        &["enable.auto.commit", "auto.commit.enable", "enable.auto.offset.store"],
        "an offset is committed only once its record is settled",
    ),
    (
        &[
            "group.id",
            "group.instance.id",
            "group.protocol",
            "group.protocol.type",
            "group.remote.assignor",
            "partition.assignment.strategy",
            "enable.partition.eof",
        ],
        "the transport runs its own groups",
    ),
];

#[derive(Clone)]
pub(crate) struct Config {
    pub brokers: String,
    pub event_partitions: u16,
    pub request_partitions: u16,
    pub replication: Option<u16>,
    pub create_topics: bool,
    pub externals: Vec<ExternalTopic>,
    pub dialect: Option<Dialect>,
    /// Passed to librdkafka. The values may be secrets.
    pub native: BTreeMap<String, String>,
}

impl Config {
    /// No error quotes the URL, since a mistyped one may have its password anywhere.
    pub fn from_url(url: &str) -> Result<Self> {
        let url = match BrokerUrl::parse(url) {
            Ok(url) if url.scheme == "kafka" => url,
            Ok(_) | Err(UrlError::Scheme) => {
                return Err(invalid("a Kafka URL begins with kafka://"));
            }
            Err(fault) => return Err(invalid(format!("the Kafka URL is not valid: {fault}"))),
        };
        if !url.path.is_empty() {
            return Err(invalid("a Kafka URL has no path after its hosts"));
        }
        let brokers: Vec<_> = url.hosts.iter().map(|host| host.address(9092)).collect();
        let mut config = Self {
            brokers: brokers.join(","),
            event_partitions: 12,
            request_partitions: 6,
            replication: None,
            create_topics: true,
            externals: Vec::new(),
            dialect: None,
            native: BTreeMap::new(),
        };
        if url.user.is_some() || url.password.is_some() {
            config.set("security.protocol", "sasl_ssl");
            config.set("sasl.mechanism", "PLAIN");
            config.set("sasl.username", &url.user.unwrap_or_default());
            config.set("sasl.password", &url.password.unwrap_or_default());
        }
        let mut options = url.options;
        // The dialect comes first, since other options set parts of it.
        options.sort_by_key(|(name, _)| name != "dialect");
        for (name, value) in options {
            config.apply(&name, &value)?;
        }
        config.check()?;
        Ok(config)
    }

    fn apply(&mut self, name: &str, value: &str) -> Result<()> {
        let count = || value.parse().map_err(|_| invalid(format!("{name} must be 1 to 10,000")));
        match name {
            "partitions" => self.event_partitions = count()?,
            "request_partitions" => self.request_partitions = count()?,
            "replication" => self.replication = Some(count()?),
            "create_topics" => {
                let parsed = value.parse();
                self.create_topics =
                    parsed.map_err(|_| invalid("create_topics must be true or false"))?;
            }
            "dialect" => {
                self.dialect = match value {
                    "asena" => Some(Dialect::asena()),
                    "native" => None,
                    _ => return Err(invalid("on Kafka, dialect must be asena or native")),
                }
            }
            "prefix" => {
                let dialect = self.dialect.as_mut();
                dialect.ok_or_else(|| invalid("prefix needs dialect=asena"))?.prefix = value.into();
            }
            "in_order" => {
                let in_order =
                    value.parse().map_err(|_| invalid("in_order must be true or false"))?;
                let dialect = self.dialect.as_mut();
                dialect.ok_or_else(|| invalid("in_order needs dialect=asena"))?.in_order = in_order;
            }
            "external" => {
                self.externals.extend(value.split(',').map(|entry| match entry.split_once(':') {
                    Some((topic, header)) => ExternalTopic::new(topic).key_header(header),
                    None => ExternalTopic::new(entry),
                }))
            }
            _ => self.set(name, value),
        }
        Ok(())
    }

    /// Keeps each setting under one of its names, so that it replaces a default of ours.
    pub fn set(&mut self, name: &str, value: &str) {
        let name = match name {
            "sasl.mechanisms" => "sasl.mechanism",
            "queue.buffering.max.ms" => "linger.ms",
            "fetch.message.max.bytes" => "max.partition.fetch.bytes",
            name => name,
        };
        self.native.insert(name.into(), value.into());
    }

    /// The size in bytes up to which a producer fills a batch.
    pub fn batch_size(&self) -> usize {
        const LIBRDKAFKA_DEFAULT: usize = 1_000_000;
        self.native
            .get("batch.size")
            .and_then(|size| size.parse().ok())
            .unwrap_or(LIBRDKAFKA_DEFAULT)
    }

    pub fn check(&self) -> Result<()> {
        let counts = [
            ("partitions", self.event_partitions),
            ("request_partitions", self.request_partitions),
            ("replication", self.replication.unwrap_or(1)),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| !(1..=10_000).contains(count)) {
            return Err(invalid(format!("{name} must be 1 to 10,000")));
        }
        for (nth, ExternalTopic { name, .. }) in self.externals.iter().enumerate() {
            if !is_topic_name(name) || Subject::new(name).is_err() {
                let rule = "its name must be valid both as a topic and as a subject";
                return Err(invalid(format!("external topic {name:?}: {rule}")));
            }
            if self.externals[..nth].iter().any(|earlier| earlier.name == *name) {
                return Err(invalid(format!("external topic {name} is listed twice")));
            }
        }
        if let Some(dialect) = &self.dialect {
            dialect.check(&self.native).map_err(invalid)?;
        }
        self.native.iter().try_for_each(|(name, value)| check_native(name, value))
    }
}

fn check_native(name: &str, value: &str) -> Result<()> {
    // librdkafka takes a topic's settings with this prefix too.
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    let is_as_ours =
        matches!((bare, value), ("acks", "all" | "-1") | ("enable.idempotence", "true"));
    if let Some((_, why)) = REFUSED.iter().find(|(names, _)| names.contains(&bare) && !is_as_ours) {
        return Err(invalid(format!("the Kafka setting {name} cannot be changed: {why}")));
    }
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(_, why, ..)) => {
            Err(invalid(format!("the Kafka setting {name:?} is not valid: {why}")))
        }
        Err(_) => Err(invalid(format!("the Kafka setting {name:?} holds a null character"))),
    }
}

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}
