//! Reaching the server that holds a key: one server, Sentinel's primary or a Cluster node.

mod dial;
mod fault;
mod socket;
mod topology;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::Result;
use redis::{Cmd, FromRedisValue, Pipeline, Value};

pub(crate) use dial::{Connection, Subscription, arguments_of};
pub(crate) use fault::{Fault, parse};

use crate::{
    config::{Address, Config, Layout},
    names, script,
};
use dial::Dialer;
use topology::Topology;

/// How long a server may be silent before its connection counts as dead.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

/// In milliseconds. Together they last about as long as [`PATIENCE`].
const REDIRECTION_PAUSES: [u64; 10] = [0, 10, 40, 100, 250, 500, 500, 500, 500, 500];

/// A Cluster slot. A single server is the case of one.
pub(crate) type Slot = u16;

/// What a shared connection is for. What can take long is kept away from leases and acknowledgements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Commands,
    /// Large writes, and reads that may be large.
    Transfers,
    /// Writes that end in `WAIT`.
    Waiting,
}

impl Purpose {
    /// For a write of so many bytes.
    pub fn for_size(bytes: usize) -> Self {
        if bytes > 64 * 1024 { Self::Transfers } else { Self::Commands }
    }
}

type SharedConnection = Arc<tokio::sync::Mutex<Option<Connection>>>;

/// The servers of one transport, and the connections that its tasks share.
pub(crate) struct Servers {
    dialer: Dialer,
    topology: Topology,
    is_cluster: bool,
    shared: Mutex<HashMap<(Address, Purpose), SharedConnection>>,
    dials: AtomicU64,
}

impl Servers {
    pub fn new(config: &Config, publish_timeout: Duration) -> Result<Self> {
        Ok(Self {
            dialer: Dialer::new(config, publish_timeout)?,
            topology: Topology::new(config),
            is_cluster: matches!(config.layout, Layout::Cluster),
            shared: Mutex::default(),
            dials: AtomicU64::default(),
        })
    }

    pub fn is_cluster(&self) -> bool {
        self.is_cluster
    }

    /// Whether this is a cluster of which some node still answers.
    pub fn has_other_nodes_up(&self) -> bool {
        self.is_cluster && self.topology.is_reachable()
    }

    /// How many connections have been made. While it stays the same, no server has been replaced.
    pub fn dials(&self) -> u64 {
        self.dials.load(SeqCst)
    }

    pub fn slot(&self, key: &str) -> Slot {
        if self.is_cluster { names::slot_of(key) } else { 0 }
    }

    /// A slot of each primary.
    pub async fn one_slot_each(&self) -> Result<Vec<Slot>, Fault> {
        self.topology.one_slot_each(&self.dialer).await
    }

    /// Drops every connection to a primary that Sentinel has replaced, as it may still take writes.
    pub async fn follow_sentinel(&self) {
        self.topology.follow_sentinel(&self.dialer).await;
    }

    /// A new connection, for a blocking reader.
    pub async fn dial(&self, slot: Slot) -> Result<Connection, Fault> {
        self.dial_address(&self.topology.address(slot, &self.dialer).await?).await
    }

    async fn dial_address(&self, address: &Address) -> Result<Connection, Fault> {
        let connection = self.dialer.primary(address).await;
        match connection {
            Ok(_) => drop(self.dials.fetch_add(1, SeqCst)),
            Err(_) => self.topology.doubt(address),
        }
        connection
    }

    /// A new connection that is subscribed to `channel`.
    pub async fn subscribe(&self, channel: &str) -> Result<Subscription, Fault> {
        let address = self.topology.address(0, &self.dialer).await?;
        self.dialer
            .subscribe(&address, channel)
            .await
            .inspect_err(|_| self.topology.doubt(&address))
    }

    async fn shared(&self, slot: Slot, purpose: Purpose) -> Result<Connection, Fault> {
        let address = self.topology.address(slot, &self.dialer).await?;
        let shared = Arc::clone(self.shared.lock().entry((address.clone(), purpose)).or_default());
        let connect = async {
            let mut shared = shared.lock().await;
            match shared.as_ref().filter(|connection| !connection.is_broken()) {
                Some(connection) => Ok(connection.clone()),
                None => Ok(shared.insert(self.dial_address(&address).await?).clone()),
            }
        };
        // Boxed, since dialling is a large future and this is on the path of every write.
        let connected = tokio::time::timeout(PATIENCE, Box::pin(connect)).await;
        connected.unwrap_or_else(|_| Err(Fault::NotSent("Redis cannot be reached".into())))
    }

