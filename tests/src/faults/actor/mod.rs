//! What runs in the processes that the harness starts.

mod counter;
mod health;
mod load;
mod replica;
mod version;

use std::{
    fs::File,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use postroad::{App, AppBuilder, Client, Emit, Settings, outbox::Outbox};
use postroad_core::Outlet;
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgPoolOptions;
use tokio::{sync::watch, task::JoinSet};
use tracing_subscriber::EnvFilter;

pub use counter::Routes;
pub use version::Version;

use super::history::{ActorId, Fact, Kind, Recorder, Tag};

/// The subject of calls.
pub const QUOTE: &str = "quote.ask";
/// What an actor prints once its app has started.
pub(super) const READY: &str = "ready";

/// What a process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    /// A service that handles every event, those of the outbox through its inbox, and answers calls.
    Billing,
    /// A service that handles every event through a wildcard.
    Shipping,
    /// Emits keyed and unkeyed events.
    Producer,
    /// Makes calls.
    Caller,
    /// Emits within transactions, rolls some back, and runs a relay.
    Teller,
    /// Relays what the tellers have left.
    Relay,
    /// A service with many routes, which only counts.
    Counter,
}

impl Role {
    /// The services that subscribe to the load.
    pub const SERVICES: [Self; 2] = [Self::Billing, Self::Shipping];

    /// Its app's service name.
    pub fn service(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// What an event asks of its handlers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Act {
    /// Succeed at once.
    Succeed,
    /// Succeed after so many milliseconds.
    Sleep(u64),
    /// Fail the first attempt.
    FailOnce,
    /// Fail every attempt.
    FailAlways,
    /// Fail with a permanent error.
    Refuse,
    /// Abort the process.
    Abort,
    /// Wait for [`Stage::open_gate`](super::Stage::open_gate).
    AwaitGate,
    /// A second after SIGTERM, emit the next event of the lane and succeed.
    EmitWhileDraining,
}

/// The payload of every event.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Which event it is.
    pub tag: Tag,
    /// What to do.
    pub act: Act,
}

impl Job {
    /// The emit that carries this job.
    pub fn emit(self, client: &Client) -> Emit {
        let subject = match (self.tag.kind(), self.tag.place() % 2) {
            (Kind::Row, _) => "transfer.made",
            (Kind::Reversal, _) => "transfer.reversed",
            (_, 0) => "order.placed",
            _ => "order.paid",
        };
        let emit = client.emit(subject, &self);
        match self.tag.key() {
            Some(key) => emit.key(key),
            // Hand-overs are stored in one place with a key, and in another without.
            None if self.tag.kind() == Kind::Reversal && self.tag.place() % 2 == 1 => {
                emit.key(self.tag.0)
            }
            None => emit,
        }
    }
}

/// What all processes of a stage share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The apps' lease.
    pub lease: Duration,
    /// The apps' drain.
    pub drain: Duration,
    /// Chooses what each event asks for.
    pub seed: u64,
    /// Events a second from each producer. Calls and transactions are a share of it.
    pub rate: u32,
    /// The URL of the outbox's and inbox's database.
    pub database: Option<String>,
    /// The routes of a [`Role::Counter`].
    pub routes: Routes,
    /// The handlers of the two services.
    pub version: Version,
}

impl Default for Setup {
    fn default() -> Self {
        let Settings { lease, drain, .. } = Settings::default();
        Self {
            lease,
            drain,
            seed: 0,
            rate: 500,
            database: None,
            routes: Routes::ONE,
            version: Version::PLAIN,
        }
    }
}

/// All that one process is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Script {
    pub(super) id: ActorId,
    pub(super) role: Role,
    pub(super) url: String,
    pub(super) namespace: String,
    pub(super) directory: PathBuf,
    pub(super) origin: SystemTime,
    pub(super) setup: Setup,
}

/// What the tasks and handlers of a process share.
#[derive(Clone)]
struct Part {
    script: &'static Script,
    recorder: Recorder,
    outbox: Option<Outbox>,
    is_stopping: watch::Receiver<bool>,
}

/// Plays the script until SIGTERM.
pub async fn play(script: Script) {
    let script: &Script = Box::leak(Box::new(script));
    let signal = postroad::stop_signal().expect("listen for signals");
    let log = File::create(script.directory.join(format!("{}.log", script.id)));
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn".into()))
        .with_writer(log.expect("create a log"))
        .with_ansi(false)
        .init();
    let (stop, is_stopping) = watch::channel(false);
    let outbox = script.setup.database.as_ref().map(|url| {
        let pool = PgPoolOptions::new().acquire_timeout(Duration::from_secs(2)).connect_lazy(url);
        Outbox::new(pool.expect("a database's URL"))
    });
    let recorder = Recorder::open(&script.directory, script.origin, script.id);
    if Role::SERVICES.contains(&script.role) {
        tokio::spawn(replica::report_stalls(recorder.clone()));
    }
    let part = Part { script, recorder, outbox, is_stopping };

    // The broker may be out of reach just now. A supervisor would start the process again.
    let app = loop {
        match describe(&part).start().await {
            Ok(app) => break app,
            Err(error) => tracing::warn!("could not start: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    let mut tasks = JoinSet::new();
    load::start(&part, &app.client(), &mut tasks);
    // It would add a timer to what is measured.
    if script.role != Role::Counter {
        tasks.spawn(health::report(app.monitor(), app.client(), part.recorder.clone()));
    }
    println!("{READY} {}", Outlet::of(&app.client()).expect("a transport").identity().replica);
    signal.await;
    stop.send_replace(true);
    tasks.shutdown().await;
    part.recorder.record(Fact::Stopping);
    if let Err(error) = app.shutdown().await {
        tracing::warn!("the stop was not clean: {error}");
    }
}

fn describe(part: &Part) -> AppBuilder {
    let Script { role, url, namespace, setup, .. } = part.script;
    let app = App::builder(role.service())
        .transport(postroad::transport(url).expect("a broker's URL"))
        .namespace(namespace)
        .lease(setup.lease)
        .drain(setup.drain);
    match (role, &part.outbox) {
        (Role::Billing | Role::Shipping, _) => app.routes(replica::routes(part)),
        (Role::Counter, _) => app.routes(counter::routes(setup.routes, &part.recorder)),
        (Role::Teller, Some(outbox)) => app.component(outbox.relay()),
        (Role::Relay, Some(outbox)) => app.component(outbox.relay().all_services()),
        _ => app,
    }
}
