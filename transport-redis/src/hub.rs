//! What the tasks of one transport share, and the pulse that keeps it fresh.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{
    Bytes, Result,
    transport::{Identity, PendingCalls, Vitals},
};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::JoinSet,
    time::Instant,
};

use crate::{
    clock::BrokerClock,
    config::{Config, Layout},
    connection::{Servers, command},
    dialect::{Peer, System},
    expiry::Expiries,
    history::Trimmer,
    loss::Losses,
    names::{FamilyKeys, Names},
    operations::Counted,
    registry::{self, Registry},
    replies, server_check, subscriber,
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
    pub expiries: Expiries,
    pub losses: Losses,
    pub counted: Counted,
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
    /// The runtime of the start, since an emit may be polled on another.
    runtime: Handle,
}

impl Hub {
    pub async fn connect(config: Config, identity: Identity) -> Result<Arc<Self>> {
        let names = Names::new(&identity.settings.namespace, config.dialect.as_ref());
        let peer = config.dialect.as_ref().map(|dialect| dialect.peer(&identity));
        let caller = peer.as_ref().map_or(identity.replica.as_str(), |peer| peer.reply_address());
        let servers = Servers::new(&config, identity.settings.publish_timeout)?;
        server_check::check(&servers, &config).await?;
        server_check::check_permissions(&servers, &names).await?;
        let hub = Arc::new(Self {
            reply_address: names.replies(caller),
            is_subscribed: watch::Sender::default(),
            names,
            peer,
            registry: Registry::default(),
            trimmer: Trimmer::default(),
            expiries: Expiries::default(),
            losses: Losses::default(),
            counted: Counted::default(),
            writers: Writers::new(servers.is_cluster()),
            servers,
            calls: PendingCalls::default(),
            vitals: Vitals::default(),
            clock: BrokerClock::default(),
            latency: Mutex::default(),
            round_trip: Mutex::default(),
            wake: Notify::new(),
            tasks: Mutex::new(Some(JoinSet::new())),
            runtime: Handle::current(),
            identity,
            config,
        });
        hub.pulse().await?;
        if hub.publishes_replies() {
            hub.spawn("the Redis reply subscription", subscriber::read(Arc::clone(&hub)));
        } else {
            hub.spawn("the Redis reply reader", replies::read(Arc::clone(&hub)));
        }
        hub.spawn("the Redis connection check", Arc::clone(&hub).keep_pulse());
        hub.spawn("trimming Redis", Arc::clone(&hub).keep_tidy());
        if matches!(hub.config.layout, Layout::Sentinel { .. }) {
            hub.spawn("following Sentinel", Arc::clone(&hub).follow_sentinel());
        }
        Ok(hub)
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

    /// Runs `task` until it ends or the transport closes. Its panic fails the app.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_on(self.identity.supervisor.watch(name, task), &self.runtime);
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
        self.losses.report(self, what);
    }

    async fn pulse(&self) -> Result<()> {
        let [bell, families, subscriptions] =
            ["bell", "families", "subscriptions"].map(|part| self.names.registry(part));
        let questions = [
            command!("TIME"),
            command!("HMGET", &bell, Registry::BELL, &*self.identity.service),
            // An eviction rings no bell.
            command!("HLEN", families),
            command!("HLEN", subscriptions),
        ];
        let asked = Instant::now();
        let ((seconds, micros), (namespace, service), families, subscriptions): (
            (u64, u64),
            _,
            _,
            _,
        ) = self.servers.query_all(self.servers.slot(&bell), questions).await?;
        self.clock.observe(seconds.saturating_mul(1000) + micros / 1000, asked);
        self.note_latency(asked.elapsed());
        self.registry.hear(self, (namespace, families, subscriptions), service).await?;
        registry::ring_if_asked(self).await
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
                let _ = tokio::time::timeout(PULSE, self.wake.notified()).await;
            }
        }
    }

    /// Apart from the pulse, since on a cluster the other nodes need it while the registry's is down.
    async fn keep_tidy(self: Arc<Self>) {
        loop {
            self.losses.check(&self).await;
            self.trimmer.trim_due(&self).await;
            if let Err(error) = self.expiries.write_and_sweep(&self).await {
                tracing::debug!("could not delete the expired keys of calls: {error}");
            }
            tokio::time::sleep(PULSE).await;
        }
    }

    async fn follow_sentinel(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PULSE).await;
            self.servers.follow_sentinel().await;
        }
    }
}
