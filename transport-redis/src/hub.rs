//! What the tasks of one transport share, and the pulse that keeps it fresh.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{
    Bytes, Counter, Error, ErrorKind, Result,
    transport::{Identity, PendingCalls, Vitals},
};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::Instant,
};

use crate::{
    clock::BrokerClock,
    config::{Config, Layout},
    connection::{Servers, command, parse, pipeline},
    dialect::{Peer, System},
    history::Trimmer,
    names::{FamilyKeys, Names},
    registry::Registry,
    replies, subscriber,
    writer::Writers,
};

/// How often a transport checks its connection, listens for the bell and trims.
pub(crate) const PULSE: Duration = Duration::from_millis(200);

pub(crate) struct Hub {
    pub identity: Identity,
    pub config: Config,
    pub names: Names,
    /// What the entries of a dialect's streams hold.
    peer: Option<Box<dyn Peer>>,
    /// The key or channel where this process's replies come.
    pub reply_address: String,
    /// Where that is a channel, whether a reply would be heard now.
    pub is_subscribed: watch::Sender<bool>,
    pub servers: Servers,
    pub registry: Registry,
    pub trimmer: Trimmer,
    pub writers: Writers,
    pub calls: PendingCalls,
    pub vitals: Vitals,
    /// The clock of the registry's server.
    pub clock: BrokerClock,
    pub latency: Mutex<Option<Duration>>,
    /// The least latency so far, which tells how far away Redis is whatever the load.
    pub round_trip: Mutex<Option<Duration>>,
    /// Brings the next pulse forward.
    pub wake: Notify,
    /// `None` once the transport has closed.
    tasks: Mutex<Option<JoinSet<()>>>,
}

impl Hub {
    pub async fn connect(config: Config, identity: Identity) -> Result<Arc<Self>> {
        let names = Names::new(&identity.settings.namespace, config.dialect.as_ref());
        let peer = config.dialect.as_ref().map(|dialect| dialect.peer(&identity));
        let caller = peer.as_ref().map_or(identity.replica.as_str(), |peer| peer.reply_address());
        let hub = Arc::new(Self {
            reply_address: names.replies(caller),
            is_subscribed: watch::Sender::default(),
            names,
            peer,
            servers: Servers::new(&config)?,
            registry: Registry::default(),
            trimmer: Trimmer::default(),
            writers: Writers::default(),
            calls: PendingCalls::default(),
            vitals: Vitals::default(),
            clock: BrokerClock::default(),
            latency: Mutex::default(),
            round_trip: Mutex::default(),
            wake: Notify::new(),
            tasks: Mutex::new(Some(JoinSet::new())),
            identity,
            config,
        });
        for slot in hub.servers.one_slot_each().await? {
            let reply = hub.servers.run(slot, &pipeline([command!("INFO")])).await?.pop();
            // A user that may not run INFO goes unchecked.
            if let Ok(info) = parse::<redis::InfoDict>(reply.unwrap_or_default()) {
                hub.check_server(&info)?;
            }
        }
        hub.pulse().await?;
        Writers::start(&hub);
        if hub.publishes_replies() {
            hub.spawn(subscriber::read(Arc::clone(&hub)));
        } else {
            hub.spawn(replies::read(Arc::clone(&hub)));
        }
        hub.spawn(Arc::clone(&hub).keep_pulse());
        if matches!(hub.config.layout, Layout::Sentinel { .. }) {
            hub.spawn(Arc::clone(&hub).follow_sentinel());
        }
        Ok(hub)
    }

