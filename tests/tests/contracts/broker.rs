//! A broker for one test, and a record of what handlers saw.

use std::sync::Arc;

use futures::TryStreamExt;
use parking_lot::Mutex;
use postroad::{App, AppBuilder, transport::DeadLetter};
use postroad_core::Outlet;
use postroad_testbed::{Redis, eventually, eventually_async};

/// Makes two tests of each `async fn(Broker)`.
macro_rules! on_memory_and_redis {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn memory() {
                super::$scenario(super::Broker::memory()).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn redis() {
                super::$scenario(super::Broker::redis()).await;
            }
        }
    )*};
}

pub struct Broker {
    url: String,
    _server: Option<Redis>,
}

impl Broker {
    pub fn memory() -> Self {
        Self { url: format!("memory://contracts-{}", fastrand::u64(..)), _server: None }
    }

    pub fn redis() -> Self {
        let server = Redis::start();
        Self { url: server.url(), _server: Some(server) }
    }

    pub fn app(&self, service: &str) -> AppBuilder {
        App::builder(service).transport(postroad::transport(&self.url).unwrap())
    }
}

/// The dead letters of the service `sink`, once it has at least `count`.
pub async fn dead_letters(app: &App, count: usize) -> Vec<DeadLetter> {
    let client = app.client();
    let operations = Outlet::of(&client).unwrap().transport().operations().unwrap();
    let list = || async {
        let letters = operations.dead_letters("sink").await.unwrap();
        letters.map_ok(|stored| stored.letter).try_collect::<Vec<_>>().await.unwrap()
    };
    eventually_async("dead letters", || async { list().await.len() >= count }).await;
    list().await
}

/// Emits each number under `row`, with no key.
pub async fn emit_rows(app: &App, rows: impl IntoIterator<Item = u32>) {
    let client = app.client();
    client.emit_all(rows.into_iter().map(|row| client.emit("row", &row))).await.unwrap();
}

#[derive(Clone)]
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn add(&self, entries: impl IntoIterator<Item = T>) {
        self.0.lock().extend(entries);
    }

    pub fn now(&self) -> Vec<T> {
        self.0.lock().clone()
    }

    /// The entries, once there are at least `count`.
    pub async fn wait_for(&self, count: usize) -> Vec<T> {
        eventually("handlers to run", || self.0.lock().len() >= count).await;
        self.now()
    }
}

pub fn sorted<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort();
    values
}
