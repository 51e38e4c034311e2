//! What all parts of one transport share: the producer, lookups, and the monitor.

mod admin;
mod clock;
mod fetch_timeout;
mod monitor;
mod topics;
mod writer;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{
    Counter, Error, ErrorKind, Result, SmolStr,
    transport::{Identity, Vitals},
};
use rdkafka::{ClientContext, config::FromClientConfigAndContext};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::{
    client::{self, Consumer, Observer, Reader, Role},
    config::Config,
    format::Format,
    threads::{self, Detached},
};
use clock::Clock;
use fetch_timeout::FetchTimeout;
use monitor::ClusterView;
pub(crate) use topics::{GROUPS_TIMEOUT, Listing, QUIET_LISTING, offsets_at};
use writer::Writer;

/// Several parts notice the same loss. Reports within this time are counted as one.
const SAME_LOSS: Duration = Duration::from_secs(3);
/// How long a subject that was served before may take to be announced again after a loss of data.
pub(crate) const RESPONDER_RETURNS: Duration = Duration::from_secs(5);

/// Methods that are not `async` may block, unless they say otherwise.
pub(crate) struct Broker {
    pub config: Config,
    pub identity: Identity,
    pub format: Box<dyn Format>,
    pub runtime: Handle,
    pub vitals: Vitals,
    pub clock: Clock,
    pub cluster: ClusterView,
    /// Ends every loop.
    pub closed: CancellationToken,
    /// For each topic of dead letters, where it ended when they were last counted, and their number.
    pub letter_counts: Mutex<foldhash::HashMap<SmolStr, (i64, u64)>>,
    pub fetch_timeout: FetchTimeout,
    lookup: Mutex<Arc<Detached<Consumer>>>,
    admin: Mutex<Option<Arc<admin::Admin>>>,
    no_group: String,
    writer: Writer,
    losses: AtomicU64,
    topic_hints: AtomicU64,
    last_loss: Mutex<Option<Instant>>,
}

impl Broker {
    /// Nothing can be written before [`connect`](Self::connect).
    pub fn new(
        config: Config,
        identity: Identity,
        format: Box<dyn Format>,
        runtime: Handle,
    ) -> Result<Arc<Self>> {
        let settings = &identity.settings;
        let lookup =
            client::create(&config, &config.brokers, settings, Role::Lookup, Observer::default())?;
        Ok(Arc::new(Self {
            no_group: format.names().no_group(),
            format,
            lookup: Mutex::new(Arc::new(Detached::new(lookup))),
            config,
            identity,
            runtime,
            vitals: Vitals::default(),
            clock: Clock::default(),
            cluster: ClusterView::default(),
            closed: CancellationToken::new(),
            letter_counts: Mutex::default(),
            fetch_timeout: FetchTimeout::default(),
            admin: Mutex::default(),
            writer: Writer::default(),
            losses: AtomicU64::new(0),
            topic_hints: AtomicU64::new(0),
            last_loss: Mutex::default(),
        }))
    }

    /// The client for questions about topics and offsets. It reads nothing, so that no question
    /// waits behind a fetch. This does not block.
    pub fn lookup(&self) -> Arc<Detached<Consumer>> {
        Arc::clone(&self.lookup.lock())
    }

    fn client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        role: Role<'_>,
        context: C,
    ) -> Result<T> {
        client::create(
            &self.config,
            &self.bootstrap_servers(),
            &self.identity.settings,
            role,
            context,
        )
    }

    pub fn consumer(&self, role: Role<'_>) -> Result<Consumer> {
        self.client(role, Observer::default())
    }

    /// The usual settings of a client that reads by assignment, and has nothing to do with any group.
    pub fn reader_settings<'a>(&'a self, name: &'a str, wait: Duration) -> Reader<'a> {
        let timeout = self.fetch_timeout.at(Instant::now());
        Reader { name, group: &self.no_group, wait, timeout, reports_end: false }
    }

    pub fn reader(&self, settings: Reader<'_>) -> Result<Detached<Consumer>> {
        self.consumer(Role::Reader(settings)).map(Detached::new)
    }

    /// Runs `work` on a thread of its own, without blocking. A panic in it fails the app.
    pub fn spawn_thread(
        &self,
        name: &'static str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let supervisor = self.identity.supervisor.clone();
        threads::spawn(name, move || supervisor.watch_blocking(name, work))
    }

    /// Runs `task` on the app's runtime, without blocking. A panic in it fails the app.
    pub fn spawn_task(&self, name: &'static str, task: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(self.identity.supervisor.watch(name, task));
    }

    /// Calls blocking methods from a task. A panic in them fails the app.
    pub async fn unblock<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let broker = Arc::clone(self);
        let supervised = move || {
            let mut outcome = None;
            let work = || outcome = Some(work(&broker));
            broker.identity.supervisor.watch_blocking("a request to Kafka", work);
            outcome.unwrap_or_else(|| {
                Err(Error::new(ErrorKind::Internal, "a request to Kafka panicked"))
            })
        };
        threads::blocking(supervised).await
    }

    /// A count that goes up when topics have vanished. Readers then check their positions or start afresh.
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    /// A count that goes up when the topic of a request subject may have appeared or gone.
    pub fn topic_hints(&self) -> u64 {
        self.topic_hints.load(SeqCst)
    }

    /// Has the responder list the topics soon. It does not block.
    pub fn hint_at_topics(&self) {
        self.topic_hints.fetch_add(1, SeqCst);
    }

    /// Logs and counts that the broker has lost a topic or a group. It does not block.
    pub fn report_loss(&self, what: &str) {
        let mut last = self.last_loss.lock();
        if last.is_none_or(|at| at.elapsed() > SAME_LOSS) {
            *last = Some(Instant::now());
            self.count_loss(what);
            self.losses.fetch_add(1, SeqCst);
        }
    }

    pub fn count_loss(&self, what: &str) {
        tracing::error!("Kafka has lost data: {what}");
        self.identity.counters.add(Counter::DataLosses, 1);
    }
}
