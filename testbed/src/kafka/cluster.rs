use std::thread;

use super::{Kafka, jvm, storage};
use crate::scratch::Scratch;
use crate::server::Server;
use crate::{LIMIT, Port, Proxy, program};

const NODES: usize = 3;

/// Three Kafka nodes on Kafka's default settings. Each is a broker and a controller, so two must run.
///
/// A client stays on the listeners through which it first connects:
///
/// - [`url`](Self::url) reaches the nodes directly.
/// - [`proxied_url`](Self::proxied_url) reaches each node through a proxy. There are several such routes, so
///   that one client can be cut off from a node while the others are not.
/// - [`restricted_url`](Self::restricted_url) logs in as a user who may do only what ACLs allow.
#[derive(Debug)]
pub struct KafkaCluster {
    nodes: Vec<KafkaNode>,
}

impl KafkaCluster {
    /// How many routes through proxies there are.
    pub const ROUTES: usize = 4;

    /// Starts a cluster.
    pub fn start() -> Self {
        let ports: Vec<_> = (0..NODES).map(|_| Ports::reserve()).collect();
        let voters = ports.iter().enumerate();
        let voters = voters.map(|(id, ports)| format!("{id}@127.0.0.1:{}", ports.controller));
        let voters = &voters.collect::<Vec<_>>().join(",");
        // No node is ready before a second one runs.
        let nodes = thread::scope(|scope| {
            let starting: Vec<_> = (ports.into_iter().enumerate())
                .map(|(id, ports)| scope.spawn(move || KafkaNode::start(id, ports, voters)))
                .collect();
            starting.into_iter().map(|node| node.join().expect("start a Kafka node")).collect()
        });
        Self { nodes }
    }

    /// The three nodes. A node's index is its broker id.
    pub fn nodes(&self) -> &[KafkaNode] {
        &self.nodes
    }

    /// The nodes' own addresses, as `127.0.0.1:PORT,127.0.0.1:PORT,127.0.0.1:PORT`.
    pub fn addresses(&self) -> String {
        self.join(KafkaNode::address)
    }

    /// `kafka://` and the [`addresses`](Self::addresses).
    pub fn url(&self) -> String {
        format!("kafka://{}", self.addresses())
    }

    /// The URL of a client whose connections to each node go through that node's [`proxy`](KafkaNode::proxy)
    /// for `route`.
    pub fn proxied_url(&self, route: usize) -> String {
        format!("kafka://{}", self.join(|node| node.proxy(route).address()))
    }

    /// The URL of [`Kafka::USER`], who has no rights but those from [`allow`](Self::allow). It has a query.
    pub fn restricted_url(&self) -> String {
        let hosts = self.join(|node| format!("127.0.0.1:{}", node.ports.restricted));
        let (user, password) = (Kafka::USER, Kafka::PASSWORD);
        format!("kafka://{user}:{password}@{hosts}?security.protocol=sasl_plaintext")
    }

    /// Gives the restricted user every right on the topics and groups whose names begin with `prefix`.
    pub fn allow(&self, prefix: &str) {
        let resources =
            ["--resource-pattern-type", "prefixed", "--topic", prefix, "--group", prefix];
        self.change_acl("--add", "--allow-principal", "All", &resources);
    }

    /// Forbids the restricted user an operation on `topic`, such as `Write`, `Read` or `All`.
    pub fn deny(&self, operation: &str, topic: &str) {
        self.change_acl("--add", "--deny-principal", operation, &["--topic", topic]);
    }

    /// Takes back a [`deny`](Self::deny).
    pub fn lift_denial(&self, operation: &str, topic: &str) {
        self.change_acl("--remove", "--deny-principal", operation, &["--topic", topic, "--force"]);
    }

    /// The id of the node that coordinates `group`, which must exist.
    pub fn coordinator_of(&self, group: &str) -> usize {
        let class = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand";
        let timeout = LIMIT.as_millis().to_string();
        let table = self
            .run_tool(class, &["--describe", "--state", "--group", group, "--timeout", &timeout]);
        // The coordinator is shown as `HOST:PORT (ID)`.
        let found = self.nodes.iter().position(|node| table.contains(&node.address()));
        found.unwrap_or_else(|| panic!("Kafka names no coordinator of {group}:\n{table}"))
    }

