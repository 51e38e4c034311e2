//! A correct transport with one planted fault.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use postroad_core::{
    Envelope, Error, ErrorKind, Headers, Pattern, Result, StartFrom, Subject, async_trait,
    transport::{
        DeadLetter, Deliveries, Delivery, DynTransport, Identity, Lease, MicroserviceTransport,
        Operations, Progress, Receipt, Reply, Settle, Subscriptions, TransportHealth,
    },
};

/// The header of an event that stands for a record that does not decode.
pub const GARBAGE: &str = "garbage";
/// The header in which a key travels where the broker does not see it.
const HIDDEN_KEY: &str = "hidden-key";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    // When it starts.
    GivesEachReplicaItsOwnGroup,
    SharesOneGroupAmongServices,
    IgnoresTheNamespace,
    SkipsTheHistory,
    IgnoresStartFromNow,
    ShowsThePassword,
    CountsNoDataLoss,
    TrimsWhatAStoppedServiceNeeds,
    KeepsItsStallsToItself,
    ListensThoughNothingIsWanted,
    // When it writes.
    ConfirmsAnEventThatItDropped,
    LetsLaterEventsOvertake,
    IgnoresTheAddress,
    RefusesTheLargestMessage,
    ConfusesDotAndUnderscore,
    ResendsAFailedCall,
    WaitsOutAnUnservedCall,
    SpreadsAKeyOverReplicas,
    FailsCallsAtAReconnect,
    // When it delivers.
    SettlesEarly,
    ChangesTheId,
    DropsHeaders,
    DropsTheKey,
    TakesATombstoneAsEmpty,
    ForgetsProgress,
    ForgetsTheDeadline,
    TrustsTheCallersClock,
    ReplaysToEveryHandler,
    DropsTheSource,
    KeepsOneValueOfAHeader,
    CountsNoTakeovers,
    DropsACallThatWasTakenOver,
    SkipsGarbage,
    HidesALostLeaseFromQueuedWork,
    // When it settles.
    LosesAnAcknowledgement,
    LosesARelease,
    KeepsADeadReplicasWork,
    HidesAFailedDeadLetter,
    DropsADeadLettersBytes,
    MisroutesAReply,
    FlattensErrors,
    // In an adapter.
    ShowsALaterPositionFirst,
    SettlesPastAHeldMessage,
    IgnoresTheCapacityInBytes,
    // Otherwise.
    HidesItsSiblings,
    IsAlwaysReady,
    ForgetsStoppedPatterns,
    NeverSignsOff,
    LetsAPositionExpire,
}

pub struct Faulty {
    inner: DynTransport,
    fault: Option<Fault>,
    /// A password that the broker refuses.
    pub wrong_password: Option<String>,
    pub has_reconnected: Arc<AtomicBool>,
}

impl Faulty {
    pub fn new(inner: impl MicroserviceTransport, fault: Option<Fault>) -> Self {
        Self {
            inner: Arc::new(inner),
            fault,
            wrong_password: None,
            has_reconnected: Arc::default(),
        }
    }
}

