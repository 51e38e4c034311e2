//! `postroad dlq`.

use std::{
    io::{self, IsTerminal},
    time::SystemTime,
};

use clap::{ArgGroup, Args, Subcommand};
use postroad::{
    Admin, DeadLetterFilter, DeadLetterTally, ErrorKind, Pattern, transport::DeadLetter,
};

use crate::{
    broker::Broker,
    failure::{Failure, Outcome},
    text::{Output, counted, json::Line, terminal, timestamp},
};

/// List, replay or purge a service's dead letters
#[derive(Subcommand)]
pub enum Dlq {
    /// Show dead letters, oldest first
    #[command(after_help = "Examples:
  postroad dlq list --service orders --since 1h
  postroad dlq list --service orders --json | jq -r .error | sort | uniq -c")]
    List(Selection),
    /// Send dead letters again to the handler that failed
    #[command(group = explicit_choice(), after_help = "Examples:
  postroad dlq replay --service orders --all
  postroad dlq replay --service orders --subject 'payment.*' --since 2h")]
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Accepted for symmetry with purge: a replay loses nothing, and never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Delete dead letters for good
    #[command(group = explicit_choice(), after_help = "Examples:
  postroad dlq purge --service orders --until 30days
  postroad dlq purge --service orders --all --yes")]
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

fn explicit_choice() -> ArgGroup {
    let ways = ["ids", "all", "subject", "since", "until"];
    ArgGroup::new("choice").args(ways).required(true).multiple(true)
}

#[derive(Args)]
pub struct Selection {
    /// The service that failed
    #[arg(long, value_name = "NAME")]
    service: String,
    /// Only these messages
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every dead letter, or every one that the filters choose
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// Only subjects that match
    #[arg(long, value_name = "PATTERN")]
    subject: Option<String>,
    /// Only what failed at or after TIME: an age such as 2h, or 2027-01-31T08:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Only what failed before TIME
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
}

/// A time without its zone is refused: a wrong guess would purge other letters.
fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago =
        humantime::parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    ago.or_else(|| humantime::parse_rfc3339(text).ok())
        .ok_or("use an age such as 2h, or a time in UTC such as 2027-01-31T08:00:00Z")
}

#[derive(Clone, Copy)]
enum Action {
    Replay,
    Purge,
}

impl Dlq {
    pub async fn run(self, broker: &Broker) -> Outcome {
        let (selection, action, yes) = match self {
            Self::List(selection) => (selection, None, true),
            Self::Replay { selection, .. } => (selection, Some(Action::Replay), true),
            Self::Purge { selection, yes } => (selection, Some(Action::Purge), yes),
        };
        let filter = selection.filter()?;
        if !yes {
            let which = if selection.is_narrowed() { "the chosen" } else { "all" };
            let service = &selection.service;
            terminal::confirm(format_args!("delete {which} dead letters of {service} for good"))?;
        }
        broker
            .with_admin(async |admin| match action {
                Some(action) => selection.apply(action, &admin, &filter).await,
                None => selection.list(&admin, &filter).await,
            })
            .await
    }
}

impl Selection {
    fn is_narrowed(&self) -> bool {
        !self.ids.is_empty() || self.subject.is_some() || self.since.or(self.until).is_some()
    }

    fn filter(&self) -> Outcome<DeadLetterFilter> {
        let mut filter = DeadLetterFilter::all();
        if !self.ids.is_empty() {
            filter = filter.ids(self.ids.clone());
        }
        if let Some(pattern) = &self.subject {
            filter = filter.subject(Pattern::new(pattern)?);
        }
        filter = self.since.into_iter().fold(filter, DeadLetterFilter::since);
        Ok(self.until.into_iter().fold(filter, DeadLetterFilter::until))
    }

    /// How many dead letters the service has. Only a progress bar needs to know.
    async fn total(&self, admin: &Admin) -> Option<u64> {
        if !io::stderr().is_terminal() {
            return None;
        }
        admin.service(&self.service).await.ok().map(|status| status.dead_letters)
    }

    async fn list(&self, admin: &Admin, filter: &DeadLetterFilter) -> Outcome {
        let total = if self.is_narrowed() { None } else { self.total(admin).await };
        let letters = admin.dead_letters(&self.service, filter).await?;
        let progress = terminal::progress_beside_output("dead letters", total);
        let listed = Output::print_each(letters, |letter| {
            progress.inc(1);
            if self.json { as_json(&letter) } else { as_text(&letter).into_bytes() }
        });
        let listed = listed.await?;
        progress.finish_and_clear();
        if listed == 0 && !self.json {
            let such = if self.is_narrowed() { "such " } else { "" };
            terminal::note(format_args!("{} has no {such}dead letters", self.service));
        }
        Ok(())
    }

    async fn apply(&self, action: Action, admin: &Admin, filter: &DeadLetterFilter) -> Outcome {
        let progress = terminal::progress("dead letters", self.total(admin).await);
        let mut done = 0;
        let on_progress = |tally: &DeadLetterTally| {
            progress.set_position(tally.read);
            done = tally.done;
        };
        let (verb, tally) = match action {
            Action::Replay => ("replayed", admin.replay(&self.service, filter, on_progress).await),
            Action::Purge => ("purged", admin.purge(&self.service, filter, on_progress).await),
        };
        progress.finish_and_clear();
        let summary = format!("{verb} {}", counted(done, "dead letter"));
        let tally = tally.map_err(|error| Failure::from(error).after(&summary))?;
        let printed = if self.json {
            Output::print(&Line::new().field(verb, done).field("kept", tally.kept).end()).await
        } else {
            Output::print(format!("{summary}\n").as_bytes()).await
        };
        self.check_complete(&tally).and(printed)
    }

    fn check_complete(&self, tally: &DeadLetterTally) -> Outcome {
        if let Some((id, error)) = &tally.first_kept {
            let (kept, cause) = (counted(tally.kept, "dead letter"), error.message());
            let why =
                format_args!("kept {kept} that cannot be replayed; the first is {id}: {cause}");
            return Err(Failure::new(error.kind(), why));
        }
        if !tally.missing.is_empty() {
            let why = format!("{} has no such dead letter: {:?}", self.service, tally.missing);
            return Err(Failure::new(ErrorKind::NotFound, why));
        }
        Ok(())
    }
}

fn as_json(letter: &DeadLetter) -> Vec<u8> {
    Line::of_event(&letter.envelope, Some(letter.attempts))
        .field("error", &letter.error)
        .field("handler", letter.handler.as_deref())
        .field("emitted_at", timestamp(letter.envelope.timestamp))
        .field("failed_at", timestamp(letter.failed_at))
        .end()
}

fn as_text(letter: &DeadLetter) -> String {
    /// `--json` has the whole payload.
    const DATA_BYTES: usize = 200;

    let DeadLetter { envelope: event, handler, error, attempts, failed_at, .. } = letter;
    let body = event.body();
    let mut data = String::from_utf8_lossy(&body[..body.len().min(DATA_BYTES)]).into_owned();
    if body.len() > DATA_BYTES {
        data += &format!("… ({} bytes)", body.len());
    }
    let lines = [
        format!("{}  {}", event.id, event.subject),
        format!("  emitted  {} by {}", timestamp(event.timestamp), event.source),
        format!(
            "  failed   {} after {}",
            timestamp(*failed_at),
            counted((*attempts).into(), "attempt")
        ),
        format!("  handler  {}", handler.as_deref().unwrap_or("(none)")),
        format!("  error    {error}"),
        format!("  data     {data}"),
    ];
    lines.map(|line| terminal::one_line(&line).into_owned() + "\n").concat() + "\n"
}
