mod builder;
mod cluster;
mod jvm;
mod protocol;
mod storage;

use std::path::Path;
use std::sync::LazyLock;

pub use builder::KafkaBuilder;
use builder::Node;
pub use cluster::{KafkaCluster, KafkaNode};
pub use protocol::{KafkaOperation, KafkaPartition};

use crate::server::Server;
use crate::{Proxy, program};

/// An Apache Kafka broker: one KRaft node, which does not create topics by itself.
#[derive(Debug)]
pub struct Kafka {
    address: String,
    direct_address: String,
    /// `None` if another process runs the broker.
    node: Option<Node>,
}

impl Kafka {
    /// The variable through which `scripts/test` gives all test processes one broker.
    pub const SHARED_URL_VARIABLE: &str = "POSTROAD_TEST_KAFKA_URL";
    /// The user of a [`sasl_ssl`](KafkaBuilder::sasl_ssl) broker.
    pub const USER: &str = "postroad";
    /// That user's password.
    pub const PASSWORD: &str = "test-secret";

    /// The broker that `POSTROAD_TEST_KAFKA_URL` names, or else one for this whole process.
    ///
    /// Other tests use it too: choose topics and groups of your own, and do not stop it.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Kafka> =
            LazyLock::new(|| match std::env::var(Kafka::SHARED_URL_VARIABLE) {
                Ok(url) => Kafka::at(url.trim_start_matches("kafka://")),
                Err(_) => Kafka::builder().long_lived().start(),
            });
        &SHARED
    }

    /// A broker or cluster that something else runs, at `HOST:PORT[,HOST:PORT…]`. It has no fault controls.
    pub fn at(address: &str) -> Self {
        Self { address: address.into(), direct_address: address.into(), node: None }
    }

    /// Starts a private broker.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Describes a private broker with other settings.
    pub fn builder() -> KafkaBuilder {
        KafkaBuilder::default()
    }

    /// `kafka://127.0.0.1:PORT`, for [`address`](Self::address). It carries no security settings.
    pub fn url(&self) -> String {
        format!("kafka://{}", self.address)
    }

    /// `127.0.0.1:PORT`: the listener for clients, with the proxy and security that were asked for.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// `127.0.0.1:PORT` of a plain listener that no proxy stands before.
    pub fn direct_address(&self) -> &str {
        &self.direct_address
    }

    /// The proxy of a [`behind_proxy`](KafkaBuilder::behind_proxy) broker.
    pub fn proxy(&self) -> &Proxy {
        self.node().proxy.as_ref().expect("this Kafka was not started behind a proxy")
    }

    /// The PEM file of the authority that signed a [`sasl_ssl`](KafkaBuilder::sasl_ssl) broker's certificate.
    pub fn ca_path(&self) -> &Path {
        self.node().ca.as_deref().expect("this Kafka was not started with SASL_SSL")
    }

    /// Kills the broker if it is running, and starts it again with no topics, records or groups.
    pub fn restart_empty(&self) {
        self.kill();
        self.node().erase();
        self.restart();
    }

    /// Runs Kafka's console producer on `input`, one record a line.
    pub fn console_produce(&self, topic: &str, args: &[&str], input: &str) {
        let mut command = jvm::command(jvm::QUICK_START, "org.apache.kafka.tools.ConsoleProducer");
        command.args(["--bootstrap-server", &self.direct_address, "--topic", topic]).args(args);
        program::run_with_input(&mut command, input.as_bytes());
    }

    fault_controls!();

    fn server(&self) -> &Server {
        &self.node().server
    }

    fn node(&self) -> &Node {
        self.node.as_ref().expect("the shared Kafka belongs to another process: use Kafka::start")
    }
}