#[async_trait]
impl MicroserviceTransport for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        if let Some(password) = &self.wrong_password {
            let shown = if self.fault == Some(Fault::ShowsThePassword) { password } else { "***" };
            return Err(Error::new(ErrorKind::Unavailable, format!("cannot log in with {shown}")));
        }
        let unrelated = Identity::new("unrelated", identity.settings.clone())?;
        let mut identity = identity.clone();
        match self.fault {
            Some(Fault::GivesEachReplicaItsOwnGroup) => identity.service = identity.replica.clone(),
            Some(Fault::SharesOneGroupAmongServices) => identity.service = "everyone".into(),
            Some(Fault::IgnoresTheNamespace) => identity.settings.namespace = "everyone".into(),
            Some(Fault::SkipsTheHistory) => identity.settings.start_from = StartFrom::Now,
            Some(Fault::IgnoresStartFromNow) => identity.settings.start_from = StartFrom::Beginning,
            Some(Fault::CountsNoDataLoss) => identity.counters = unrelated.counters,
            Some(Fault::KeepsItsStallsToItself) => identity.stalls = unrelated.stalls,
            _ => {}
        }
        self.inner.init(&identity).await
    }

    async fn listen(&self, mut wanted: Subscriptions) -> Result<Deliveries> {
        if self.fault == Some(Fault::ListensThoughNothingIsWanted) {
            wanted.events.push(Pattern::new("*")?);
        }
        if self.fault == Some(Fault::TrimsWhatAStoppedServiceNeeds) {
            // The service's own queue goes, and what is left is the short history.
            self.operations().expect("it has them").remove_service("worker", None).await?;
        }
        let (fault, last_reply) = (self.fault, Arc::default());
        Ok(self.inner.listen(wanted).await?.map(move |batch| {
            batch.into_iter().filter_map(|delivery| tamper(delivery, fault, &last_reply)).collect()
        }))
    }

    async fn send(&self, request: Envelope) -> Reply {
        match (self.inner.send(request.clone()).await, self.fault) {
            (Err(_), Some(Fault::ResendsAFailedCall)) => self.inner.send(request).await,
            (Err(_), Some(Fault::WaitsOutAnUnservedCall)) => std::future::pending().await,
            (_, Some(Fault::FailsCallsAtAReconnect)) if self.has_reconnected.load(SeqCst) => {
                Err(Error::new(ErrorKind::Unavailable, "the reply came during a reconnect"))
            }
            (reply, _) => reply,
        }
    }

    async fn emit(&self, mut event: Envelope) -> Result<()> {
        match self.fault {
            Some(Fault::ConfirmsAnEventThatItDropped) if event.body() == r#"{"n":42}"# => {
                return Ok(());
            }
            Some(Fault::RefusesTheLargestMessage) if event.size() >= 1_000_000 => {
                return Err(Error::new(ErrorKind::PublishFailed, "too large with its envelope"));
            }
            Some(Fault::LetsLaterEventsOvertake) if event.body() == r#"{"n":42}"# => {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Some(Fault::SpreadsAKeyOverReplicas) => {
                event.headers.append(HIDDEN_KEY, event.key.take().as_deref());
            }
            Some(Fault::IgnoresTheAddress) => event.target = None,
            Some(Fault::ConfusesDotAndUnderscore) => {
                event.subject = Subject::new(&event.subject.replace('_', "."))?;
            }
            _ => {}
        }
        self.inner.emit(event).await
    }

    async fn destroy(&self) -> Result<()> {
        if self.fault == Some(Fault::NeverSignsOff) {
            std::mem::forget(Arc::clone(&self.inner));
            return Ok(());
        }
        self.inner.destroy().await
    }

    fn health(&self) -> TransportHealth {
        match self.fault {
            Some(Fault::IsAlwaysReady) => TransportHealth::default(),
            _ => self.inner.health(),
        }
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        match self.fault {
            Some(Fault::HidesItsSiblings) => Ok(Vec::new()),
            Some(Fault::ForgetsStoppedPatterns) => {
                let status = self.operations().expect("it has them").status(None).await?;
                Ok(status.into_iter().flat_map(|service| service.live_patterns).collect())
            }
            _ => self.inner.sibling_patterns().await,
        }
    }

    async fn hand_over(&self, pattern: &Pattern, event: Envelope) -> Result<()> {
        self.inner.hand_over(pattern, event).await
    }

    fn operations(&self) -> Option<&dyn Operations> {
        self.inner.operations()
    }
}

type LastReply = Arc<Mutex<Option<Reply>>>;

