//! `postroad status`.

use std::{fmt::Display, time::Duration};

use clap::Args;
use postroad::{
    Envelope,
    transport::{Backlog, ServiceStatus, Stall},
};
use serde_json::{Value, json};

use crate::{
    broker::Broker,
    failure::Outcome,
    text::{Output, Table, age, counted, json::Line, terminal},
};

/// Show services, live replicas, routes, backlog, work in hand and dead letters
#[derive(Args)]
#[command(after_help = "Examples:
  postroad status
  postroad status --json | jq '.services[] | select(.dead_letters > 0) | .service'")]
pub struct Status {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let services = broker.with_admin(async |admin| Ok(admin.status().await?)).await?;
        if self.json {
            let services: Vec<_> = services.iter().map(as_json).collect();
            let line =
                Line::new().field("namespace", &broker.namespace).field("services", services);
            return Output::print(&line.end()).await;
        }
        if services.is_empty() {
            terminal::note(format_args!(
                "no service has listened in namespace {}",
                broker.namespace
            ));
            return Ok(());
        }
        Output::print(as_table(&services).as_bytes()).await
    }
}

fn total(status: &ServiceStatus, part: impl Fn(&Backlog) -> u64) -> u64 {
    status.backlogs.iter().map(part).sum()
}

fn names(items: &[impl Display]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn as_json(status: &ServiceStatus) -> Value {
    let backlog = |backlog: &Backlog| {
        json!({
            "source": backlog.source,
            "unread": backlog.unread,
            "in_hand": backlog.in_hand,
            "age_ms": backlog.age.map(|age| age.as_millis() as u64),
            "is_read": backlog.is_read,
        })
    };
    json!({
        "service": status.service,
        "replicas": status.replicas,
        "patterns": names(&status.patterns),
        "live_patterns": names(&status.live_patterns),
        "requests": names(&status.requests),
        "backlog": total(status, |backlog| backlog.unread),
        "in_hand": total(status, |backlog| backlog.in_hand),
        "dead_letters": status.dead_letters,
        "backlogs": status.backlogs.iter().map(backlog).collect::<Vec<_>>(),
        "stalls": status.stalls,
    })
}

fn as_table(services: &[ServiceStatus]) -> String {
    let mut table = Table::new([
        "SERVICE",
        "REPLICAS",
        "BACKLOG",
        "IN HAND",
        "OLDEST",
        "DEAD LETTERS",
        "ROUTES",
    ]);
    for status in services {
        let events = status.patterns.iter().map(|pattern| {
            let is_live = status.live_patterns.contains(pattern);
            format!("event {pattern}{}", if is_live { "" } else { " (no replica)" })
        });
        let mut routes = events.chain(status.requests.iter().map(|name| format!("request {name}")));
        table.push([
            status.service.clone(),
            status.replicas.len().to_string(),
            total(status, |backlog| backlog.unread).to_string(),
            total(status, |backlog| backlog.in_hand).to_string(),
            status.backlogs.iter().filter_map(|backlog| backlog.age).max().map_or("-".into(), age),
            status.dead_letters.to_string(),
            routes.next().unwrap_or_default(),
        ]);
        for route in routes {
            let mut row: [String; 7] = Default::default();
            row[6] = route;
            table.push(row);
        }
        for Stall { replica, detail, since, .. } in &status.stalls {
            let lasted = age(Duration::from_millis(Envelope::now().saturating_sub(*since)));
            let service = &status.service;
            table.note(&format!(
                "warning: replica {replica} of {service} has had a stall for {lasted}: {detail}"
            ));
        }
        for Backlog { source, unread, in_hand, is_read, .. } in &status.backlogs {
            if !is_read && unread + in_hand > 0 {
                let (service, events) = (&status.service, counted(unread + in_hand, "event"));
                table.note(&format!(
                    "warning: {service} has {events} in {source} that no live replica reads"
                ));
            }
        }
    }
    table.render()
}
