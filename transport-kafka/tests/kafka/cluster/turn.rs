//! Sharing one cluster among tests that harm it.
//!
//! Every turn begins on a whole cluster whose leaders stay where they are, however the last one ended.

use std::{ops::Deref, sync::LazyLock};

use postroad_testbed::{KafkaCluster, KafkaNode, Proxy};
use tokio::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::support::OnDrop;

static CLUSTER: LazyLock<KafkaCluster> = LazyLock::new(KafkaCluster::start);
/// Whether the cluster has recovered from the last harm to a node. A turn is a lock on this.
static IS_WHOLE: RwLock<bool> = RwLock::const_new(true);
static ROUTES: [Mutex<()>; KafkaCluster::ROUTES] =
    [const { Mutex::const_new(()) }; KafkaCluster::ROUTES];

/// A turn beside other tests. It may harm only its own [`Route`]s.
pub struct SharedTurn {
    _lock: RwLockReadGuard<'static, bool>,
}

impl SharedTurn {
    pub async fn take() -> Self {
        let is_whole = IS_WHOLE.read().await;
        if *is_whole {
            return Self { _lock: is_whole };
        }
        drop(is_whole);
        Self { _lock: SoleTurn::take().await.is_whole.downgrade() }
    }
}

impl Deref for SharedTurn {
    type Target = KafkaCluster;

    fn deref(&self) -> &KafkaCluster {
        &CLUSTER
    }
}

/// A turn with no other test on the cluster.
pub struct SoleTurn {
    is_whole: RwLockWriteGuard<'static, bool>,
}

impl SoleTurn {
    pub async fn take() -> Self {
        let mut is_whole = IS_WHOLE.write().await;
        if !*is_whole {
            CLUSTER.wait_until_whole();
            CLUSTER.restore_leaders();
            *is_whole = true;
        }
        Self { is_whole }
    }

    /// Freezes a node until the result is dropped.
    pub fn freeze(&mut self, node: usize) -> OnDrop<'_> {
        self.harm(node, KafkaNode::freeze, KafkaNode::thaw)
    }

    /// Kills a node, which starts again when the result is dropped.
    pub fn kill(&mut self, node: usize) -> OnDrop<'_> {
        self.harm(node, KafkaNode::kill, KafkaNode::restart)
    }

    fn harm(&mut self, node: usize, harm: fn(&KafkaNode), undo: fn(&KafkaNode)) -> OnDrop<'_> {
        *self.is_whole = false;
        let node = &CLUSTER.nodes()[node];
        harm(node);
        OnDrop::new(move || undo(node))
    }
}

impl Deref for SoleTurn {
    type Target = KafkaCluster;

    fn deref(&self) -> &KafkaCluster {
        &CLUSTER
    }
}

/// A proxy before each node, which no other test uses. They are healed when this is dropped.
pub struct Route {
    number: usize,
    _lock: MutexGuard<'static, ()>,
}

impl Route {
    /// Waits for a free route. Take a turn first.
    pub async fn take() -> Self {
        let locks = ROUTES.iter().map(|route| Box::pin(route.lock()));
        let (_lock, number, _) = futures::future::select_all(locks).await;
        Self { number, _lock }
    }

    /// A URL that names every node.
    pub fn url(&self) -> String {
        CLUSTER.proxied_url(self.number)
    }

    /// A URL that names only this node.
    pub fn url_of(&self, node: usize) -> String {
        format!("kafka://{}", self.link_to(node).address())
    }

    pub fn link_to(&self, node: usize) -> &Proxy {
        CLUSTER.nodes()[node].proxy(self.number)
    }

    pub fn links(&self) -> impl Iterator<Item = &Proxy> {
        CLUSTER.nodes().iter().map(|node| node.proxy(self.number))
    }

    pub fn links_except(&self, node: usize) -> impl Iterator<Item = &Proxy> {
        self.links().enumerate().filter(move |(other, _)| *other != node).map(|(_, link)| link)
    }

    pub fn heal(&self) {
        self.links().for_each(Proxy::heal);
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.heal();
    }
}

/// The node that leads each partition of `topic`.
pub fn leaders_of(topic: &str) -> Vec<usize> {
    let partitions = &CLUSTER.topics(topic)[topic];
    partitions.iter().map(|partition| partition.leader.expect("a leader")).collect()
}
