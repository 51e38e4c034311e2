//! BunSane's and Asena's formats. The other side is played by raw commands, with no encoder of ours.

mod asena;
mod bunsane;
mod captures;
mod conformance;
mod names;
mod order;
mod sharing;
mod signing;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::TryStreamExt;
use postroad::{
    Admin, App, AppBuilder, Bytes, Context, DeadLetterFilter, Envelope, HandlerError, Json, Router,
    State, transport::DeadLetter,
};
use postroad_redis::{Dialect, RedisTransport};
use postroad_testbed::{Redis, eventually, eventually_async};
use redis::{FromRedisValue, ToRedisArgs};
use serde_json::Value;

/// What JavaScript could not read without rounding, and what is not ASCII.
const ODD_PAYLOAD: &str = r#"{"big":18446744073709551617,"text":"Zoë \ud83d\ude00 注文","n":1.50}"#;

struct Entry {
    id: String,
    fields: BTreeMap<String, String>,
}

impl Entry {
    fn json(&self, field: &str) -> Value {
        serde_json::from_str(&self.fields[field]).unwrap()
    }
}

/// A server, and the TypeScript side of it.
struct Fleet {
    redis: Redis,
    dialect: Dialect,
    addresses_everything: bool,
}

impl Fleet {
    fn of(dialect: Dialect) -> Self {
        Self { redis: Redis::start(), dialect, addresses_everything: false }
    }

    fn bunsane() -> Self {
        Self { addresses_everything: true, ..Self::of(Dialect::bunsane().secret("")) }
    }

    fn asena() -> Self {
        Self::of(Dialect::asena())
    }

    fn connection(&self) -> redis::Connection {
        redis::Client::open(self.redis.url()).unwrap().get_connection().unwrap()
    }

    fn run<T: FromRedisValue>(&self, name: &str, arguments: impl ToRedisArgs) -> T {
        redis::cmd(name).arg(arguments).query(&mut self.connection()).unwrap()
    }

    fn add(&self, stream: &str, fields: &[(&str, &str)]) -> String {
        self.run("XADD", (stream, "*", fields))
    }

    fn create_group(&self, stream: &str, group: &str) {
        self.run("XGROUP", ("CREATE", stream, group, "$", "MKSTREAM"))
    }

    fn pending(&self, stream: &str, group: &str) -> Vec<(String, String, u64, u64)> {
        self.run("XPENDING", (stream, group, "-", "+", 100))
    }

    fn stored(&self, stream: &str) -> Vec<Entry> {
        let entries: Vec<(String, _)> = self.run("XRANGE", (stream, "-", "+"));
        entries.into_iter().map(|(id, fields)| Entry { id, fields }).collect()
    }

    async fn entries(&self, stream: &str, at_least: usize) -> Vec<Entry> {
        eventually(stream, || self.run::<usize>("XLEN", stream) >= at_least).await;
        self.stored(stream)
    }

    /// Removes a service. Where Redis hides idle readers that must be refused until its group is gone.
    async fn remove_idle_service(&self, admin: &Admin, stream: &str, service: &str) {
        let info = self.redis.cli(["INFO", "server"]);
        if ["redis_version:6.", "redis_version:7.0."].iter().any(|old| info.contains(old)) {
            let error = admin.remove_service(service).await.unwrap_err();
            let advice = error.message().find("XGROUP DESTROY").expect("there is advice");
            self.type_into_cli(&error.message()[advice..]);
        } else {
            admin.remove_service(service).await.unwrap();
        }
        let groups = self.redis.cli(["XINFO", "GROUPS", stream]);
        assert!(!groups.lines().any(|line| line == service), "{service} still has its group");
    }

    /// Redis splits an inline command by the same rules as the prompt of `redis-cli`.
    fn type_into_cli(&self, line: &str) {
        let mut connection = self.connection();
        connection.send_packed_command(format!("{line}\r\n").as_bytes()).unwrap();
        assert_eq!(connection.recv_response().unwrap(), redis::Value::Int(1), "{line}");
    }

    fn app(&self, service: &str) -> AppBuilder {
        let transport = RedisTransport::new(&self.redis.url()).unwrap();
        App::builder(service).transport(transport.dialect(self.dialect.clone()))
    }

    async fn sender(&self, service: &str) -> App {
        self.app(service).start().await.unwrap()
    }

    /// Records `cart.*`, fails `mail.send`, and answers `price.echo`, `price.refuse` and `price.raw`.
    async fn service(&self, service: &str, seen: &Seen) -> App {
        async fn record(State(seen): State<Seen>, context: Context, payload: Bytes) -> Bytes {
            seen.0.lock().unwrap().push((context, String::from_utf8(payload.to_vec()).unwrap()));
            payload
        }
        async fn fail(
            seen: State<Seen>,
            context: Context,
            payload: Bytes,
        ) -> Result<(), HandlerError> {
            record(seen, context, payload).await;
            Err("no mailbox".into())
        }
        async fn refuse() -> Result<Json<u8>, HandlerError> {
            Err(HandlerError::new("NO_SKU", "unknown sku").extension("sku", "K9"))
        }
        let routes = Router::new()
            .event("cart.*", record)
            .event("mail.send", fail)
            .request("price.echo", record)
            .request("price.refuse", refuse)
            .request("price.raw", async || Bytes::from("not JSON"));
        let app = self.app(service).attempts(2).backoff(Duration::from_millis(1));
        app.routes(routes.with_state(seen.clone())).start().await.unwrap()
    }
}

/// What handlers were given, in order.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<(Context, String)>>>);

impl Seen {
    fn add(&self, context: Context, payload: impl ToString) {
        self.0.lock().unwrap().push((context, payload.to_string()));
    }

    fn now(&self) -> Vec<(Context, String)> {
        self.0.lock().unwrap().clone()
    }

    async fn at_least(&self, count: usize) -> Vec<(Context, String)> {
        eventually("handlers to run", || self.now().len() >= count).await;
        self.now()
    }

    /// The run for the message with this id.
    async fn of(&self, id: &str) -> (Context, String) {
        let find = || self.now().into_iter().find(|(context, _)| context.id().to_string() == id);
        eventually(id, || find().is_some()).await;
        find().unwrap()
    }
}

async fn letters(app: &App, service: &str, at_least: usize) -> Vec<DeadLetter> {
    let list = async || {
        let letters =
            Admin::new(&app.client()).dead_letters(service, &DeadLetterFilter::all()).await;
        letters.unwrap().try_collect::<Vec<_>>().await.unwrap()
    };
    eventually_async("the dead letters", async || list().await.len() >= at_least).await;
    list().await
}

async fn replay_all(app: &App, service: &str) -> postroad::DeadLetterTally {
    Admin::new(&app.client()).replay(service, &DeadLetterFilter::all(), |_| {}).await.unwrap()
}

fn in_a_minute() -> u64 {
    Envelope::now() + 60_000
}
