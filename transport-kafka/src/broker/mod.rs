//! What all parts of one transport share: the producer, lookups, and contact with the broker.

mod clock;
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
    Counter, Result, SmolStr,
    transport::{Identity, Vitals},
};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::{
    client::{self, Consumer, Observer, Role},
    config::Config,
    threads::{self, Detached},
    wire::Wire,
};
use clock::Clock;
use monitor::Contact;
pub(crate) use topics::{Listing, offsets_at};
use writer::Writer;

/// One loss is noticed by several parts, which report it within this time.
const SAME_LOSS: Duration = Duration::from_secs(3);

/// Methods that are not `async` may block, unless they say otherwise.
pub(crate) struct Broker {
    pub config: Config,
    pub identity: Identity,
    pub wire: Wire,
    pub runtime: Handle,
    pub vitals: Vitals,
    pub clock: Clock,
    pub contact: Contact,
    /// Ends every loop.
    pub closed: CancellationToken,
    /// Reads nothing, so that no question waits behind a fetch.
    pub lookup: Detached<Consumer>,
    /// For each topic of dead letters, where it ended when they were last counted, and their number.
    pub letter_counts: Mutex<foldhash::HashMap<SmolStr, (i64, u64)>>,
    admin: Mutex<Option<Arc<topics::Admin>>>,
    writer: Writer,
    losses: AtomicU64,
    last_loss: Mutex<Option<Instant>>,
}

impl Broker {
    /// The clients dial in the background: see [`first_contact`](Self::first_contact).
    pub fn new(config: Config, identity: Identity, runtime: Handle) -> Result<Arc<Self>> {
        config.check()?;
        let settings = &identity.settings;
        let broker = Arc::new(Self {
            wire: Wire::new(&identity, &config)?,
            lookup: Detached::new(client::create(
                &config,
                settings,
                Role::Lookup,
                Observer::default(),
            )?),
            config,
            identity,
            runtime,
            vitals: Vitals::default(),
            clock: Clock::default(),
            contact: Contact::default(),
            closed: CancellationToken::new(),
            letter_counts: Mutex::default(),
            admin: Mutex::default(),
            writer: Writer::default(),
            losses: AtomicU64::new(0),
            last_loss: Mutex::default(),
        });
        broker.replace_producer()?;
        Ok(broker)
    }

    pub fn consumer(&self, role: Role<'_>) -> Result<Consumer> {
        client::create(&self.config, &self.identity.settings, role, Observer::default())
    }

    /// A client that reads by assignment, and has nothing to do with any group.
    pub fn reader(&self, name: &str, wait: Duration) -> Result<Detached<Consumer>> {
        self.consumer(Role::Reader { name, group: &self.wire.names.no_group(), wait })
            .map(Detached::new)
    }

    /// Calls blocking methods from a task.
    pub async fn unblock<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let broker = Arc::clone(self);
        threads::blocking(move || work(&broker)).await
    }

    /// Goes up when topics have vanished. Readers then check their positions or start afresh.
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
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
