//! The suite that every transport passes.

use std::sync::Arc;

use postroad::{async_trait, transport::DynTransport};
use postroad_conformance::{
    DataLoss, Disconnect, Fixture, Garbage, Leftovers, Outage, RefuseDeadLetters, Secrets,
    SmallHistory,
};
use postroad_redis::{Dialect, RedisTransport};
use postroad_testbed::{Proxy, Redis};

const HISTORY: u32 = 300;

/// In a dialect the namespace is the fleet's prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Native,
    BunSane,
    Asena,
}

pub struct Server {
    format: Format,
    redis: Redis,
    proxy: Option<Proxy>,
    options: String,
}

impl Server {
    fn start() -> Self {
        Self { format: Format::Native, redis: Redis::start(), proxy: None, options: String::new() }
    }

    fn behind_proxy() -> Self {
        let server = Self::start();
        Self { proxy: Some(Proxy::start(server.redis.port())), ..server }
    }

    pub fn in_dialect(format: Format) -> Self {
        Self { format, ..Self::behind_proxy() }
    }

    fn dead_letter_key(&self, namespace: &str, service: &str) -> String {
        match self.format {
            Format::Native => format!("{namespace}:dead:{{{service}}}"),
            Format::BunSane => format!("{namespace}{service}:dlq"),
            Format::Asena => format!("{namespace}:dlq"),
        }
    }

    /// One event in each entry, so that entries can be counted.
    fn with_small_history() -> Self {
        Self { options: format!("batch=1&history_events={HISTORY}"), ..Self::start() }
    }

    fn keys(&self, pattern: &str, kind: &str) -> Vec<String> {
        let keys = self.redis.cli(["SCAN", "0", "MATCH", pattern, "COUNT", "100000", "TYPE", kind]);
        keys.lines().skip(1).filter(|key| !key.is_empty()).map(String::from).collect()
    }

    /// The value after each `name` in a reply of `XINFO`.
    fn names(&self, question: &[&str]) -> Vec<String> {
        let reply = self.redis.cli(["XINFO"].iter().chain(question));
        let lines: Vec<_> = reply.lines().collect();
        lines.windows(2).filter(|pair| pair[0] == "name").map(|pair| pair[1].into()).collect()
    }
}

impl Fixture for Server {
    fn transport(&self, namespace: &str) -> DynTransport {
        let address = self.proxy.as_ref().map_or_else(|| self.redis.address(), Proxy::address);
        let native = RedisTransport::new(&format!("redis://{address}?{}", self.options)).unwrap();
        Arc::new(match self.format {
            Format::Native => native,
            Format::BunSane => native.dialect(Dialect::bunsane().secret("").prefix(namespace)),
            Format::Asena => native.dialect(Dialect::asena().prefix(namespace)),
        })
    }

    fn addresses_everything(&self) -> bool {
        self.format == Format::BunSane
    }
}

#[async_trait]
impl RefuseDeadLetters for Server {
    async fn refuse_dead_letters(&self, namespace: &str, service: &str) {
        self.redis.cli(["SET", &self.dead_letter_key(namespace, service), "not a stream"]);
    }

    async fn accept_dead_letters(&self, namespace: &str, service: &str) {
        self.redis.cli(["DEL", &self.dead_letter_key(namespace, service)]);
    }
}

#[async_trait]
impl Garbage for Server {
    async fn write_garbage(&self, namespace: &str, service: &str, subject: &str, bytes: &[u8]) {
        let segment = subject.split('.').next().unwrap();
        let (stream, field) = match self.format {
            Format::Native => (format!("{namespace}:events:{{{segment}}}"), "postroad"),
            Format::BunSane => (format!("{namespace}{service}"), "data"),
            Format::Asena => (format!("{namespace}:evt"), "data"),
        };
        let mut connection = redis::Client::open(self.redis.url()).unwrap();
        redis::cmd("XADD").arg((stream, "*", field, bytes)).exec(&mut connection).unwrap();
    }
}

#[async_trait]
impl DataLoss for Server {
    async fn lose_data(&self, _: &str) {
        self.redis.cli(["FLUSHALL"]);
    }
}

#[async_trait]
impl Outage for Server {
    async fn begin_outage(&self) {
        self.redis.freeze();
    }

    async fn end_outage(&self) {
        self.redis.thaw();
    }
}

#[async_trait]
impl Disconnect for Server {
    async fn disconnect(&self) {
        self.proxy.as_ref().unwrap().cut();
    }
}

#[async_trait]
impl Leftovers for Server {
    async fn groups(&self, namespace: &str) -> Vec<String> {
        let streams = self.keys(&format!("{namespace}:*"), "stream");
        streams.iter().flat_map(|stream| self.names(&["GROUPS", stream])).collect()
    }

    async fn leftovers(&self, namespace: &str) -> Vec<String> {
        let mut found = self.keys(&format!("{namespace}:replies:*"), "stream");
        found.retain(|stream| self.redis.cli(["TTL", stream]) == "-1");
        found.extend(self.keys(&format!("{namespace}:*:owners:*"), "hash"));
        for stream in self.keys(&format!("{namespace}:*"), "stream") {
            for group in self.names(&["GROUPS", &stream]) {
                let consumers = self.names(&["CONSUMERS", &stream, &group]);
                found.extend(
                    consumers.into_iter().chain([group]).filter(|name| name.contains("pr-")),
                );
            }
        }
        found
    }
}

#[async_trait]
impl SmallHistory for Server {
    fn history(&self) -> u32 {
        HISTORY
    }

    async fn stored(&self, namespace: &str, first_segment: &str) -> u32 {
        let streams = self.keys(&format!("{namespace}:events:{{{first_segment}}}*"), "stream");
        streams.iter().map(|stream| self.redis.cli(["XLEN", stream]).parse::<u32>().unwrap()).sum()
    }
}

impl Secrets for Server {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        let url = format!("redis://nobody:{password}@{}", self.redis.address());
        Arc::new(RedisTransport::new(&url).unwrap())
    }
}

postroad_conformance::suite! {
    Server::start() => events, retries, stops, progress, history, start_from_now, fan_out,
        addressing, ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects, keys,
        keys_across_replicas, calls, call_errors, not_found, clock_skew, durable_calls, takeover,
        fencing, poison, rolling_deploy, operations, refused_dead_letters, garbage, data_loss,
        outage, leftovers, secrets;
    Server::behind_proxy() => reconnect;
    Server::with_small_history() => trimming;
}
