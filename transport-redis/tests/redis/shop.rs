//! A small service that uses every path through the transport.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::TryStreamExt;
use postroad::{
    Admin, App, AppBuilder, Bytes, Client, Context, Counter, HandlerError, Json, Router, State,
    transport::{Backlog, DeadLetter},
};
use postroad_core::Outlet;
use postroad_testbed::{Redis, eventually, eventually_async};

/// The numbered events that handlers have finished, with their contexts.
#[derive(Clone, Default)]
pub struct Handled(Arc<Mutex<Vec<(u32, Context)>>>);

impl Handled {
    pub fn all(&self) -> Vec<(u32, Context)> {
        self.0.lock().unwrap().clone()
    }

    pub async fn wait_for(&self, numbers: Range<u32>) {
        eventually(&format!("events {numbers:?} to be handled"), || {
            let seen: BTreeSet<_> = self.0.lock().unwrap().iter().map(|(n, _)| *n).collect();
            numbers.clone().all(|number| seen.contains(&number))
        })
        .await;
    }

    pub fn assert_keys_in_order(&self) {
        let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
        for (number, context) in self.all().into_iter().filter(|(n, _)| seen.insert(*n)) {
            if let Some(key) = context.key() {
                let before = latest.insert((context.subject().to_string(), key.to_owned()), number);
                assert!(before < Some(number), "{number} came after {before:?} for key {key}");
            }
        }
    }
}

pub fn sender(url: &str) -> AppBuilder {
    service("sender", url)
}

pub fn service(name: &str, url: &str) -> AppBuilder {
    App::builder(name).transport(postroad::transport(url).unwrap())
}

/// A handler that records its numbered event.
pub async fn placed(State(handled): State<Handled>, context: Context, Json(number): Json<u32>) {
    handled.0.lock().unwrap().push((number, context));
}

/// A number as JSON of `size` bytes.
pub fn padded(number: u32, size: usize) -> Bytes {
    let digits = number.to_string();
    (" ".repeat(size.saturating_sub(digits.len())) + &digits).into()
}

pub fn counted(app: &App, counter: Counter) -> u64 {
    Outlet::of(&app.client()).unwrap().identity().counters.get(counter)
}

/// The entries in all streams whose keys match.
pub fn entries(redis: &Redis, pattern: &str) -> u32 {
    let keys = redis.cli(["KEYS", pattern]);
    keys.lines().filter_map(|key| redis.cli(["XLEN", key]).parse::<u32>().ok()).sum()
}

/// What `status` says of one of a service's backlogs.
pub async fn backlog(operator: &App, service: &str, source: &str) -> Backlog {
    let status = Admin::new(&operator.client()).service(service).await.unwrap();
    status.backlogs.into_iter().find(|backlog| backlog.source == source).unwrap_or_default()
}

/// Records `*.placed`, fails `order.refused` for good, and answers `order.double`.
pub async fn shop(url: &str, handled: &Handled) -> App {
    async fn refused() -> Result<(), HandlerError> {
        Err("refused".into())
    }
    let routes = Router::new()
        .event("*.placed", placed)
        .event("order.refused", refused)
        .request("order.double", async |Json(number): Json<u32>| Json(number * 2));
    let app = service("shop", url).attempts(2).backoff(Duration::from_millis(1));
    app.routes(routes.with_state(handled.clone())).start().await.unwrap()
}

/// Emits numbered events in order. Two of every three have one of ten keys.
pub async fn place(client: &Client, subject: &str, numbers: Range<u32>) {
    let events = numbers.map(|number| match client.emit(subject, &number) {
        event if number % 3 == 0 => event,
        event => event.key(number % 10),
    });
    client.emit_all(events).await.unwrap();
}

pub async fn dead_letters(app: &App, at_least: usize) -> Vec<DeadLetter> {
    let client = app.client();
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    let list = async || {
        let letters = operations.dead_letters("shop").await?;
        letters.map_ok(|stored| stored.letter).try_collect::<Vec<_>>().await
    };
    let enough = async || list().await.is_ok_and(|letters| letters.len() >= at_least);
    eventually_async("the dead letters", enough).await;
    list().await.unwrap()
}

/// Events with and without keys, a call, a dead letter and the status.
pub async fn use_everything(app: &App, handled: &Handled, numbers: Range<u32>) {
    let client = app.client();
    place(&client, "order.placed", numbers.clone()).await;
    handled.wait_for(numbers).await;
    handled.assert_keys_in_order();
    assert_eq!(client.send::<u32>("order.double", &21).await.unwrap(), 42);
    let before = dead_letters(app, 0).await.len();
    client.to("shop").emit("order.refused", ()).key("k").await.unwrap();
    assert_eq!(dead_letters(app, before + 1).await.pop().unwrap().error, "refused");
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    // After a loss of data a replica lists itself again in a loop of its own, which may be the last.
    let is_listed = async || {
        let services = operations.status(Some("shop")).await.unwrap();
        services.iter().any(|service| !service.replicas.is_empty())
    };
    eventually_async("a replica to be listed", is_listed).await;
}
