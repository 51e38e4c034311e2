//! The trait that a broker's adapter implements, and the helpers that adapters share.
//!
//! A transport moves envelopes. Concurrency, key order, retries, the decision to dead-letter,
//! timeouts and draining are the [`engine`](crate::engine)'s.

mod calls;
mod delivery;
mod feed;
mod hash;
mod header_format;
mod lease;
mod operations;
mod schemes;
mod stalls;
mod supervisor;
mod url;
mod vitals;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use smol_str::SmolStr;

pub use calls::{PendingCall, PendingCalls};
pub use delivery::{DeadLetter, Delivery, HandlerProgress, Progress, Receipt, Settle, SoloRun};
pub use feed::{Deliveries, Feed, Lane, Room, RoomWatch};
pub use hash::stable_hash;
pub use header_format::{Decoded, HeaderFormat, RawHeader};
pub use lease::Lease;
pub use operations::{Backlog, Operations, ServiceStatus, StoredDeadLetter};
pub use schemes::{from_registered_scheme, register_scheme, registered_schemes};
pub use stalls::{Stall, StallGuard, StallKind, Stalls};
pub use supervisor::Supervisor;
pub use url::{BrokerUrl, UrlError, UrlHost};
pub use vitals::{TransportHealth, Vital, Vitals, persist};

use crate::{
    Counters, Envelope, Error, ErrorKind, MessageId, Pattern, Result, Settings, Subject, check_name,
};

/// The answer to a request: its payload, or the responder's error.
pub type Reply = Result<Bytes>;

/// Moves envelopes through one broker for one replica of one service.
///
/// Every method ends within a time limit, and every background loop recovers by itself.
#[async_trait]
pub trait MicroserviceTransport: Send + Sync + 'static {
    /// The kind of broker, such as `redis`. Traces report it as `messaging.system`.
    fn name(&self) -> &'static str;

    /// Refuses a name that no service can have on this broker. It works before `init`.
    ///
    /// By default a name is 1 to 64 letters, digits, `.`, `_` and `-`.
    fn check_service_name(&self, name: &str) -> Result<()> {
        check_name("service name", name)
    }

    /// Connects. [`send`](Self::send) and [`emit`](Self::emit) work after this.
    async fn init(&self, identity: &Identity) -> Result<()>;

    /// Starts to read. When it returns, all that is sent from then on will be delivered, and
    /// [`sibling_patterns`](Self::sibling_patterns) on other replicas includes this one's.
    ///
    /// With nothing wanted it starts no consumer and creates no group. With anything wanted it also
    /// delivers the events that are addressed to this service.
    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries>;

    /// Sends a request, at most once, and waits for its reply.
    ///
    /// The client drops the future at the request's deadline. A subject that was never served gives
    /// `NOT_FOUND`, and a write that is not confirmed in the publish timeout `PUBLISH_FAILED`.
    async fn send(&self, request: Envelope) -> Reply;

    /// Returns once the broker has the event, or with `PUBLISH_FAILED` after the publish timeout.
    ///
    /// The event takes its place in line when the future is first polled: events are stored in that
    /// order, whichever future is polled next.
    async fn emit(&self, event: Envelope) -> Result<()>;

    /// Writes out what was settled and released, fails waiting calls with `SHUTDOWN` and closes.
    /// It ends within a few seconds even with the broker down.
    async fn destroy(&self) -> Result<()>;

    /// Whether consuming and replies work now. It answers from memory.
    fn health(&self) -> TransportHealth;

    /// Tests whether the broker takes writes again, for the circuit breaker.
    async fn probe(&self) -> Result<()> {
        self.health().problem.map_or(Ok(()), |why| Err(Error::new(ErrorKind::Unavailable, why)))
    }

    /// The event patterns that this service's replicas have listened to and that were not removed.
    /// It covers every `listen` that returned before this call.
    ///
    /// The engine asks before it skips events, so that neither a deploy nor a rollback loses any.
    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        Ok(Vec::new())
    }

    /// Stores `event` where only this service's replicas that listen to `pattern` read it. While
    /// none runs, it is kept as long as events that no service subscribes to.
    async fn hand_over(&self, _pattern: &Pattern, _event: Envelope) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this transport cannot hand events over"))
    }

    /// The operations for people, if the transport has them. They work after `init`.
    fn operations(&self) -> Option<&dyn Operations> {
        None
    }

    /// Set by a format whose receivers know an event by an id that the broker makes.
    fn broker_ids(&self) -> Option<&dyn BrokerIds> {
        None
    }
}

/// Lets an emit return the id that its receivers will see, where that is not the sender's.
#[async_trait]
pub trait BrokerIds: Send + Sync {
    /// [`emit`](MicroserviceTransport::emit) for an event whose id nobody chose.
    async fn emit_unnamed(&self, event: Envelope) -> Result<MessageId>;
}

/// A transport chosen at run time.
pub type DynTransport = Arc<dyn MicroserviceTransport>;

/// A transport, by value or already shared.
pub trait IntoTransport {
    /// Shares the transport.
    fn into_transport(self) -> DynTransport;
}

impl<T: MicroserviceTransport> IntoTransport for T {
    fn into_transport(self) -> DynTransport {
        Arc::new(self)
    }
}

impl IntoTransport for DynTransport {
    fn into_transport(self) -> DynTransport {
        self
    }
}

/// Who a transport works for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Identity {
    /// The service. Its replicas share the work.
    pub service: SmolStr,
    /// This replica: 16 hexadecimal digits, new at each start.
    pub replica: SmolStr,
    /// The app's settings.
    pub settings: Settings,
    /// Where the transport counts trimming and lost data.
    pub counters: Counters,
    /// Watches the transport's tasks and threads.
    pub supervisor: Supervisor,
    /// The replica's work that cannot go on. A transport lists it in its heartbeat, for `status`.
    pub stalls: Stalls,
}

impl Identity {
    /// A new replica of `service`. Fails on a bad name or setting.
    pub fn new(service: &str, settings: Settings) -> Result<Self> {
        check_name("service name", service)?;
        Self::with_checked_name(service, settings)
    }

    /// As [`new`](Self::new), but `transport` says which names are valid.
    pub fn on(
        transport: &dyn MicroserviceTransport,
        service: &str,
        settings: Settings,
    ) -> Result<Self> {
        transport.check_service_name(service)?;
        Self::with_checked_name(service, settings)
    }

    fn with_checked_name(service: &str, settings: Settings) -> Result<Self> {
        settings.check()?;
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let replica = smol_str::format_smolstr!("{:016x}", high ^ low);
        Ok(Self {
            service: service.into(),
            stalls: Stalls::new(replica.clone()),
            replica,
            settings,
            counters: Counters::default(),
            supervisor: Supervisor::default(),
        })
    }
}

/// What a replica has handlers for, each once.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Subscriptions {
    /// Event patterns. A transport may deliver other events too; the engine skips them.
    pub events: Vec<Pattern>,
    /// Request subjects.
    pub requests: Vec<Subject>,
}

impl Subscriptions {
    /// These event patterns and request subjects.
    pub fn new(events: Vec<Pattern>, requests: Vec<Subject>) -> Self {
        Self { events, requests }
    }

    /// Whether the replica only sends.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.requests.is_empty()
    }
}
