//! A private broker, with ways to it that can be disturbed and one that cannot.

use std::time::Duration;

use postroad_testbed::{Kafka, KafkaCluster, Nats, Proxy, Redis, RedisCluster};

/// Which broker to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum BrokerKind {
    /// One Redis, with `appendfsync always`.
    Redis,
    /// One Kafka node.
    Kafka,
    /// One NATS server.
    Nats,
    /// A Redis Cluster of three primaries, each with a replica.
    RedisCluster,
    /// Three Kafka nodes on Kafka's default settings.
    KafkaCluster,
}

impl BrokerKind {
    /// Whether it has several nodes.
    pub fn is_cluster(self) -> bool {
        matches!(self, Self::RedisCluster | Self::KafkaCluster)
    }

    /// Whether it is one Redis or several.
    pub fn is_redis(self) -> bool {
        matches!(self, Self::Redis | Self::RedisCluster)
    }

    /// A lease that lets many faults fit in a run. By default Kafka accepts none below six seconds.
    pub fn short_lease(self) -> Duration {
        Duration::from_secs(if self == Self::KafkaCluster { 6 } else { 2 })
    }
}

/// A running broker.
///
/// A *route* is a set of proxies, one for each node. A process uses one route, or none.
#[derive(Debug)]
pub enum Broker {
    /// Redis and its proxy.
    Redis(Box<(Redis, Proxy)>),
    /// Kafka, which has its own.
    Kafka(Box<Kafka>),
    /// NATS and its proxy.
    Nats(Box<(Nats, Proxy)>),
    /// A Redis Cluster and its routes.
    RedisCluster(RedisCluster, Vec<Vec<Proxy>>),
    /// A Kafka cluster, which has its own.
    KafkaCluster(KafkaCluster),
}

/// Calls a method that the nodes of every broker have.
macro_rules! on_node {
    ($broker:expr, $node:expr, $method:ident) => {
        match $broker {
            Broker::Redis(redis) => redis.0.$method(),
            Broker::Kafka(kafka) => kafka.$method(),
            Broker::Nats(nats) => nats.0.$method(),
            Broker::RedisCluster(cluster, _) => cluster.nodes()[$node].$method(),
            Broker::KafkaCluster(cluster) => cluster.nodes()[$node].$method(),
        }
    };
}

impl Broker {
    /// Starts a broker that keeps all that it has confirmed when a node is killed.
    pub fn start(kind: BrokerKind) -> Self {
        match kind {
            BrokerKind::Redis => Self::redis(&["--appendonly", "yes", "--appendfsync", "always"]),
            BrokerKind::Kafka => Self::Kafka(Box::new(Kafka::builder().behind_proxy().start())),
            BrokerKind::Nats => {
                let nats = Nats::start();
                let proxy = Proxy::start(nats.port());
                Self::Nats(Box::new((nats, proxy)))
            }
            BrokerKind::RedisCluster => {
                let cluster = RedisCluster::with_replicas(&["--appendonly", "yes"]);
                let routes = (0..KafkaCluster::ROUTES).map(|_| cluster.proxies()).collect();
                Self::RedisCluster(cluster, routes)
            }
            BrokerKind::KafkaCluster => Self::KafkaCluster(KafkaCluster::start()),
        }
    }

    pub(super) fn redis(args: &[&str]) -> Self {
        let redis = Redis::with_args(args);
        let proxy = Proxy::start(redis.port());
        Self::Redis(Box::new((redis, proxy)))
    }

    /// The URL that avoids the proxies.
    pub fn url(&self) -> String {
        match self {
            Self::Redis(redis) => redis.0.url(),
            Self::Kafka(kafka) => format!("kafka://{}", kafka.direct_address()),
            Self::Nats(nats) => nats.0.url(),
            Self::RedisCluster(cluster, _) => format!("redis+cluster://{}", cluster.addresses()),
            Self::KafkaCluster(cluster) => cluster.url(),
        }
    }

    pub(super) fn routes(&self) -> usize {
        match self {
            Self::Redis(_) | Self::Kafka(_) | Self::Nats(_) => 1,
            Self::RedisCluster(_, routes) => routes.len(),
            Self::KafkaCluster(_) => KafkaCluster::ROUTES,
        }
    }

    pub(super) fn proxied_url(&self, route: usize) -> String {
        let scheme = match self {
            Self::Redis(_) => "redis",
            Self::RedisCluster(..) => "redis+cluster",
            Self::Kafka(_) | Self::KafkaCluster(_) => "kafka",
            Self::Nats(_) => "nats",
        };
        let addresses: Vec<_> = self.route(route).into_iter().map(Proxy::address).collect();
        format!("{scheme}://{}", addresses.join(","))
    }

    /// The route's proxies, in the order of the nodes.
    pub(super) fn route(&self, route: usize) -> Vec<&Proxy> {
        match self {
            Self::Redis(redis) => vec![&redis.1],
            Self::Kafka(kafka) => vec![kafka.proxy()],
            Self::Nats(nats) => vec![&nats.1],
            Self::RedisCluster(_, routes) => routes[route].iter().collect(),
            Self::KafkaCluster(cluster) => {
                cluster.nodes().iter().map(|node| node.proxy(route)).collect()
            }
        }
    }

    /// The proxies of every route.
    pub(super) fn proxies(&self) -> impl Iterator<Item = &Proxy> {
        (0..self.routes()).flat_map(|route| self.route(route))
    }

    /// Empty if the broker is not Redis.
    pub(super) fn redis_nodes(&self) -> &[Redis] {
        match self {
            Self::Redis(redis) => std::slice::from_ref(&redis.0),
            Self::RedisCluster(cluster, _) => cluster.nodes(),
            Self::Kafka(_) | Self::KafkaCluster(_) | Self::Nats(_) => &[],
        }
    }

    pub(super) fn kill(&self, node: usize) {
        on_node!(self, node, kill);
    }

    pub(super) fn restart(&self, node: usize) {
        on_node!(self, node, restart);
    }

    pub(super) fn freeze(&self, node: usize) {
        on_node!(self, node, freeze);
    }

    pub(super) fn thaw(&self, node: usize) {
        on_node!(self, node, thaw);
    }

    pub(super) fn pid(&self, node: usize) -> u32 {
        on_node!(self, node, pid)
    }
}

/// One field of a Redis node's `INFO`, or nothing if it has no such field.
pub(super) fn redis_info(node: &Redis, field: &str) -> String {
    let info = node.cli(["INFO"]);
    let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_default().into()
}
