//! A transport that delivers what a test tells it to, and writes down what comes back.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use postroad_core::{
    Client, Envelope, Error, ErrorKind, HandlerError, Inbound, Outbound, Outlet, Pattern, Result,
    Settings, Stack, async_trait,
    engine::{Engine, EngineParts, Route, RouteKind},
    transport::{
        DeadLetter, Deliveries, Delivery, Feed, Identity, Lease, MicroserviceTransport, Progress,
        Receipt, Reply, Settle, Stalls, Subscriptions, TransportHealth,
    },
};
use tokio::sync::watch;

#[derive(Clone, Debug)]
pub enum Settled {
    Done,
    Replied(Reply),
    Released(Option<Progress>),
}

#[derive(Default)]
pub struct Ledger {
    pub settled: Vec<(u64, Settled)>,
    pub dead_letters: Vec<(u64, DeadLetter)>,
    pub emitted: Vec<Envelope>,
}

#[derive(Default)]
pub struct Script {
    feed: OnceLock<Feed>,
    stalls: OnceLock<Stalls>,
    pub ledger: watch::Sender<Ledger>,
    /// Fails every write and question.
    pub is_down: AtomicBool,
    pub stores_no_progress: AtomicBool,
}

impl Script {
    pub fn client(
        self: &Arc<Self>,
        settings: Settings,
        layers: impl FnOnce(Stack<Outbound>) -> Stack<Outbound>,
    ) -> Client {
        let identity = Identity::new("scripted", settings).unwrap();
        self.stalls.get_or_init(|| identity.stalls.clone());
        Outlet::client([Outlet::new("default", self.clone(), identity, layers)])
    }

    /// Starts an engine whose routes are named by their positions, and all call `handler`.
    pub async fn start<F>(
        settings: Settings,
        routes: &[(RouteKind, &str)],
        handler: impl Fn(Inbound) -> F + Send + Sync + 'static,
    ) -> (Arc<Self>, Engine)
    where
        F: Future<Output = Result<Bytes, HandlerError>> + Send + 'static,
    {
        let script = Arc::<Self>::default();
        let routes = routes.iter().enumerate().map(|(position, &(kind, pattern))| {
            Route::new(kind, pattern.parse().unwrap(), position.to_string())
        });
        let client = script.client(settings, |bottom| bottom);
        let stack = Stack::from_fn(move |message| Box::pin(handler(message)));
        let engine = Engine::start(EngineParts::new(client, "default", routes.collect(), stack));
        (script.clone(), engine.await.unwrap())
    }

    pub fn feed(&self) -> &Feed {
        self.feed.get().unwrap()
    }

    pub fn stalls(&self) -> &Stalls {
        self.stalls.get().unwrap()
    }

    pub fn stream(self: &Arc<Self>) -> Arc<Stream> {
        Arc::new(Stream { script: self.clone(), lease: self.feed().lease() })
    }

    /// Waits until `count` deliveries have been settled, and gives them all.
    pub async fn settled(&self, count: usize) -> Vec<(u64, Settled)> {
        let mut ledger = self.ledger.subscribe();
        let enough = ledger.wait_for(|ledger| ledger.settled.len() >= count);
        let enough = tokio::time::timeout(Duration::from_secs(60), enough).await;
        enough.expect("a delivery was never settled").unwrap().settled.clone()
    }

    fn write(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        if self.is_down.load(SeqCst) {
            return Err(Error::new(ErrorKind::Unavailable, "down"));
        }
        self.ledger.send_modify(change);
        Ok(())
    }
}

#[async_trait]
impl MicroserviceTransport for Script {
    fn name(&self) -> &'static str {
        "script"
    }

    async fn init(&self, _: &Identity) -> Result<()> {
        Ok(())
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        let (feed, deliveries) = Deliveries::channel(&wanted);
        self.feed.set(feed).unwrap();
        Ok(deliveries)
    }

    async fn send(&self, _: Envelope) -> Reply {
        std::future::pending().await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        // Confirmations come back out of order.
        let confirmation = Duration::from_millis(event.size() as u64 % 3);
        self.write(|ledger| ledger.emitted.push(event))?;
        tokio::time::sleep(confirmation).await;
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        Ok(())
    }

    fn health(&self) -> TransportHealth {
        TransportHealth::default()
    }

    async fn sibling_patterns(&self) -> Result<Vec<Pattern>> {
        self.write(|_| {}).map(|()| Vec::new())
    }
}

/// Deliveries under one lease.
pub struct Stream {
    script: Arc<Script>,
    pub lease: Lease,
}

impl Stream {
    /// A delivery whose payload is its tag.
    pub fn delivery(self: &Arc<Self>, tag: u64, subject: &str, key: Option<u8>) -> Delivery {
        let mut envelope =
            Envelope::new(subject.parse().unwrap(), "".into(), tag.to_string().into());
        let key = key.map(|key| vec![key].into());
        envelope.key = key;
        Delivery::new(envelope, Receipt::new(self.clone(), tag))
    }

    fn settle(&self, tag: u64, how: Settled) {
        self.script.ledger.send_modify(|ledger| ledger.settled.push((tag, how)));
    }
}

pub fn number(message: &Envelope) -> usize {
    str::from_utf8(message.body()).unwrap().parse().unwrap()
}

#[async_trait]
impl Settle for Stream {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, tag: u64) {
        self.settle(tag, Settled::Done);
    }

    fn reply(&self, tag: u64, reply: Reply) {
        self.settle(tag, Settled::Replied(reply));
    }

    fn release(&self, tag: u64, progress: Option<Progress>) {
        self.settle(tag, Settled::Released(progress));
    }

    async fn record(&self, _: u64, _: Progress) -> Result<()> {
        if self.script.stores_no_progress.load(SeqCst) {
            return Err(Error::new(ErrorKind::Unsupported, "no progress"));
        }
        self.script.write(|_| {})
    }

    async fn dead_letter(&self, tag: u64, letter: &DeadLetter) -> Result<()> {
        self.script.write(|ledger| ledger.dead_letters.push((tag, letter.clone())))
    }
}
