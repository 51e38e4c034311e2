//! `postroad listen`.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use clap::{Args, builder::RangedU64ValueParser};
use postroad::{Handler, HandlerError, Inbound, Pattern, Router, StartFrom};
use tokio::{
    sync::{RwLock, Semaphore},
    time::timeout,
};

use super::{Program, ReplicaArgs, Whole, printer::Printer};
use crate::{broker::Broker, failure::Outcome, text::json::Line};

/// Run as a replica of a service, and print one JSON line for each handled event
#[derive(Args)]
#[command(after_help = r#"Examples:
  postroad listen 'order.*' --service audit >> orders.jsonl
  postroad listen order.created --service probe --count 1
  postroad listen 'invoice.*' --service mailer --concurrency 4 -- ./send-mail --html"#)]
pub struct Listen {
    /// Subjects, in which a * segment stands for one or more segments
    #[arg(required = true, value_name = "PATTERN")]
    patterns: Vec<String>,
    #[command(flatten)]
    replica: ReplicaArgs,
    /// Stop after this many events, and leave the rest for later
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=Semaphore::MAX_PERMITS as u64))]
    count: Option<usize>,
    /// At the service's first start, skip the history that the broker holds
    #[arg(long)]
    from_now: bool,
}

impl Listen {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let patterns = self.patterns.iter().map(|text| Pattern::new(text));
        let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
        let mut settings = self.replica.settings(broker)?;
        if self.from_now {
            settings.start_from = StartFrom::Now;
        }
        let drain = settings.drain;
        let (printer, printing) = Printer::start(self.count);
        let listener = Arc::new(Listener {
            program: Program::find(&self.replica.command, settings.concurrency)?,
            // Waiting for a turn or for a slow reader is not the event's fault, and has no limit.
            program_timeout: std::mem::replace(&mut settings.handler_timeout, Duration::MAX),
            turns: self.count.map(Semaphore::new),
            gate: RwLock::new(()),
            printer,
        });
        let routes = routes(patterns, &listener);
        let mut signal = pin!(postroad::stop_signal()?);
        let app = self.replica.app(broker, settings, routes)?;
        let Some(app) = super::start(app, &mut signal).await? else { return Ok(()) };
        let monitor = app.monitor();

        let outcome = tokio::select! {
            printed = printing => printed.unwrap_or(Ok(())),
            _ = monitor.failed() => return Ok(app.shutdown().await?),
            () = signal => {
                if listener.program.is_some() && self.count.is_none() {
                    return Ok(app.shutdown().await?);
                }
                Ok(())
            }
        };
        // A handler that may no longer print waits for ever. So the other handlers drain first, and
        // then the stop cancels those that wait. Their events go back without losing an attempt.
        let mut closing = pin!(listener.gate.write());
        let _closed = timeout(drain, &mut closing).await;
        app.shutdown_within(Duration::ZERO).await?;
        outcome
    }
}

/// A route for each pattern. Where several match an event, the first of them handles it.
fn routes(mut patterns: Vec<Pattern>, listener: &Arc<Listener>) -> Router {
    patterns.sort();
    patterns.dedup();
    let mut routes = Router::new();
    for (position, pattern) in patterns.iter().enumerate() {
        let rivals: Arc<[Pattern]> = patterns[..position]
            .iter()
            .filter(|other| may_overlap(pattern, other))
            .cloned()
            .collect();
        // The broker remembers by name which handlers have finished with an event. One that passed
        // it to a rival must not count as finished in a later run that lacks the rival.
        let name =
            rivals.iter().fold(pattern.to_string(), |name, rival| format!("{name} !{rival}"));
        let listener = Arc::clone(listener);
        let handler = async move |Whole(event)| {
            if rivals.iter().any(|rival| rival.matches(&event.envelope().subject)) {
                return Ok(());
            }
            listener.handle(&event).await
        };
        routes = routes.event(pattern.as_str(), handler.named(name));
    }
    routes
}

fn may_overlap(one: &Pattern, other: &Pattern) -> bool {
    let has_wildcard = one.as_str().contains('*') || other.as_str().contains('*');
    has_wildcard && one.first_segment().is_none_or(|segment| other.reaches(segment))
}

struct Listener {
    program: Option<Program>,
    program_timeout: Duration,
    /// This has a permit for each line that `--count` still allows. A failed run gives its permit back.
    turns: Option<Semaphore>,
    /// Each handler at work holds this for reading. The stop takes it for writing, which waits for
    /// those handlers and lets no other begin.
    gate: RwLock<()>,
    printer: Printer,
}

impl Listener {
    async fn handle(&self, event: &Inbound) -> Result<(), HandlerError> {
        let turn = match &self.turns {
            Some(turns) => Some(turns.acquire().await?),
            None => None,
        };
        let at_work = self.gate.read().await;
        if let Some(program) = &self.program {
            let limit = self.program_timeout;
            let ran = timeout(limit, program.run(event)).await;
            ran.map_err(|_| format!("the handler timed out after {limit:?}"))??;
        }
        if let Some(turn) = turn {
            turn.forget();
        }
        let line = Line::of_event(event.envelope(), Some(event.attempt())).end();
        if !self.printer.print(line).await {
            drop(at_work);
            pending::<()>().await;
        }
        Ok(())
    }
}
