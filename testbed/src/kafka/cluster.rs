use std::collections::BTreeMap;
use std::{io, thread};

use super::protocol::{self, Acl, KafkaOperation, KafkaPartition, Matching, Permission, Resource};
use super::{Kafka, jvm, storage};
use crate::scratch::Scratch;
use crate::server::Server;
use crate::wait::wait_until;
use crate::{Port, Proxy, program};

const NODES: usize = 3;

/// Three Kafka nodes on Kafka's default settings. Each is a broker and a controller, so two must run.
///
/// A client stays on the listeners through which it first connects:
///
/// - [`url`](Self::url) reaches the nodes directly.
/// - [`proxied_url`](Self::proxied_url) reaches each node through a proxy. There are several such routes, so
///   that one client can be cut off from a node while the others are not.
/// - [`restricted_url`](Self::restricted_url) logs in as a user who may do only what ACLs allow.
///
/// Nodes learn of a change one by one. The methods that describe or change the cluster therefore wait
/// until all three agree, and need all three to run.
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
        for resource in [Resource::Topic, Resource::Group] {
            self.create_acl(&Acl {
                user: Kafka::USER,
                permission: Permission::Allow,
                operation: KafkaOperation::All,
                resource,
                name: prefix,
                matching: Matching::Prefixed,
            });
        }
    }

    /// Forbids the restricted user an operation on `topic`.
    pub fn deny(&self, operation: KafkaOperation, topic: &str) {
        self.create_acl(&denial(operation, topic));
    }

    /// Takes back a [`deny`](Self::deny).
    pub fn lift_denial(&self, operation: KafkaOperation, topic: &str) {
        let acl = denial(operation, topic);
        wait_until("every node to drop an ACL", || {
            acl.delete(&self.nodes[0].address()).is_ok()
                && self.ask_all(|node| acl.exists(node)) == Some(false)
        });
    }

    /// The id of the node that coordinates `group`.
    pub fn coordinator_of(&self, group: &str) -> usize {
        self.agreed("a group's coordinator", |node| protocol::coordinator(node, group))
    }

    /// The partitions of each topic whose name begins with `prefix`.
    pub fn topics(&self, prefix: &str) -> BTreeMap<String, Vec<KafkaPartition>> {
        self.agreed("the partitions of some topics", |node| {
            let mut topics = protocol::metadata(node)?.topics;
            topics.retain(|name, _| name.starts_with(prefix));
            Ok(topics)
        })
    }

    /// The id of the node that is the active controller.
    pub fn active_controller(&self) -> usize {
        let mut tool =
            jvm::command(jvm::QUICK_START, "org.apache.kafka.tools.MetadataQuorumCommand");
        tool.args(["--bootstrap-server", &self.addresses(), "describe", "--status"]);
        let status = program::run(&mut tool);
        let id =
            status.lines().find_map(|line| line.strip_prefix("LeaderId:")?.trim().parse().ok());
        id.unwrap_or_else(|| panic!("Kafka names no active controller:\n{status}"))
    }

    /// Waits until all nodes are in the cluster and every copy of every partition is in sync.
    pub fn wait_until_whole(&self) {
        wait_until("every Kafka node to catch up", || {
            self.is_every_partition(|partition| partition.in_sync.len() == partition.replicas.len())
        });
    }

    /// Gives a node that has come back the partitions and groups that it led before.
    ///
    /// Kafka does this by itself every five minutes, which would move leaders in the middle of a test.
    pub fn restore_leaders(&self) {
        wait_until("every partition to have its preferred leader", || {
            protocol::elect_preferred_leaders(&self.nodes[0].address()).is_ok()
                && self.is_every_partition(|partition| {
                    partition.leader == partition.replicas.first().copied()
                })
        });
    }

    /// Whether each node sees all nodes in the cluster, and only partitions that pass `check`.
    fn is_every_partition(&self, check: impl Fn(&KafkaPartition) -> bool) -> bool {
        let passes = self.ask_all(|node| {
            let seen = protocol::metadata(node)?;
            Ok(seen.live_nodes == NODES && seen.topics.values().flatten().all(&check))
        });
        passes == Some(true)
    }

    fn create_acl(&self, acl: &Acl<'_>) {
        wait_until("every node to enforce an ACL", || {
            acl.create(&self.nodes[0].address()).is_ok()
                && self.ask_all(|node| acl.exists(node)) == Some(true)
        });
    }

    /// Asks until every node gives the same answer.
    fn agreed<T: PartialEq>(&self, what: &str, ask: impl Fn(&str) -> io::Result<T>) -> T {
        let mut answer = None;
        wait_until(&format!("the Kafka nodes to agree on {what}"), || {
            answer = self.ask_all(&ask);
            answer.is_some()
        });
        answer.expect("the nodes have agreed")
    }

    /// Calls `ask` with each node's address, and returns the answer if all give the same.
    fn ask_all<T: PartialEq>(&self, ask: impl Fn(&str) -> io::Result<T>) -> Option<T> {
        let mut answers = self.nodes.iter().map(|node| ask(&node.address()).ok());
        let first = answers.next()??;
        answers.all(|answer| answer.as_ref() == Some(&first)).then_some(first)
    }

    fn join(&self, address: impl Fn(&KafkaNode) -> String) -> String {
        self.nodes.iter().map(address).collect::<Vec<_>>().join(",")
    }
}

fn denial(operation: KafkaOperation, topic: &str) -> Acl<'_> {
    Acl {
        user: Kafka::USER,
        permission: Permission::Deny,
        operation,
        resource: Resource::Topic,
        name: topic,
        matching: Matching::Literal,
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