    fn check_server(&self, info: &redis::InfoDict) -> Result<()> {
        let text = |field| info.get::<String>(field).unwrap_or_default();
        let (version, policy) = (text("redis_version"), text("maxmemory_policy"));
        let numbers: Vec<u32> = version.split('.').filter_map(|part| part.parse().ok()).collect();
        let evicts = text("maxmemory") != "0" && policy.starts_with("allkeys");
        let fault = if !numbers.is_empty() && numbers < vec![6, 2] {
            format!("Redis {version} is too old: Postroad needs 6.2 or later")
        } else if evicts && !self.config.allow_eviction {
            format!(
                "Redis has maxmemory with the policy {policy}, which deletes streams and the events \
                 in them: set maxmemory-policy to noeviction, or accept that with ?allow_eviction=true"
            )
        } else if text("redis_mode") == "sentinel" || text("server_mode") == "sentinel" {
            "this server is a Sentinel: use redis+sentinel://host:port/NAME".into()
        } else if text("cluster_enabled") == "1" && !self.servers.is_cluster() {
            "this server is a node of a cluster: use redis+cluster://".into()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidConfig, fault))
    }

    pub fn peer(&self) -> Option<&dyn Peer> {
        self.peer.as_deref()
    }

    pub fn system(&self) -> Option<System> {
        self.config.dialect.as_ref().map(|dialect| dialect.system)
    }

    pub fn dialect(&self) -> Option<(System, &dyn Peer)> {
        self.system().zip(self.peer())
    }

    /// The peer whose entries the family's streams hold. In a BunSane fleet our own streams hold
    /// them too, so that nothing reaches a handler without the check of its signature.
    pub fn peer_of(&self, keys: &FamilyKeys) -> Option<&dyn Peer> {
        self.peer().filter(|_| keys.is_foreign() || self.system() == Some(System::BunSane))
    }

    pub fn publishes_replies(&self) -> bool {
        self.system() == Some(System::Asena)
    }

    /// How long an entry stays with a TypeScript consumer, or 0 where there can be none.
    pub fn claim_idle_millis(&self, keys: &FamilyKeys) -> u64 {
        let dialect = self.config.dialect.as_ref().filter(|_| keys.is_foreign());
        dialect.map_or(0, |dialect| dialect.claim_idle.as_millis().min(1 << 40) as u64)
    }

    /// Answers the call that a peer's reply is for.
    pub fn complete_call(&self, body: &Bytes) {
        match self.peer().map(|peer| peer.read_reply(body)) {
            Some(Ok((id, reply))) => self.calls.complete(&id, reply),
            Some(Err(flaw)) => tracing::warn!("a reply is ignored: {flaw}"),
            None => {}
        }
    }

    /// Runs `task` until it ends or the transport closes.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(task);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.tasks.lock().is_none()
    }

    pub fn close(&self) {
        let tasks = self.tasks.lock().take();
        drop(tasks);
        self.calls.close();
        self.writers.close();
        self.servers.close();
    }

    pub fn report_loss(&self, what: impl std::fmt::Display) {
        self.identity.counters.add(Counter::DataLosses, 1);
        tracing::error!("Redis has lost data, and events may be gone with it: {what}");
    }

    async fn pulse(&self) -> Result<()> {
        let bell = self.names.registry("bell");
        let listen = command!("HMGET", &bell, Registry::BELL, &*self.identity.service);
        let asked = Instant::now();
        let ((seconds, micros), tokens): ((u64, u64), _) =
            self.servers.query_all(self.servers.slot(&bell), [command!("TIME"), listen]).await?;
        self.clock.observe(seconds.saturating_mul(1000) + micros / 1000, asked);
        self.note_latency(asked.elapsed());
        self.registry.hear(self, tokens).await
    }

    fn note_latency(&self, took: Duration) {
        *self.latency.lock() = Some(took);
        let mut least = self.round_trip.lock();
        *least = Some(least.map_or(took, |least| least.min(took)));
    }

    async fn keep_pulse(self: Arc<Self>) {
        let mut vital = self.vitals.register("the Redis connection");
        loop {
            if vital.report(self.pulse().await).await.is_some() {
                self.trimmer.trim_due(&self).await;
                let _ = tokio::time::timeout(PULSE, self.wake.notified()).await;
            }
        }
    }

    async fn follow_sentinel(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PULSE).await;
            self.servers.follow_sentinel().await;
        }
    }
}
