//! Reaching the server that holds a key: one server, Sentinel's primary or a Cluster node.
//!
//! The `redis` crate's own cluster client is not used. It sends a command again after a broken
//! connection, which could run a call twice.

mod commands;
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

pub(crate) use commands::{arguments_of, command, pipeline};
pub(crate) use dial::{Connection, SILENCE_LIMIT, Subscription};
pub(crate) use fault::{Fault, parse};

use crate::{
    config::{Address, Config, Layout},
    script,
    slot::{Slot, slot_of},
};
use dial::Dialer;
use fault::{Transient, refusal_code};
use topology::Topology;

/// The pauses before a redirected command is sent again, in milliseconds. Together they last about as long as [`SILENCE_LIMIT`].
const REDIRECTION_PAUSES: [u64; 10] = [0, 10, 40, 100, 250, 500, 500, 500, 500, 500];

/// What a shared connection is for. Slow commands get their own, so that they do not hold up the
/// renewal of leases and the acknowledgements.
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
        if self.is_cluster { slot_of(key) } else { 0 }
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
        if connection.is_ok() {
            self.dials.fetch_add(1, SeqCst);
        } else {
            self.topology.mark_stale(address);
        }
        connection
    }

    /// A new connection that is subscribed to `channel`.
    pub async fn subscribe(&self, channel: &str) -> Result<Subscription, Fault> {
        let address = self.topology.address(0, &self.dialer).await?;
        self.dialer
            .subscribe(&address, channel)
            .await
            .inspect_err(|_| self.topology.mark_stale(&address))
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
        // Dialling is a large future, which is boxed so that every write need not carry it.
        let connected = tokio::time::timeout(SILENCE_LIMIT, Box::pin(connect)).await;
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
        let lacks_script = |reply| refusal_code(reply) == Some("NOSCRIPT");
        // All operations are one script, so if Redis lacks it, none in the pipeline has run.
        if replies.as_ref().is_ok_and(|replies| replies.iter().any(lacks_script)) {
            connection.query::<Value>(script::load()).await?;
            replies = connection.run(pipeline, limit).await;
        }
        match &replies {
            Ok(replies) => {
                for transient in replies.iter().filter_map(Transient::of_reply) {
                    if transient.may_have_new_server() {
                        self.topology.mark_stale(connection.address());
                    }
                    // The address may be a name that now points to the new primary.
                    if transient == Transient::Demoted {
                        connection.close();
                    }
                }
            }
            Err(_) => self.topology.mark_stale(connection.address()),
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
        self.run_for(purpose, slot, pipeline, SILENCE_LIMIT).await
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
            let (places, commands): (Vec<_>, Vec<_>) = replies
                .iter_mut()
                .zip(all.cmd_iter())
                .filter(|(reply, _)| {
                    Transient::of_reply(reply).is_some_and(Transient::is_redirection)
                })
                .unzip();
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
