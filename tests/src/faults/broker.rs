//! A private broker, with a way to it that can be disturbed and one that cannot.

use postroad_testbed::{Kafka, Proxy, Redis};

/// Which broker to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum BrokerKind {
    /// Redis, with `appendfsync always`.
    Redis,
    /// One Kafka node.
    Kafka,
}

/// A running broker.
#[derive(Debug)]
pub enum Broker {
    /// Redis and its proxy.
    Redis(Box<(Redis, Proxy)>),
    /// Kafka, which has its own.
    Kafka(Box<Kafka>),
}

/// Calls a method that both servers have.
macro_rules! on_server {
    ($broker:expr, $method:ident) => {
        match $broker {
            Broker::Redis(redis) => redis.0.$method(),
            Broker::Kafka(kafka) => kafka.$method(),
        }
    };
}

impl Broker {
    /// Starts a broker that keeps all that it has confirmed when it is killed.
    pub fn start(kind: BrokerKind) -> Self {
        match kind {
            BrokerKind::Redis => Self::redis(&["--appendonly", "yes", "--appendfsync", "always"]),
            BrokerKind::Kafka => Self::Kafka(Box::new(Kafka::builder().behind_proxy().start())),
        }
    }

    pub(super) fn redis(args: &[&str]) -> Self {
        let redis = Redis::with_args(args);
        let proxy = Proxy::start(redis.port());
        Self::Redis(Box::new((redis, proxy)))
    }

    /// The URL that avoids the proxy.
    pub fn url(&self) -> String {
        match self {
            Self::Redis(redis) => redis.0.url(),
            Self::Kafka(kafka) => format!("kafka://{}", kafka.direct_address()),
        }
    }

    pub(super) fn proxied_url(&self) -> String {
        match self {
            Self::Redis(redis) => format!("redis://{}", redis.1.address()),
            Self::Kafka(kafka) => kafka.url(),
        }
    }

    pub(super) fn proxy(&self) -> &Proxy {
        match self {
            Self::Redis(redis) => &redis.1,
            Self::Kafka(kafka) => kafka.proxy(),
        }
    }

    pub(super) fn kill(&self) {
        on_server!(self, kill);
    }

    pub(super) fn restart(&self) {
        on_server!(self, restart);
    }

    pub(super) fn freeze(&self) {
        on_server!(self, freeze);
    }

    pub(super) fn thaw(&self) {
        on_server!(self, thaw);
    }

    pub(super) fn pid(&self) -> u32 {
        on_server!(self, pid)
    }
}
