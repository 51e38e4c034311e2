//! The measured work. Sender and handler share the process, and have default settings.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use postroad::{App, Client, ErrorKind, Json, Result, Router, State};
use tokio::{sync::Notify, task::JoinSet, time::timeout};

use super::order::Order;
use crate::{
    broker::Broker,
    failure::{Failure, Outcome},
};

const SERVICE: &str = "bench";
const EVENT: &str = "order.created";
const REQUEST: &str = "order.echo";

/// A run in which nothing is handled for this long has lost events.
const STALL: Duration = Duration::from_secs(60);

pub struct Measured {
    pub elapsed: Duration,
    /// How long each call took.
    pub latencies: Vec<Duration>,
}

pub struct Run<'a> {
    broker: &'a Broker,
    callers: u64,
    tally: Arc<Tally>,
    /// The app is held here, so that it is stopped however the run ends.
    app: Option<App>,
}

impl<'a> Run<'a> {
    pub fn new(broker: &'a Broker, count: u64, callers: u64) -> Self {
        Self { broker, callers, tally: Arc::new(Tally { count, ..Tally::default() }), app: None }
    }

    pub async fn events(&mut self) -> Outcome<Measured> {
        let client = self.start_consumer().await?;
        let started = Instant::now();
        self.emit_all(&client).await?;
        self.all_handled(started).await
    }

    pub async fn drain(&mut self, sender: &Client) -> Outcome<Measured> {
        // A backlog is safe from trimming only once its service is known.
        self.start_consumer().await?;
        self.stop().await?;
        self.emit_all(sender).await?;
        let started = Instant::now();
        self.start_consumer().await?;
        self.all_handled(started).await
    }

    pub async fn calls(&mut self) -> Outcome<Measured> {
        let echo = async |order: Json<Order>| order;
        let client = self.start(Router::new().request(REQUEST, echo)).await?;
        // The first call sets up the stream or topic for replies.
        client.send::<Order>(REQUEST, &Order::new(0)).await?;
        let started = Instant::now();
        let callers = self.in_tasks(|ids| {
            let (client, tally) = (client.clone(), Arc::clone(&self.tally));
            async move {
                let mut latencies = Vec::new();
                for id in ids {
                    let (order, sent) = (Order::new(id), Instant::now());
                    let reply: Order = client.send(REQUEST, &order).await?;
                    latencies.push(sent.elapsed());
                    tally.add(&reply);
                }
                Ok(latencies)
            }
        });
        let latencies = callers.await?;
        Ok(Measured { elapsed: started.elapsed(), latencies: latencies.concat() })
    }

    pub async fn stop(&mut self) -> Outcome {
        if let Some(app) = self.app.take() {
            app.shutdown().await?;
        }
        Ok(())
    }

    /// Checks, after the stop, that each order arrived once and unchanged.
    pub fn verify(&self) -> Outcome {
        let (count, seen) = (self.tally.count, self.tally.seen.load(Relaxed));
        let checksum = (0..count).map(|id| Order::new(id).checksum()).fold(0, u64::wrapping_add);
        if (seen, self.tally.checksum.load(Relaxed)) == (count, checksum) {
            return Ok(());
        }
        let why =
            format_args!("the run is void: the {seen} orders handled are not the {count} sent");
        Err(Failure::new(ErrorKind::Unavailable, why))
    }

    async fn start(&mut self, routes: Router) -> Outcome<Client> {
        let app = self.broker.app(SERVICE)?.routes(routes).start().await?;
        Ok(self.app.insert(app).client())
    }

    async fn start_consumer(&mut self) -> Outcome<Client> {
        let count =
            async |State(tally): State<Arc<Tally>>, Json(order): Json<Order>| tally.add(&order);
        self.start(Router::new().event(EVENT, count).with_state(Arc::clone(&self.tally))).await
    }

    async fn emit_all(&self, client: &Client) -> Outcome {
        let emitters = self.in_tasks(|ids| {
            let client = client.clone();
            async move {
                for id in ids {
                    client.emit(EVENT, &Order::new(id)).await?;
                }
                Ok(())
            }
        });
        emitters.await.map(drop)
    }

    /// Shares the orders' ids among the callers.
    async fn in_tasks<T, F>(&self, caller: impl Fn(Ids) -> F) -> Outcome<Vec<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let share = |first| (first..self.tally.count).step_by(self.callers as usize);
        let mut tasks: JoinSet<_> = (0..self.callers).map(share).map(caller).collect();
        let mut results = Vec::new();
        while let Some(joined) = tasks.join_next().await {
            results.push(joined.map_err(|panic| Failure::new(ErrorKind::HandlerError, panic))??);
        }
        Ok(results)
    }

    async fn all_handled(&self, started: Instant) -> Outcome<Measured> {
        let Tally { count, seen, complete, .. } = &*self.tally;
        loop {
            let before = seen.load(Relaxed);
            if timeout(STALL, complete.notified()).await.is_ok() {
                return Ok(Measured { elapsed: started.elapsed(), latencies: Vec::new() });
            }
            if seen.load(Relaxed) == before {
                let why = format_args!("only {before} of {count} events arrived");
                return Err(Failure::new(ErrorKind::Timeout, why));
            }
        }
    }
}

type Ids = std::iter::StepBy<std::ops::Range<u64>>;

#[derive(Default)]
struct Tally {
    count: u64,
    seen: AtomicU64,
    checksum: AtomicU64,
    complete: Notify,
}

impl Tally {
    fn add(&self, order: &Order) {
        self.checksum.fetch_add(order.checksum(), Relaxed);
        if self.seen.fetch_add(1, Relaxed) + 1 == self.count {
            self.complete.notify_one();
        }
    }
}
