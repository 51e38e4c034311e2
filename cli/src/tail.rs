//! `postroad tail`.

use clap::Args;
use futures::StreamExt;
use postroad::Pattern;

use crate::{
    broker::Broker,
    failure::Outcome,
    replica::announce_ready,
    text::{Output, json::Line},
};

/// Watch events without taking them from anyone
#[derive(Args)]
#[command(after_help = "Examples:\n  postroad tail 'order.*'\n  postroad tail '*' | jq .subject")]
pub struct Tail {
    /// A subject, in which a * segment stands for one or more segments
    pattern: String,
    /// Stop after this many events
    #[arg(long, value_name = "N")]
    count: Option<usize>,
}

impl Tail {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let pattern = Pattern::new(&self.pattern)?;
        broker
            .with_admin(async |admin| {
                let events = admin.tail(&pattern).await?.take(self.count.unwrap_or(usize::MAX));
                let signal = announce_ready()?;
                let printing =
                    Output::print_each(events, |event| Line::of_event(&event, None).end());
                tokio::select! {
                    printed = printing => printed.map(drop),
                    () = signal => Ok(()),
                }
            })
            .await
    }
}
