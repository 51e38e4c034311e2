use std::sync::Arc;

use parking_lot::Mutex;
use postroad::{
    App, AppBuilder, Bytes, Context, Envelope, Error, ErrorKind, Result, Router, async_trait,
    outbox::{Outbox, OutboxStatus},
    transport::{
        Deliveries, DynTransport, Identity, MicroserviceTransport, Reply, Subscriptions,
        TransportHealth,
    },
};
use postroad_testbed::{Database, Postgres, eventually, eventually_async};

/// A database and a namespace on a broker, for one test.
pub struct Shop {
    pub database: Database,
    pub outbox: Outbox,
    broker: String,
    namespace: String,
}

impl Shop {
    pub async fn new() -> Self {
        Self::with(Postgres::shared(), None).await
    }

    pub async fn with(database: Database, broker: Option<String>) -> Self {
        let namespace = format!("outbox{}", fastrand::u64(..));
        let outbox = Outbox::connect(&database.url()).await.unwrap();
        outbox.migrate().await.unwrap();
        let broker = broker.unwrap_or(format!("memory://{namespace}"));
        Self { database, outbox, broker, namespace }
    }

    pub fn transport(&self) -> DynTransport {
        postroad::transport(&self.broker).unwrap()
    }

    pub fn app(&self, service: &str) -> AppBuilder {
        App::builder(service).namespace(&self.namespace).transport(self.transport())
    }

    /// The service `orders` with a relay.
    pub async fn orders(&self) -> App {
        self.app("orders").component(self.outbox.relay()).start().await.unwrap()
    }

    /// The service `orders` with a relay whose emits meet the faults that `fault` chooses.
    pub fn faulty_orders(
        &self,
        fault: impl Fn(&Envelope) -> Fault + Send + Sync + 'static,
    ) -> AppBuilder {
        let transport = Faulty(self.transport(), Box::new(fault));
        let app = App::builder("orders").namespace(&self.namespace).transport(transport);
        app.component(self.outbox.relay())
    }

    /// A service that notes every `order.*` event.
    pub async fn audit(&self) -> (App, Seen) {
        let seen = Seen::default();
        let events = Arc::clone(&seen.0);
        let note = move |context: Context, payload: Bytes| async move {
            events.lock().push((context, payload));
        };
        let routes = Router::new().event("order.*", note);
        (self.app("audit").routes(routes).start().await.unwrap(), seen)
    }

    pub async fn sql(&self, sql: &str) {
        sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(self.outbox.pool()).await.unwrap();
    }

    pub async fn number(&self, sql: &'static str) -> i64 {
        sqlx::query_scalar(sql).fetch_one(self.outbox.pool()).await.unwrap()
    }

    pub async fn status(&self) -> OutboxStatus {
        self.outbox.status(Some("orders")).await.unwrap().remove(0)
    }

    pub async fn drained(&self) {
        eventually_async("no pending rows", || async { self.status().await.pending == 0 }).await;
    }
}

/// Inserts rows of one key whose payloads count from `first` to `last`.
pub fn numbered(first: u32, last: u32) -> String {
    format!(
        "INSERT INTO postroad_outbox (service, subject, key, payload)
         SELECT 'orders', 'order.created', 'k', n FROM generate_series({first}, {last}) n;"
    )
}

#[derive(Default)]
pub struct Seen(Arc<Mutex<Vec<(Context, Bytes)>>>);

impl Seen {
    /// The first delivery of each id, once there are `count`.
    pub async fn events(&self, count: usize) -> Vec<(Context, Bytes)> {
        let firsts = || {
            let (mut ids, mut events) = (std::collections::HashSet::new(), self.0.lock().clone());
            events.retain(|(context, _)| ids.insert(context.id().clone()));
            events
        };
        eventually("the events", || firsts().len() >= count).await;
        firsts()
    }

    pub async fn numbers(&self, count: usize) -> Vec<u32> {
        let events = self.events(count).await;
        events.iter().map(|(_, payload)| serde_json::from_slice(payload).unwrap()).collect()
    }

    pub fn deliveries(&self) -> usize {
        self.0.lock().len()
    }
}

pub enum Fault {
    None,
    /// The emit fails, and nothing is stored.
    Refuse,
    /// The event is stored, and the emit fails all the same.
    LoseAnswer,
}

struct Faulty(DynTransport, Box<dyn Fn(&Envelope) -> Fault + Send + Sync>);

#[async_trait]
impl MicroserviceTransport for Faulty {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    async fn init(&self, identity: &Identity) -> Result<()> {
        self.0.init(identity).await
    }

    async fn listen(&self, wanted: Subscriptions) -> Result<Deliveries> {
        self.0.listen(wanted).await
    }

    async fn send(&self, request: Envelope) -> Reply {
        self.0.send(request).await
    }

    async fn emit(&self, event: Envelope) -> Result<()> {
        match self.1(&event) {
            Fault::None => return self.0.emit(event).await,
            Fault::Refuse => tokio::task::yield_now().await,
            Fault::LoseAnswer => self.0.emit(event).await?,
        }
        Err(Error::new(ErrorKind::PublishFailed, "the broker did not confirm"))
    }

    async fn destroy(&self) -> Result<()> {
        self.0.destroy().await
    }

    fn health(&self) -> TransportHealth {
        self.0.health()
    }
}