fn tamper(
    mut delivery: Delivery,
    fault: Option<Fault>,
    last_reply: &LastReply,
) -> Option<Delivery> {
    let envelope = Arc::make_mut(&mut delivery.envelope);
    if envelope.headers.get(GARBAGE).is_some() {
        delivery.defect = Some("it is garbage".into());
    }
    let is_dropped = match fault {
        Some(Fault::SkipsGarbage) => delivery.defect.is_some(),
        Some(Fault::DropsACallThatWasTakenOver) => delivery.takeovers > 0,
        _ => false,
    };
    if is_dropped {
        delivery.receipt.done();
        return None;
    }
    let mut lease = delivery.receipt.lease().clone();
    match fault {
        Some(Fault::DropsTheSource) => envelope.source = "".into(),
        Some(Fault::CountsNoTakeovers) => delivery.takeovers = 0,
        Some(Fault::KeepsOneValueOfAHeader) => envelope.headers.insert("twice", "2"),
        Some(Fault::SpreadsAKeyOverReplicas) => {
            envelope.key = envelope.headers.get_bytes(HIDDEN_KEY).map(|key| key.to_vec().into());
        }
        Some(Fault::HidesALostLeaseFromQueuedWork) if envelope.body() != r#"{"n":0}"# => {
            lease = Deliveries::channel(&Subscriptions::default()).0.lease();
        }
        Some(Fault::ChangesTheId) => envelope.id = uuid::Uuid::new_v4().into(),
        Some(Fault::DropsHeaders) => envelope.headers = Headers::new(),
        Some(Fault::DropsTheKey) => envelope.key = None,
        Some(Fault::TakesATombstoneAsEmpty) => envelope.payload = Some(envelope.body().clone()),
        Some(Fault::ForgetsProgress) => delivery.progress = None,
        Some(Fault::ForgetsTheDeadline) => envelope.deadline = None,
        Some(Fault::ReplaysToEveryHandler) => envelope.handler = None,
        Some(Fault::TrustsTheCallersClock) => {
            let age = Envelope::now().saturating_sub(envelope.timestamp);
            envelope.deadline = envelope.deadline.map(|at| at - Duration::from_millis(age));
        }
        _ => {}
    }
    let (inner, tag) = delivery.receipt.parts();
    if fault == Some(Fault::NeverSignsOff) {
        // A replica stays for as long as it may have something to settle.
        std::mem::forget(Arc::clone(inner));
    }
    let settler = Arc::new(Settler {
        inner: Arc::clone(inner),
        lease,
        receipt: Mutex::default(),
        fault,
        last_reply: Arc::clone(last_reply),
    });
    let receipt = std::mem::replace(&mut delivery.receipt, Receipt::new(settler.clone(), tag));
    if fault == Some(Fault::SettlesEarly) && delivery.envelope.deadline.is_none() {
        receipt.done();
    } else {
        *settler.receipt.lock() = Some(receipt);
    }
    Some(delivery)
}

struct Settler {
    inner: Arc<dyn Settle>,
    lease: Lease,
    receipt: Mutex<Option<Receipt>>,
    fault: Option<Fault>,
    last_reply: LastReply,
}

#[async_trait]
impl Settle for Settler {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, _: u64) {
        match self.receipt.lock().take() {
            // The broker goes on holding it for this replica.
            Some(receipt) if self.fault == Some(Fault::LosesAnAcknowledgement) => {
                std::mem::forget(receipt);
            }
            Some(receipt) => receipt.done(),
            None => {}
        }
    }

    fn reply(&self, _: u64, reply: Reply) {
        let reply = match self.fault {
            Some(Fault::MisroutesAReply) => {
                self.last_reply.lock().replace(reply.clone()).unwrap_or(reply)
            }
            Some(Fault::FlattensErrors) => {
                reply.map_err(|error| Error::new(ErrorKind::HandlerError, error.message()))
            }
            _ => reply,
        };
        if let Some(receipt) = self.receipt.lock().take() {
            receipt.reply(reply);
        }
    }

    fn release(&self, _: u64, progress: Option<Progress>) {
        match self.receipt.lock().take() {
            Some(receipt) if self.fault == Some(Fault::LosesARelease) => receipt.done(),
            Some(receipt) if self.fault == Some(Fault::KeepsADeadReplicasWork) => {
                std::mem::forget(receipt);
            }
            Some(receipt) => receipt.release(progress),
            None => {}
        }
    }

    fn note(&self, tag: u64, progress: Progress) {
        self.inner.note(tag, progress);
    }

    async fn record(&self, tag: u64, progress: Progress) -> Result<()> {
        self.inner.record(tag, progress).await
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        let mut letter = letter.clone();
        if self.fault == Some(Fault::DropsADeadLettersBytes) {
            letter.envelope.payload = None;
        }
        let written = self.inner.dead_letter(tag, &letter).await;
        if self.fault == Some(Fault::HidesAFailedDeadLetter) { Ok(()) } else { written }
    }
}
