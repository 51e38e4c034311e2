//! The suite that every transport passes.

use std::sync::Arc;

use postroad::{async_trait, transport::DynTransport};
use postroad_conformance::{
    DataLoss, Disconnect, Fixture, Garbage, IdleExpiry, Leftovers, Outage, RefuseDeadLetters,
    Secrets, SmallHistory,
};
use postroad_redis::{Dialect, RedisTransport};
use postroad_testbed::{Proxy, Redis, RedisCluster, RedisSentinel};

const HISTORY: u32 = 300;

/// In a dialect the namespace is the fleet's prefix.
#[derive(Clone, Copy)]
pub enum Format {
    Native,
    BunSane { in_order: bool },
    Asena,
}

enum Deployment {
    Single(Box<Redis>),
    Sentinel(Box<RedisSentinel>),
    Cluster(RedisCluster),
}

pub struct Server {
    format: Format,
    deployment: Deployment,
    /// One for each node, or none.
    proxies: Vec<Proxy>,
    options: String,
}

impl Server {
    fn on(deployment: Deployment) -> Self {
        Self { format: Format::Native, deployment, proxies: Vec::new(), options: String::new() }
    }

    fn start() -> Self {
        Self::on(Deployment::Single(Redis::start().into()))
    }

    fn sentinel() -> Self {
        Self::on(Deployment::Sentinel(RedisSentinel::start().into()))
    }

    fn cluster() -> Self {
        Self::on(Deployment::Cluster(RedisCluster::start()))
    }

    fn behind_proxies(self) -> Self {
        let proxies = match &self.deployment {
            Deployment::Single(redis) => vec![Proxy::start(redis.port())],
            Deployment::Cluster(cluster) => cluster.proxies(),
            Deployment::Sentinel(_) => unreachable!("Sentinel names the primary itself"),
        };
        Self { proxies, ..self }
    }

    pub fn in_dialect(format: Format) -> Self {
        Self { format, ..Self::start().behind_proxies() }
    }

    /// One event in each entry, so that entries can be counted.
    fn with_small_history(self) -> Self {
        Self { options: format!("batch=1&history_events={HISTORY}"), ..self }
    }

    fn url(&self, login: &str) -> String {
        let proxy = self.proxies.first().map(Proxy::address);
        let (scheme, place) = match &self.deployment {
            Deployment::Single(redis) => ("redis", proxy.unwrap_or_else(|| redis.address())),
            Deployment::Cluster(nodes) => {
                ("redis+cluster", proxy.unwrap_or_else(|| nodes.addresses()))
            }
            Deployment::Sentinel(set) => {
                ("redis+sentinel", format!("{}/{}", set.addresses(), RedisSentinel::NAME))
            }
        };
        format!("{scheme}://{login}{place}?{}", self.options)
    }

    fn primaries(&self) -> &[Redis] {
        match &self.deployment {
            Deployment::Single(redis) => std::slice::from_ref(redis),
            Deployment::Sentinel(set) => std::slice::from_ref(set.primary()),
            Deployment::Cluster(cluster) => cluster.nodes(),
        }
    }

    /// Every server that holds data.
    fn nodes(&self) -> Vec<&Redis> {
        match &self.deployment {
            Deployment::Sentinel(set) => vec![set.primary(), set.replica()],
            _ => self.primaries().iter().collect(),
        }
    }

    fn holder_of(&self, key: &str) -> &Redis {
        match &self.deployment {
            Deployment::Cluster(cluster) => {
                &cluster.nodes()[cluster.owner_of(cluster.slot_of(key))]
            }
            _ => &self.primaries()[0],
        }
    }

    /// Runs `command` with `key` and `arguments` where the key is.
    fn run(&self, command: &[&str], key: &str, arguments: &[&str]) -> String {
        self.holder_of(key).cli(command.iter().chain([&key]).chain(arguments))
    }

    fn dead_letter_key(&self, namespace: &str, service: &str) -> String {
        match self.format {
            Format::Native => format!("{namespace}:dead:{{{service}}}"),
            Format::BunSane { .. } => format!("{namespace}{service}:dlq"),
            Format::Asena => format!("{namespace}:dlq"),
        }
    }

    fn keys(&self, pattern: &str, kind: &str) -> Vec<String> {
        let mut keys = Vec::new();
        for primary in self.primaries() {
            let found =
                primary.cli(["SCAN", "0", "MATCH", pattern, "COUNT", "100000", "TYPE", kind]);
            keys.extend(found.lines().skip(1).filter(|key| !key.is_empty()).map(String::from));
        }
        keys
    }

    /// The value after each `name` in a reply of `XINFO`.
    fn names(&self, question: &str, stream: &str, arguments: &[&str]) -> Vec<String> {
        let reply = self.run(&["XINFO", question], stream, arguments);
        let lines: Vec<_> = reply.lines().collect();
        lines.windows(2).filter(|pair| pair[0] == "name").map(|pair| pair[1].into()).collect()
    }
}

impl Fixture for Server {
    fn transport(&self, namespace: &str) -> DynTransport {
        let native = RedisTransport::new(&self.url("")).unwrap();
        Arc::new(match self.format {
            Format::Native => native,
            Format::BunSane { in_order } => {
                native.dialect(Dialect::bunsane().secret("").prefix(namespace).in_order(in_order))
            }
            Format::Asena => native.dialect(Dialect::asena().prefix(namespace)),
        })
    }

