use super::{READY, Redis};
use crate::scratch::Scratch;
use crate::wait::wait_until;
use crate::{Port, Proxy};

/// Nodes talk to each other this far above their client ports.
const BUS_DISTANCE: u16 = 10_000;
const PRIMARIES: usize = 3;

/// A Redis Cluster of three primaries, each of which starts with a third of the slots.
#[derive(Debug)]
pub struct RedisCluster {
    nodes: Vec<Redis>,
    _bus_ports: Vec<Port>,
}

impl RedisCluster {
    /// Starts a cluster with no replicas.
    pub fn start() -> Self {
        Self::launch(0, &[])
    }

    /// Starts a cluster with a replica for each primary, and more arguments for all six nodes.
    ///
    /// A replica takes over after 15 s, unless `--cluster-node-timeout` says otherwise.
    pub fn with_replicas(args: &[&str]) -> Self {
        let cluster = Self::launch(1, args);
        cluster.wait_until_whole();
        cluster
    }

    fn launch(replicas_each: usize, args: &[&str]) -> Self {
        let launch = |_| {
            let (port, bus_port) = Port::reserve_pair(BUS_DISTANCE);
            let settings = "cluster-enabled yes\n";
            (Redis::launch(Scratch::new("cluster"), port, settings, args, READY), bus_port)
        };
        let (nodes, bus_ports): (Vec<_>, Vec<_>) =
            (0..PRIMARIES * (1 + replicas_each)).map(launch).unzip();
        let replicas = replicas_each.to_string();
        let create = ["--cluster-yes", "--cluster-replicas", &replicas, "--cluster", "create"];
        nodes[0].cli(create.map(String::from).into_iter().chain(nodes.iter().map(Redis::address)));
        for node in &nodes {
            wait_until("the cluster to form", || is_serving(node));
        }
        Self { nodes, _bus_ports: bus_ports }
    }

    /// Waits until every node serves and every replica is in sync. No node may be down or frozen.
    pub fn wait_until_whole(&self) {
        let replicas = self.nodes.len() - PRIMARIES;
        wait_until("the cluster to be whole", || {
            let is_in_sync =
                |node: &&Redis| node.cli(["INFO", "replication"]).contains("master_link_status:up");
            let knows_all = |node: &Redis| {
                let table = node.cli(["CLUSTER", "NODES"]);
                table.matches("slave").count() == replicas && !table.contains("fail")
            };
            self.nodes.iter().filter(is_in_sync).count() == replicas
                && self.nodes.iter().all(|node| is_serving(node) && knows_all(node))
        });
    }

    /// Every node. The first three start as the primaries.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// Starts a proxy for each node, in the order of [`nodes`](Self::nodes).
    ///
    /// Through them `CLUSTER SLOTS` names these proxies in place of the nodes. So a client that has
    /// a set of its own can be cut off from one node, while other clients and the nodes are not.
    pub fn proxies(&self) -> Vec<Proxy> {
        let proxies: Vec<_> = self.nodes.iter().map(|node| Proxy::start(node.port())).collect();
        let announced = |port| format!("127.0.0.1\r\n:{port}\r\n");
        for proxy in &proxies {
            for (node, its_proxy) in self.nodes.iter().zip(&proxies) {
                proxy.replace_in_replies(announced(node.port()), announced(its_proxy.port()));
            }
        }
        proxies
    }

    /// The nodes' addresses, as `127.0.0.1:PORT,127.0.0.1:PORT,…`.
    pub fn addresses(&self) -> String {
        self.nodes.iter().map(Redis::address).collect::<Vec<_>>().join(",")
    }

    /// The slot that `key` hashes to.
    pub fn slot_of(&self, key: &str) -> u16 {
        let node = self.nodes.iter().find(|node| node.answers()).expect("a node that answers");
        node.cli(["CLUSTER", "KEYSLOT", key]).parse().expect("a slot number")
    }

    /// The index in [`nodes`](Self::nodes) of the node that serves `slot`.
    ///
    /// If that node is down or frozen, this waits for its replica to take over.
    pub fn owner_of(&self, slot: u16) -> usize {
        let mut owner = None;
        wait_until("a node to serve the slot", || {
            owner = self.nodes.iter().position(|node| node.answers() && owns(node, slot));
            owner.is_some()
        });
        owner.expect("an owner")
    }

    /// Moves `slot`, keys included, to the node at index `to`.
    pub fn move_slot(&self, slot: u16, to: usize) {
        self.begin_move(slot, to).finish();
    }

    /// Begins to move `slot` to the node at index `to`, so that a test can act at each stage of the move.
    pub fn begin_move(&self, slot: u16, to: usize) -> SlotMove<'_> {
        let (source, target, slot) =
            (&self.nodes[self.owner_of(slot)], &self.nodes[to], slot.to_string());
        assert_ne!(source.port(), target.port(), "node {to} already owns slot {slot}");
        target.expect_ok(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source)]);
        source.expect_ok(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target)]);
        SlotMove { cluster: self, slot, source, target }
    }
}

/// A slot on its way between two nodes. Its old owner answers `ASK` for the keys that it does not have.
#[derive(Debug)]
#[must_use = "the slot stays half moved until `finish`"]
pub struct SlotMove<'a> {
    cluster: &'a RedisCluster,
    slot: String,
    source: &'a Redis,
    target: &'a Redis,
}

impl SlotMove<'_> {
    /// Moves up to `count` keys, and returns how many it found to move.
    pub fn move_keys(&self, count: usize) -> usize {
        let keys = self.source.cli(["CLUSTER", "GETKEYSINSLOT", &self.slot, &count.to_string()]);
        if !keys.is_empty() {
            let migrate =
                ["MIGRATE", "127.0.0.1", &self.target.port.to_string(), "", "0", "60000", "KEYS"];
            let reply = self.source.cli(migrate.into_iter().chain(keys.lines()));
            assert!(reply == "OK" || reply == "NOKEY", "MIGRATE failed: {reply}");
        }
        keys.lines().count()
    }

    /// Moves the remaining keys and hands the slot over.
    pub fn finish(self) {
        while self.move_keys(100) > 0 {}
        let hand_over = ["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.target)];
        // The new owner must know first, or the two would send clients back and forth.
        self.target.expect_ok(&hand_over);
        for node in &self.cluster.nodes {
            if node.port() != self.target.port() && node.cli(["ROLE"]).starts_with("master") {
                node.expect_ok(&hand_over);
            }
        }
    }
}

fn id(node: &Redis) -> String {
    node.cli(["CLUSTER", "MYID"])
}

fn is_serving(node: &Redis) -> bool {
    node.cli(["CLUSTER", "INFO"]).contains("cluster_state:ok")
}

fn owns(node: &Redis, slot: u16) -> bool {
    let table = node.cli(["CLUSTER", "NODES"]);
    let own_row = table.lines().find(|row| row.contains("myself")).expect("a node's own row");
    // Eight columns come before the slots, each `N` or `FIRST-LAST`; a slot on the move is in brackets.
    own_row.split(' ').skip(8).any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse::<u16>(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&slot))
    })
}
