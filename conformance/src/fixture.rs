//! What an adapter tells the suite about its broker, and the faults that it can cause there.

use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use postroad_core::{
    Error, ErrorKind, Outlet, Result,
    broker::Connector,
    transport::{DeadLetter, DynTransport},
};

/// Makes transports for one broker. Each case gets its own fixture and a fresh namespace, so
/// fixtures may share a broker.
#[async_trait]
pub trait Fixture: Send + Sync + 'static {
    /// A new transport, not yet initialised. Its `Identity` will carry `namespace` too.
    fn transport(&self, namespace: &str) -> DynTransport;

    /// How fast the broker is.
    fn timings(&self) -> Timings {
        Timings::default()
    }

    /// Whether every message needs `to(service)`.
    fn addresses_everything(&self) -> bool {
        false
    }

    /// A transport for a replica that will be frozen, or crash, which is being frozen for good.
    ///
    /// The suite blocks the only thread of that replica's runtime. That is enough for a transport
    /// that works in tokio tasks alone. One that has threads of its own must cut them off too.
    fn freezable(&self, namespace: &str) -> Freezable {
        Freezable::new(self.transport(namespace))
    }

    /// The dead letters of `service`, oldest first. `outlet` is initialised, and in the namespace.
    async fn dead_letters(&self, outlet: &Outlet, service: &str) -> Result<Vec<DeadLetter>> {
        let fix = "the transport has no `Operations`: implement `Fixture::dead_letters`";
        let operations =
            outlet.transport().operations().ok_or(Error::new(ErrorKind::Unsupported, fix))?;
        operations.dead_letters(service).await?.map_ok(|stored| stored.letter).try_collect().await
    }
}

/// How fast a broker is, on a loaded machine.
#[derive(Clone, Copy, Debug)]
pub struct Timings {
    /// The shortest lease that a live replica never loses. Only cases about leases use it.
    /// Default: 2 s.
    pub lease: Duration,
    /// How long a case waits for what must happen. Default: 60 s.
    pub patience: Duration,
    /// How long it watches for what must not happen. Default: 300 ms.
    pub quiet: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(2),
            patience: Duration::from_secs(60),
            quiet: Duration::from_millis(300),
        }
    }
}

type Action = Box<dyn Fn() + Send + Sync>;

/// A transport, and how to freeze what it does outside its runtime.
pub struct Freezable {
    pub(crate) transport: DynTransport,
    pub(crate) freeze: Action,
    pub(crate) thaw: Action,
    pub(crate) blocks_runtime: bool,
}

impl Freezable {
    /// A transport that does nothing while its runtime stands still.
    pub fn new(transport: DynTransport) -> Self {
        Self { transport, freeze: Box::new(|| {}), thaw: Box::new(|| {}), blocks_runtime: true }
    }

    /// A transport that can act out its own death, for which its runtime goes on running.
    /// It never comes back, so it cannot claim `fencing`.
    pub fn self_crashing(
        transport: DynTransport,
        crash: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self { blocks_runtime: false, ..Self::new(transport).on_freeze(crash) }
    }

    /// Sets what keeps the transport from reaching the broker, such as silencing a proxy.
    #[must_use]
    pub fn on_freeze(self, freeze: impl Fn() + Send + Sync + 'static) -> Self {
        Self { freeze: Box::new(freeze), ..self }
    }

    /// Sets what undoes that. It also runs when the case ends.
    #[must_use]
    pub fn on_thaw(self, thaw: impl Fn() + Send + Sync + 'static) -> Self {
        Self { thaw: Box::new(thaw), ..self }
    }
}

/// The hook of [`adapter`](crate::cases::adapter).
pub trait Adapter: Fixture {
    /// What [`transport`](Fixture::transport) gives to `Managed`.
    fn connector(&self) -> Box<dyn Connector>;
}

/// The hook of [`refused_dead_letters`](crate::cases::refused_dead_letters).
#[async_trait]
pub trait RefuseDeadLetters: Fixture {
    /// Makes the broker refuse the dead letters of `service`, which is running, and nothing else.
    async fn refuse_dead_letters(&self, namespace: &str, service: &str);

    /// Undoes that.
    async fn accept_dead_letters(&self, namespace: &str, service: &str);
}

/// The hook of [`garbage`](crate::cases::garbage).
#[async_trait]
pub trait Garbage: Fixture {
    /// Writes a record that does not decode, and holds `bytes`, where `service` reads `subject`.
    ///
    /// Under `Managed` that is a frame with no headers, in `Address::of_events` of the subject's first segment.
    async fn write_garbage(&self, namespace: &str, service: &str, subject: &str, bytes: &[u8]);
}

/// The hook of [`data_loss`](crate::cases::data_loss).
#[async_trait]
pub trait DataLoss: Fixture {
    /// Returns once the broker has lost all that it held in the namespace.
    async fn lose_data(&self, namespace: &str);
}

/// The hook of [`outage`](crate::cases::outage).
#[async_trait]
pub trait Outage: Fixture {
    /// Stops, freezes or cuts off the broker, for all of this fixture's transports.
    async fn begin_outage(&self);

    /// Brings it back with its data.
    async fn end_outage(&self);
}

/// The hook of [`reconnect`](crate::cases::reconnect).
#[async_trait]
pub trait Disconnect: Fixture {
    /// Closes the open connections of this fixture's transports. New ones work.
    async fn disconnect(&self);
}

/// The hook of [`leftovers`](crate::cases::leftovers).
#[async_trait]
pub trait Leftovers: Fixture {
    /// The names of the namespace's consumer groups.
    async fn groups(&self, namespace: &str) -> Vec<String>;

    /// What the broker keeps for single replicas in the namespace and will not expire, such as
    /// reply streams and consumers' names.
    async fn leftovers(&self, namespace: &str) -> Vec<String>;
}

/// The hook of [`trimming`](crate::cases::trimming), for transports set to keep a short history.
#[async_trait]
pub trait SmallHistory: Fixture {
    /// About how many settled events of one first segment are kept. A few hundred is best.
    fn history(&self) -> u32;

    /// How many events with this first segment the broker holds.
    async fn stored(&self, namespace: &str, first_segment: &str) -> u32;
}

/// The hook of [`idle_expiry`](crate::cases::idle_expiry).
#[async_trait]
pub trait IdleExpiry: Fixture {
    /// Deletes what the broker would in the end delete by itself while `service` is stopped, such as
    /// a group's offsets or keys with a time to live. Events stay.
    async fn expire_idle_state(&self, namespace: &str, service: &str);
}

/// The hook of [`secrets`](crate::cases::secrets).
pub trait Secrets: Fixture {
    /// A transport that logs in with `password`, and whose `init` fails.
    fn with_wrong_password(&self, password: &str) -> DynTransport;
}
