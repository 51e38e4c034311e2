use super::Redis;
use crate::Port;
use crate::scratch::Scratch;
use crate::wait::wait_until;

/// A Redis primary and its replica, watched by sentinels that fail over after two seconds of silence.
#[derive(Debug)]
pub struct RedisSentinel {
    sentinels: Vec<Redis>,
    nodes: [Redis; 2],
}

impl RedisSentinel {
    /// The name by which the sentinels know the primary.
    pub const NAME: &str = "postroad";

    /// Starts a set with one sentinel.
    pub fn start() -> Self {
        Self::with_sentinels(1)
    }

    /// Starts a set with `count` sentinels, of which a majority must agree on a failover.
    pub fn with_sentinels(count: usize) -> Self {
        let (primary, replica) = (Redis::start(), Redis::start());
        replica.expect_ok(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
        replica.expect_ok(&["CONFIG", "REWRITE"]);
        wait_until("the replica to be online", || {
            primary.cli(["INFO", "replication"]).contains("state=online")
        });
        wait_until("the replica to sync", || {
            replica.cli(["INFO", "replication"]).contains("master_link_status:up")
        });

        let (name, port, quorum) = (Self::NAME, primary.port(), count / 2 + 1);
        let settings = format!(
            "sentinel monitor {name} 127.0.0.1 {port} {quorum}\n\
             sentinel down-after-milliseconds {name} 2000\n\
             sentinel failover-timeout {name} 5000\n"
        );
        let launch = |_| {
            Redis::launch(
                Scratch::new("sentinel"),
                Port::reserve(),
                &settings,
                ["--sentinel"],
                "+monitor",
            )
        };
        let sentinels: Vec<_> = (0..count).map(launch).collect();
        for sentinel in &sentinels {
            wait_until("a sentinel to find the replica and its peers", || {
                sentinel.cli(["SENTINEL", "REPLICAS", name]).contains("master-link-status\nok")
                    && sentinel.cli(["INFO", "sentinel"]).contains(&format!("sentinels={count}"))
            });
        }
        let set = Self { sentinels, nodes: [primary, replica] };
        // A replica that has just synced can get no writes for a second, though its link is up.
        set.wait_for_replication();
        set
    }

    /// Waits until the replica has every write so far, so that a failover would lose none.
    pub fn wait_for_replication(&self) {
        let (primary, replica) = (self.primary(), self.replica());
        // This is replicated like a write, and stores nothing.
        primary.cli(["PUBLISH", "testbed", ""]);
        let written = replication_offset(primary);
        wait_until("the replica to have every write", || replication_offset(replica) >= written);
    }

    /// The sentinels.
    pub fn sentinels(&self) -> &[Redis] {
        &self.sentinels
    }

    /// The sentinels' addresses, as `127.0.0.1:PORT,127.0.0.1:PORT`.
    pub fn addresses(&self) -> String {
        self.sentinels.iter().map(Redis::address).collect::<Vec<_>>().join(",")
    }

    /// The node that the first running sentinel now calls the primary.
    pub fn primary(&self) -> &Redis {
        &self.nodes[self.primary_index()]
    }

    /// The other node.
    pub fn replica(&self) -> &Redis {
        &self.nodes[1 - self.primary_index()]
    }

    fn primary_index(&self) -> usize {
        let sentinel = self
            .sentinels
            .iter()
            .find(|sentinel| sentinel.is_running())
            .expect("a running sentinel");
        let address =
            sentinel.cli(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::NAME]).replace('\n', ":");
        let index = self.nodes.iter().position(|node| node.address() == address);
        index.unwrap_or_else(|| panic!("the sentinel names an unknown primary: {address}"))
    }
}

fn replication_offset(node: &Redis) -> u64 {
    let info = node.cli(["INFO", "replication"]);
    let offset = info.lines().find_map(|line| line.strip_prefix("master_repl_offset:"));
    offset.and_then(|offset| offset.trim().parse().ok()).expect("INFO gives the replication offset")
}
