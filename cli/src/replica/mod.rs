//! The commands that run as a replica of a service: `listen` and `serve`.

mod listen;
mod printer;
mod program;
mod serve;

use std::{ffi::OsString, num::NonZero, pin::pin, time::Duration};

use clap::Args;
use humantime::parse_duration;
use postroad::{
    App, AppBuilder, Attempts, ErrorKind, FromMessage, HandlerError, Inbound, Router, Settings,
};

pub use listen::Listen;
pub use serve::Serve;

use crate::{
    broker::Broker,
    failure::{Failure, Outcome},
    text::terminal,
};
use program::Program;

#[derive(Args)]
struct ReplicaArgs {
    /// Replicas of one service share the work
    #[arg(long, value_name = "NAME")]
    service: String,
    /// Messages handled at once [default: 256]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// Runs for one event before it is a dead letter, or `unlimited` [default: 10]
    #[arg(long, value_name = "N", value_parser = parse_attempts)]
    max_attempts: Option<Attempts>,
    /// The wait after the first failure; each later one is four times as long [default: 250ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    backoff: Option<Duration>,
    /// How long COMMAND runs before it is killed [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    handler_timeout: Option<Duration>,
    /// How long this replica may be silent before its work is taken over [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How long running work gets after SIGTERM or SIGINT [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    drain: Option<Duration>,
    /// Serve /healthz and /metrics at this address, such as 0.0.0.0:9090
    #[arg(long, value_name = "ADDR")]
    health: Option<String>,
    /// Run for each message, with no shell and the payload as its standard input
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn parse_attempts(text: &str) -> Result<Attempts, &'static str> {
    match text.parse::<NonZero<u32>>() {
        Ok(limit) => Ok(limit.get().into()),
        Err(_) if text == "unlimited" => Ok(Attempts::Unlimited),
        Err(_) => Err("use a number from 1, or `unlimited`"),
    }
}

impl ReplicaArgs {
    fn settings(&self, broker: &Broker) -> Outcome<Settings> {
        let mut settings = Settings::default();
        settings.namespace.clone_from(&broker.namespace);
        settings.max_message_size = broker.max_message_size;
        settings.concurrency = self.concurrency.unwrap_or(settings.concurrency);
        settings.attempts = self.max_attempts.unwrap_or(settings.attempts);
        settings.backoff = self.backoff.map_or(settings.backoff, Into::into);
        settings.handler_timeout = self.handler_timeout.unwrap_or(settings.handler_timeout);
        settings.lease = self.lease.unwrap_or(settings.lease);
        settings.drain = self.drain.unwrap_or(settings.drain);
        settings.check().map_err(|error| Failure::Misuse(error.to_string()))?;
        Ok(settings)
    }

    fn app(&self, broker: &Broker, settings: Settings, routes: Router) -> Outcome<AppBuilder> {
        let app = broker.app(&self.service)?.settings(settings).routes(routes);
        Ok(self.health.iter().fold(app, AppBuilder::health_server))
    }
}

/// Starts the app, says `ready`, and stops it cleanly at SIGTERM or SIGINT.
pub async fn run_until_signal(app: AppBuilder) -> Outcome {
    let mut signal = pin!(postroad::stop_signal()?);
    let Some(app) = start(app, &mut signal).await? else { return Ok(()) };
    Ok(app.run_until(signal).await?)
}

/// Starts the app and says `ready`, unless `signal` comes first.
async fn start(app: AppBuilder, signal: impl Future<Output = ()>) -> Outcome<Option<App>> {
    match app.start_unless(signal).await {
        Ok(app) => {
            terminal::note("ready");
            Ok(Some(app))
        }
        Err(error) if error.kind() == ErrorKind::Shutdown => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Says `ready`, once a signal that follows at once cannot be missed.
pub fn announce_ready() -> Outcome<impl Future<Output = ()>> {
    let signal = postroad::stop_signal()?;
    terminal::note("ready");
    Ok(signal)
}

/// Extracts the whole message.
struct Whole(Inbound);

impl<S: Sync> FromMessage<S> for Whole {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        Ok(Self(message.clone()))
    }
}
