//! The memory transport with one planted fault.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use postroad_core::{
    Envelope, Error, ErrorKind, Headers, Pattern, Result, StartFrom, Subject, async_trait,
    transport::{
        DeadLetter, Deliveries, Delivery, Identity, Lease, MicroserviceTransport, Operations,
        Progress, Receipt, Reply, Settle, Subscriptions, TransportHealth,
    },
};
use postroad_memory::MemoryTransport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    // When it starts.
    GivesEachReplicaItsOwnGroup,
    SharesOneGroupAmongServices,
    IgnoresTheNamespace,
    SkipsTheHistory,
    IgnoresStartFromNow,
    // When it writes.
    ConfirmsAnEventThatItDropped,
    LetsLaterEventsOvertake,
    IgnoresTheAddress,
    RefusesTheLargestMessage,
    ConfusesDotAndUnderscore,
    ResendsAFailedCall,
    WaitsOutAnUnservedCall,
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
    // When it settles.
    LosesAnAcknowledgement,
    LosesARelease,
    HidesAFailedDeadLetter,
    DropsADeadLettersBytes,
    MisroutesAReply,
    FlattensErrors,
    // Otherwise.
    HidesItsSiblings,
    IsAlwaysReady,
}

pub struct Faulty {
    inner: MemoryTransport,
    fault: Option<Fault>,
}

impl Faulty {
    pub fn new(inner: MemoryTransport, fault: Option<Fault>) -> Self {
        Self { inner, fault }
    }
}

#[async_trait]
impl MicroserviceTransport for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        let mut identity = identity.clone();
        match self.fault {
            Some(Fault::GivesEachReplicaItsOwnGroup) => identity.service = identity.replica.clone(),
            Some(Fault::SharesOneGroupAmongServices) => identity.service = "everyone".into(),
            Some(Fault::IgnoresTheNamespace) => identity.settings.namespace = "everyone".into(),
            Some(Fault::SkipsTheHistory) => identity.settings.start_from = StartFrom::Now,
            Some(Fault::IgnoresStartFromNow) => identity.settings.start_from = StartFrom::Beginning,
            _ => {}
        }
        self.inner.init(&identity).await
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (fault, last_reply) = (self.fault, Arc::default());
        Ok(self.inner.listen(wanted).await?.map(move |batch| {
            batch.into_iter().map(|delivery| tamper(delivery, fault, &last_reply)).collect()
        }))
    }

    async fn send(&self, request: Envelope) -> Reply {
        match (self.inner.send(request.clone()).await, self.fault) {
            (Err(_), Some(Fault::ResendsAFailedCall)) => self.inner.send(request).await,
            (Err(_), Some(Fault::WaitsOutAnUnservedCall)) => std::future::pending().await,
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
            Some(Fault::IgnoresTheAddress) => event.target = None,
            Some(Fault::ConfusesDotAndUnderscore) => {
                event.subject = Subject::new(&event.subject.replace('_', "."))?;
            }
            _ => {}
        }
        self.inner.emit(event).await
    }

    async fn destroy(&self) -> Result<()> {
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

fn tamper(mut delivery: Delivery, fault: Option<Fault>, last_reply: &LastReply) -> Delivery {
    let envelope = Arc::make_mut(&mut delivery.envelope);
    match fault {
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
    let settler = Arc::new(Settler {
        inner: Arc::clone(inner),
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
    delivery
}

struct Settler {
    inner: Arc<dyn Settle>,
    receipt: Mutex<Option<Receipt>>,
    fault: Option<Fault>,
    last_reply: LastReply,
}

#[async_trait]
impl Settle for Settler {
    fn lease(&self) -> &Lease {
        self.inner.lease()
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
