use super::{NO_ARGS, READY, Redis};
use crate::Port;
use crate::scratch::Scratch;
use crate::wait::wait_until;

/// Nodes talk to each other this far above their client ports.
const BUS_DISTANCE: u16 = 10_000;

/// A Redis Cluster of three primaries, each of which starts with a third of the slots.
#[derive(Debug)]
pub struct RedisCluster {
    nodes: Vec<Redis>,
    _bus_ports: Vec<Port>,
}

impl RedisCluster {
    /// Starts a cluster.
    pub fn start() -> Self {
        let launch = |_| {
            let (port, bus_port) = Port::reserve_pair(BUS_DISTANCE);
            (
                Redis::launch(
                    Scratch::new("cluster"),
                    port,
                    "cluster-enabled yes\n",
                    NO_ARGS,
                    READY,
                ),
                bus_port,
            )
        };
        let (nodes, bus_ports): (Vec<_>, Vec<_>) = (0..3).map(launch).unzip();
        let addresses = nodes.iter().map(Redis::address);
        nodes[0].cli(
            ["--cluster-yes", "--cluster", "create"].map(String::from).into_iter().chain(addresses),
        );
        for node in &nodes {
            wait_until("the cluster to form", || {
                node.cli(["CLUSTER", "INFO"]).contains("cluster_state:ok")
            });
        }
        Self { nodes, _bus_ports: bus_ports }
    }

    /// The three nodes.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// The nodes' addresses, as `127.0.0.1:PORT,127.0.0.1:PORT,127.0.0.1:PORT`.
    pub fn addresses(&self) -> String {
        self.nodes.iter().map(Redis::address).collect::<Vec<_>>().join(",")
    }

    /// The slot that `key` hashes to.
    pub fn slot_of(&self, key: &str) -> u16 {
        self.nodes[0].cli(["CLUSTER", "KEYSLOT", key]).parse().expect("a slot number")
    }

    /// The index in [`nodes`](Self::nodes) of the node that serves `slot`.
    pub fn owner_of(&self, slot: u16) -> usize {
        self.nodes.iter().position(|node| owns(node, slot)).expect("a node that owns the slot")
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
        for node in self.cluster.nodes.iter().filter(|node| node.port() != self.target.port()) {
            node.expect_ok(&hand_over);
        }
    }
}

fn id(node: &Redis) -> String {
    node.cli(["CLUSTER", "MYID"])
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