    fn addresses_everything(&self) -> bool {
        matches!(self.format, Format::BunSane { .. })
    }
}

#[async_trait]
impl RefuseDeadLetters for Server {
    async fn refuse_dead_letters(&self, namespace: &str, service: &str) {
        self.run(&["SET"], &self.dead_letter_key(namespace, service), &["not a stream"]);
    }

    async fn accept_dead_letters(&self, namespace: &str, service: &str) {
        self.run(&["DEL"], &self.dead_letter_key(namespace, service), &[]);
    }
}

#[async_trait]
impl Garbage for Server {
    async fn write_garbage(&self, namespace: &str, service: &str, subject: &str, bytes: &[u8]) {
        let segment = subject.split('.').next().unwrap();
        let (stream, field) = match self.format {
            Format::Native => (format!("{namespace}:events:{{{segment}}}"), "postroad"),
            Format::BunSane { .. } => (format!("{namespace}{service}"), "data"),
            Format::Asena => (format!("{namespace}:evt"), "data"),
        };
        let mut connection = redis::Client::open(self.holder_of(&stream).url()).unwrap();
        redis::cmd("XADD").arg((stream, "*", field, bytes)).exec(&mut connection).unwrap();
    }
}

#[async_trait]
impl DataLoss for Server {
    async fn lose_data(&self, _: &str) {
        self.primaries().iter().for_each(|primary| drop(primary.cli(["FLUSHALL"])));
    }
}

#[async_trait]
impl Outage for Server {
    async fn begin_outage(&self) {
        // The outage may end in a failover, which keeps only what the replica has.
        if let Deployment::Sentinel(set) = &self.deployment {
            set.wait_for_replication();
        }
        self.nodes().into_iter().for_each(Redis::freeze);
    }

    async fn end_outage(&self) {
        self.nodes().into_iter().for_each(Redis::thaw);
    }
}

#[async_trait]
impl Disconnect for Server {
    async fn disconnect(&self) {
        self.proxies.iter().for_each(Proxy::cut);
        if self.proxies.is_empty() {
            self.primaries()[0].cli(["CLIENT", "KILL", "TYPE", "normal"]);
        }
    }
}

#[async_trait]
impl Leftovers for Server {
    async fn groups(&self, namespace: &str) -> Vec<String> {
        let streams = self.keys(&format!("{namespace}:*"), "stream");
        streams.iter().flat_map(|stream| self.names("GROUPS", stream, &[])).collect()
    }

    async fn leftovers(&self, namespace: &str) -> Vec<String> {
        let mut found = self.keys(&format!("{namespace}:replies:*"), "stream");
        let expiries = format!("{namespace}:registry:{{{namespace}}}:expiries");
        found.retain(|stream| self.run(&["HEXISTS"], &expiries, &[stream]) == "0");
        found.extend(self.keys(&format!("{namespace}:*:owners:*"), "hash"));
        for stream in self.keys(&format!("{namespace}:*"), "stream") {
            for group in self.names("GROUPS", &stream, &[]) {
                let consumers = self.names("CONSUMERS", &stream, &[&group]);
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
        streams.iter().map(|stream| self.run(&["XLEN"], stream, &[]).parse::<u32>().unwrap()).sum()
    }
}

#[async_trait]
impl IdleExpiry for Server {
    async fn expire_idle_state(&self, namespace: &str, _: &str) {
        let expiries = format!("{namespace}:registry:{{{namespace}}}:expiries");
        for kind in ["stream", "hash", "list", "string"] {
            for key in self.keys(&format!("{namespace}:*"), kind) {
                let has_ttl = self.run(&["TTL"], &key, &[]) != "-1";
                if has_ttl || self.run(&["HEXISTS"], &expiries, &[&key]) == "1" {
                    self.run(&["DEL"], &key, &[]);
                }
            }
        }
    }
}

impl Secrets for Server {
    fn with_wrong_password(&self, password: &str) -> DynTransport {
        let url = self.url(&format!("nobody:{password}@"));
        Arc::new(RedisTransport::new(&url).unwrap())
    }
}

/// Runs every group on the servers that `$server` starts, and `reconnect` on `$cuttable`.
macro_rules! whole_suite {
    ($server:expr, $cuttable:expr) => {
        postroad_conformance::suite! {
            $server => events, retries, stops, progress, history, start_from_now, fan_out,
                addressing, ids, source, headers, raw_headers, raw_bytes, size_limit, odd_subjects,
                keys, keys_across_replicas, calls, call_errors, not_found, clock_skew,
                durable_calls, takeover, fencing, poison, rolling_deploy, rollback, operations,
                stalls, refused_dead_letters, garbage, data_loss, outage, leftovers, idle_expiry,
                secrets;
            $cuttable => reconnect;
            $server.with_small_history() => trimming;
        }
    };
}

whole_suite!(Server::start(), Server::start().behind_proxies());

mod on_sentinel {
    use super::Server;

    whole_suite!(Server::sentinel(), Server::sentinel());
}

mod on_cluster {
    use super::Server;

    whole_suite!(Server::cluster(), Server::cluster().behind_proxies());
}
