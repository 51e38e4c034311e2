//! The conformance suite, for what each format can do.

use std::sync::Arc;

use postroad::{async_trait, transport::DynTransport};
use postroad_conformance::{DataLoss, Disconnect, Fixture, Garbage, Outage, RefuseDeadLetters};
use postroad_redis::{Dialect, RedisTransport};
use postroad_testbed::{Proxy, Redis};

/// The namespace is the fleet's prefix.
struct Server {
    redis: Redis,
    proxy: Proxy,
    is_bunsane: bool,
}

impl Server {
    fn start(is_bunsane: bool) -> Self {
        let redis = Redis::start();
        Self { proxy: Proxy::start(redis.port()), redis, is_bunsane }
    }

    fn dead_letter_key(&self, prefix: &str, service: &str) -> String {
        [prefix, if self.is_bunsane { service } else { "" }, ":dlq"].concat()
    }
}

impl Fixture for Server {
    fn transport(&self, namespace: &str) -> DynTransport {
        let dialect =
            if self.is_bunsane { Dialect::bunsane().secret("") } else { Dialect::asena() };
        let transport = RedisTransport::new(&format!("redis://{}", self.proxy.address())).unwrap();
        Arc::new(transport.dialect(dialect.prefix(namespace)))
    }

    fn addresses_everything(&self) -> bool {
        self.is_bunsane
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
    async fn write_garbage(&self, namespace: &str, service: &str, _: &str, bytes: &[u8]) {
        let stream = [namespace, if self.is_bunsane { service } else { ":evt" }].concat();
        self.redis.cli(["XADD", &stream, "*", "data", str::from_utf8(bytes).unwrap()]);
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
        self.proxy.cut();
    }
}

mod bunsane {
    use super::Server;

    postroad_conformance::suite! {
        Server::start(true) => events, retries, stops, progress, history, start_from_now,
            addressing, ids, source, size_limit, odd_subjects, calls, call_errors, not_found,
            durable_calls, takeover, fencing, poison, rolling_deploy, refused_dead_letters, garbage,
            data_loss, outage, reconnect;
    }
}

mod asena {
    use super::Server;

    postroad_conformance::suite! {
        Server::start(false) => events, retries, stops, progress, history, start_from_now, fan_out,
            ids, headers, size_limit, odd_subjects, calls, not_found, durable_calls, takeover,
            fencing, poison, refused_dead_letters, garbage, data_loss, outage;
    }
}
