use std::path::PathBuf;

use super::storage::{self, SCRAM_MECHANISMS};
use super::{Kafka, jvm};
use crate::scratch::Scratch;
use crate::server::Server;
use crate::tls::Certificates;
use crate::{Port, Proxy};

/// The settings of a private [`Kafka`].
#[derive(Debug, Default)]
#[must_use]
pub struct KafkaBuilder {
    properties: String,
    behind_proxy: bool,
    sasl_ssl: bool,
    full_speed: bool,
}

impl KafkaBuilder {
    /// Sets a broker property.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties += &format!("{name}={value}\n");
        self
    }

    /// Advertises the broker at a [`Proxy`], so that every connection of a client goes through [`Kafka::proxy`].
    pub fn behind_proxy(mut self) -> Self {
        self.behind_proxy = true;
        self
    }

    /// Requires TLS, and [`Kafka::USER`] and [`Kafka::PASSWORD`] by PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.
    pub fn sasl_ssl(mut self) -> Self {
        self.sasl_ssl = true;
        self
    }

    /// Runs a normal JVM with Kafka's usual threads and index sizes, as a benchmark needs. It starts more slowly.
    pub fn full_speed(mut self) -> Self {
        self.full_speed = true;
        self
    }

    /// For a broker that is never restarted: a stall of the machine does not leave its partitions leaderless.
    pub fn long_lived(self) -> Self {
        self.property("broker.session.timeout.ms", "600000")
    }

    /// Starts the broker.
    pub fn start(self) -> Kafka {
        let scratch = Scratch::new("kafka");
        let ports = [(); 3].map(|()| Port::reserve());
        let [client, direct, controller] = ports.each_ref().map(|port| format!("127.0.0.1:{port}"));
        let proxy = self.behind_proxy.then(|| Proxy::start(ports[0].number()));
        let advertised = proxy.as_ref().map_or_else(|| client.clone(), Proxy::address);
        let certificates = self.sasl_ssl.then(|| Certificates::create(&scratch));
        let protocol = if self.sasl_ssl { "SASL_SSL" } else { "PLAINTEXT" };

        let properties = [
            include_str!("../../kafka/server.properties"),
            if self.full_speed { "" } else { include_str!("../../kafka/small.properties") },
            &format!(
                "listeners=CLIENT://{client},DIRECT://{direct},CONTROLLER://{controller}\n\
                 advertised.listeners=CLIENT://{advertised},DIRECT://{direct}\n\
                 listener.security.protocol.map=CLIENT:{protocol},DIRECT:PLAINTEXT,CONTROLLER:PLAINTEXT\n\
                 controller.quorum.voters=1@{controller}\n"
            ),
            &certificates
                .as_ref()
                .map(|certificates| security_properties(&scratch, certificates))
                .unwrap_or_default(),
            &self.properties,
        ];
        storage::configure(&scratch, &properties.concat());
        storage::format(&scratch, self.sasl_ssl);

        let tuning = if self.full_speed { jvm::FULL_SPEED } else { jvm::QUICK_START };
        let server = storage::run_broker(&scratch, tuning);
        let node = Node {
            server,
            proxy,
            ca: certificates.map(|certificates| certificates.ca),
            scratch,
            _ports: ports,
        };
        Kafka { address: advertised, direct_address: direct, node: Some(node) }
    }
}

/// A broker that this process runs.
#[derive(Debug)]
pub(super) struct Node {
    pub(super) server: Server,
    pub(super) proxy: Option<Proxy>,
    pub(super) ca: Option<PathBuf>,
    scratch: Scratch,
    _ports: [Port; 3],
}

impl Node {
    pub(super) fn erase(&self) {
        storage::erase(&self.scratch);
        storage::format(&self.scratch, self.ca.is_some());
    }
}

fn security_properties(scratch: &Scratch, certificates: &Certificates) -> String {
    let key_and_certificate = [&certificates.key, &certificates.certificate].map(std::fs::read);
    scratch.write(
        "keystore.pem",
        key_and_certificate.map(|file| file.expect("read a PEM file")).concat(),
    );

    let login = |mechanism: &str, module: &str| {
        let mechanism = mechanism.to_lowercase();
        format!(
            "listener.name.client.{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{module};\n"
        )
    };
    [
        "ssl.keystore.type=PEM\nssl.keystore.location=keystore.pem\n".to_owned(),
        format!("sasl.enabled.mechanisms=PLAIN,{}\n", SCRAM_MECHANISMS.join(",")),
        login(
            "PLAIN",
            &format!(
                "plain.PlainLoginModule required user_{}=\"{}\"",
                Kafka::USER,
                Kafka::PASSWORD
            ),
        ),
        SCRAM_MECHANISMS
            .map(|mechanism| login(mechanism, "scram.ScramLoginModule required"))
            .concat(),
    ]
    .concat()
}