    /// The id of the node that is the active controller.
    pub fn active_controller(&self) -> usize {
        let class = "org.apache.kafka.tools.MetadataQuorumCommand";
        let status = self.run_tool(class, &["describe", "--status"]);
        let id =
            status.lines().find_map(|line| line.strip_prefix("LeaderId:")?.trim().parse().ok());
        id.unwrap_or_else(|| panic!("Kafka names no active controller:\n{status}"))
    }

    fn change_acl(&self, action: &str, effect: &str, operation: &str, resources: &[&str]) {
        let user = format!("User:{}", Kafka::USER);
        let rule = [action, effect, &user, "--operation", operation];
        self.run_tool("org.apache.kafka.tools.AclCommand", &[&rule, resources].concat());
    }

    fn run_tool(&self, class: &str, args: &[&str]) -> String {
        let mut command = jvm::command(jvm::QUICK_START, class);
        program::run(command.args(["--bootstrap-server", &self.addresses()]).args(args))
    }

    fn join(&self, address: impl Fn(&KafkaNode) -> String) -> String {
        self.nodes.iter().map(address).collect::<Vec<_>>().join(",")
    }
}

/// One node of a [`KafkaCluster`].
#[derive(Debug)]
pub struct KafkaNode {
    server: Server,
    proxies: Vec<Proxy>,
    _scratch: Scratch,
    ports: Ports,
}

impl KafkaNode {
    fn start(id: usize, ports: Ports, voters: &str) -> Self {
        let proxies: Vec<_> = ports.routes.iter().map(|port| Proxy::start(port.number())).collect();
        let (user, password) = (Kafka::USER, Kafka::PASSWORD);
        let properties = [
            include_str!("../../kafka/cluster.properties"),
            &ports.listener_properties(&proxies),
            &format!(
                "node.id={id}\n\
                 controller.quorum.voters={voters}\n\
                 listener.name.restricted.plain.sasl.jaas.config=\
                 org.apache.kafka.common.security.plain.PlainLoginModule required \
                 user_{user}=\"{password}\";\n"
            ),
        ];
        let scratch = Scratch::new("kafka");
        storage::configure(&scratch, &properties.concat());
        storage::format(&scratch, false);
        let server = storage::run_broker(&scratch, jvm::QUICK_START);
        Self { server, proxies, _scratch: scratch, ports }
    }

    /// `127.0.0.1:PORT` of the plain listener that no proxy stands before.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports.direct)
    }

    /// The proxy between this node and the clients of [`KafkaCluster::proxied_url`] for `route`.
    pub fn proxy(&self, route: usize) -> &Proxy {
        &self.proxies[route]
    }

    fault_controls!();

    fn server(&self) -> &Server {
        &self.server
    }
}

/// The ports on which one node listens.
#[derive(Debug)]
struct Ports {
    controller: Port,
    direct: Port,
    restricted: Port,
    routes: [Port; KafkaCluster::ROUTES],
}

impl Ports {
    fn reserve() -> Self {
        Self {
            controller: Port::reserve(),
            direct: Port::reserve(),
            restricted: Port::reserve(),
            routes: std::array::from_fn(|_| Port::reserve()),
        }
    }

    fn listener_properties(&self, proxies: &[Proxy]) -> String {
        let (mut bound, mut advertised, mut protocols) = (Vec::new(), Vec::new(), Vec::new());
        let mut add = |name: &str, protocol: &str, port: &Port, advertised_port: u16| {
            bound.push(format!("{name}://127.0.0.1:{port}"));
            advertised.push(format!("{name}://127.0.0.1:{advertised_port}"));
            protocols.push(format!("{name}:{protocol}"));
        };
        add("CONTROLLER", "PLAINTEXT", &self.controller, self.controller.number());
        add("DIRECT", "PLAINTEXT", &self.direct, self.direct.number());
        add("RESTRICTED", "SASL_PLAINTEXT", &self.restricted, self.restricted.number());
        for (route, (port, proxy)) in self.routes.iter().zip(proxies).enumerate() {
            add(&format!("ROUTE{route}"), "PLAINTEXT", port, proxy.port());
        }
        format!(
            "listeners={}\nadvertised.listeners={}\nlistener.security.protocol.map={}\n",
            bound.join(","),
            advertised.join(","),
            protocols.join(",")
        )
    }
}