    /// Runs a pipeline on `connection`. A command that is refused gives a `Value::ServerError`.
    pub async fn run_on(
        &self,
        connection: &mut Connection,
        pipeline: &Pipeline,
        limit: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let mut replies = connection.run(pipeline, limit).await;
        // All operations are one script, so none of the pipeline's has run.
        if replies.as_ref().is_ok_and(|replies| refusals(replies).any(|code| code == "NOSCRIPT")) {
            connection.query::<Value>(script::load()).await?;
            replies = connection.run(pipeline, limit).await;
        }
        match &replies {
            Ok(replies) => {
                for code in refusals(replies) {
                    if matches!(code, "MOVED" | "READONLY" | "CLUSTERDOWN" | "MASTERDOWN") {
                        self.topology.doubt(connection.address());
                    }
                    // The address may be a name that now points to the new primary.
                    if code == "READONLY" {
                        connection.hang_up();
                    }
                }
            }
            Err(_) => self.topology.doubt(connection.address()),
        }
        replies
    }

    /// Runs a pipeline of one slot on a shared connection.
    pub async fn run_for(
        &self,
        purpose: Purpose,
        slot: Slot,
        pipeline: &Pipeline,
        limit: Duration,
    ) -> Result<Vec<Value>, Fault> {
        self.run_on(&mut self.shared(slot, purpose).await?, pipeline, limit).await
    }

    pub async fn run(&self, slot: Slot, pipeline: &Pipeline) -> Result<Vec<Value>, Fault> {
        self.run_unless_empty(Purpose::Commands, slot, pipeline).await
    }

    async fn run_unless_empty(
        &self,
        purpose: Purpose,
        slot: Slot,
        pipeline: &Pipeline,
    ) -> Result<Vec<Value>, Fault> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        self.run_for(purpose, slot, pipeline, PATIENCE).await
    }

    /// Runs commands of one slot, and fails if any is refused.
    pub async fn query_all<T: FromRedisValue>(
        &self,
        slot: Slot,
        commands: impl IntoIterator<Item = Cmd>,
    ) -> Result<T, Fault> {
        parse(Value::Array(
            self.run_where_served(Purpose::Commands, slot, &pipeline(commands)).await?,
        ))
    }

    /// Runs one command on the server that holds `key`.
    pub async fn query<T: FromRedisValue>(&self, key: &str, command: Cmd) -> Result<T, Fault> {
        self.query_for(Purpose::Commands, key, command).await
    }

    pub async fn query_for<T: FromRedisValue>(
        &self,
        purpose: Purpose,
        key: &str,
        command: Cmd,
    ) -> Result<T, Fault> {
        let mut replies =
            self.run_where_served(purpose, self.slot(key), &pipeline([command])).await?;
        parse(replies.pop().unwrap_or_default())
    }

    /// Sends again the commands that a server turned away because their slot or the primary has
    /// moved. They have not run.
    async fn run_where_served(
        &self,
        purpose: Purpose,
        slot: Slot,
        all: &Pipeline,
    ) -> Result<Vec<Value>, Fault> {
        let mut replies = self.run_unless_empty(purpose, slot, all).await?;
        for pause in REDIRECTION_PAUSES {
            let turned_away = replies.iter_mut().zip(all.cmd_iter());
            let (places, commands): (Vec<_>, Vec<_>) =
                turned_away.filter(|(reply, _)| is_redirection(reply)).unzip();
            if commands.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(pause)).await;
            let again = pipeline(commands.into_iter().cloned());
            let answers = Box::pin(self.run_unless_empty(purpose, slot, &again)).await?;
            places.into_iter().zip(answers).for_each(|(place, answer)| *place = answer);
        }
        Ok(replies)
    }

    pub fn close(&self) {
        self.dialer.close();
        self.shared.lock().clear();
    }
}

pub(crate) fn pipeline(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let mut pipeline = Pipeline::new();
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

/// A command with its arguments.
macro_rules! command {
    ($name:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = redis::cmd($name);
        $(command.arg($argument);)*
        command
    }};
}
pub(crate) use command;

fn is_redirection(reply: &Value) -> bool {
    refusals(std::slice::from_ref(reply))
        .any(|code| matches!(code, "MOVED" | "ASK" | "TRYAGAIN" | "CLUSTERDOWN" | "READONLY"))
}

fn refusals(replies: &[Value]) -> impl Iterator<Item = &str> {
    replies.iter().filter_map(|reply| match reply {
        Value::ServerError(refusal) => Some(refusal.code()),
        _ => None,
    })
}
