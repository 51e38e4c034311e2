//! `postroad outbox`.

use std::time::Duration;

use clap::{Args, Subcommand};
use postroad::{
    AppBuilder, ErrorKind,
    outbox::{self, OutboxStatus},
};

use crate::{
    broker::{Broker, OWN_SERVICE},
    failure::{Failure, Outcome},
    replica,
    text::{Output, Table, age, counted, json::Line},
};

/// Work on a PostgreSQL outbox without an app
#[derive(Args)]
#[command(after_help = "Examples:
  postroad outbox migrate --database-url postgres://localhost/shop
  DATABASE_URL=postgres://localhost/shop postroad outbox relay --service orders")]
pub struct Outbox {
    /// Such as postgres://user:password@localhost/shop
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Only the rows of this service [default: those of all]
    #[arg(long, global = true, value_name = "NAME")]
    service: Option<String>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Bring the schema up to date
    Migrate,
    /// Send committed rows to the broker, until SIGTERM or SIGINT
    Relay {
        /// Serve /healthz and /metrics at this address, such as 0.0.0.0:9090
        #[arg(long, value_name = "ADDR")]
        health: Option<String>,
    },
    /// Show what waits, and why rows are parked
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Give parked rows back to the relay
    Retry {
        /// Only the row of this message
        #[arg(conflicts_with = "service")]
        id: Option<String>,
    },
}

impl Outbox {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let Some(url) = self.database_url.filter(|url| !url.is_empty()) else {
            let fix = "no database was named: pass --database-url or set DATABASE_URL";
            return Err(Failure::Misuse(fix.into()));
        };
        let outbox = outbox::Outbox::connect(&url).await?;
        let outcome = self.action.run(&outbox, self.service.as_deref(), broker).await;
        outbox.pool().close().await;
        outcome
    }
}

impl Action {
    async fn run(self, outbox: &outbox::Outbox, service: Option<&str>, broker: &Broker) -> Outcome {
        match self {
            Self::Migrate => {
                outbox.migrate().await?;
                let version = outbox::MIGRATIONS.len();
                Output::print(format!("the schema is at version {version}\n").as_bytes()).await
            }
            Self::Relay { health } => {
                let app = match service {
                    Some(service) => broker.app(service)?.component(outbox.relay()),
                    None => broker.app(OWN_SERVICE)?.component(outbox.relay().all_services()),
                };
                replica::run_until_signal(health.iter().fold(app, AppBuilder::health_server)).await
            }
            Self::Status { json } => {
                let services = outbox.status(service).await?;
                if json {
                    return Output::print(&Line::new().field("services", services).end()).await;
                }
                Output::print(as_table(&services).as_bytes()).await
            }
            Self::Retry { id } => {
                let rows = match id {
                    None => outbox.retry(service).await?,
                    Some(id) if outbox.retry_one(&id.as_str().into()).await? => 1,
                    Some(id) => {
                        let why = format_args!("no parked row has the id {id:?}");
                        return Err(Failure::new(ErrorKind::NotFound, why));
                    }
                };
                let summary = format!("gave {} back to the relay\n", counted(rows, "parked row"));
                Output::print(summary.as_bytes()).await
            }
        }
    }
}

fn as_table(services: &[OutboxStatus]) -> String {
    let mut table = Table::new(["SERVICE", "PENDING", "LAG", "SCHEDULED", "PARKED", "RELAY"]);
    for status in services {
        let lag = Duration::try_from_secs_f64(status.lag_seconds).unwrap_or_default();
        table.push([
            status.service.clone(),
            status.pending.to_string(),
            age(lag),
            status.scheduled.to_string(),
            status.parked.to_string(),
            status.relay.clone().unwrap_or_else(|| "(none)".into()),
        ]);
        for transport in &status.unrelayed_transports {
            let service = &status.service;
            table
                .note(&format!("waiting: no running relay of {service} has transport {transport}"));
        }
        for row in &status.parked_rows {
            let (service, id, subject) = (&status.service, &row.id, &row.subject);
            table.note(&format!("parked: {service} {id} {subject}: {}", row.reason));
        }
    }
    table.render()
}
