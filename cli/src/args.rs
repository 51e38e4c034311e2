//! The command line as a whole. Each command's own arguments stand beside its code.

use std::{env, ffi::OsString};

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    bench, broker::Broker, dlq, emit, outbox, replica, send, service, status, tail, text::terminal,
};

/// Emit, call, listen and look into a Postroad system on Redis, Kafka or NATS
#[derive(Parser)]
#[command(name = "postroad", version, max_term_width = 100, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    pub broker: Broker,
    #[command(subcommand)]
    pub command: Command,
}

const EXAMPLES: &str = r#"Examples:
  export POSTROAD_URL=redis://localhost:6379
  postroad emit order.created '{"id":1}'
  postroad listen 'order.*' --service audit --count 1
  postroad status

Exit status: 0 done, 1 failed, 2 misuse. Durations read as 250ms or 5s."#;

#[derive(Subcommand)]
pub enum Command {
    Emit(emit::Emit),
    Send(send::Send),
    Listen(replica::Listen),
    Serve(replica::Serve),
    Tail(tail::Tail),
    Status(status::Status),
    #[command(subcommand)]
    Dlq(dlq::Dlq),
    #[command(subcommand)]
    Service(service::Service),
    Outbox(outbox::Outbox),
    Bench(bench::Bench),
    /// Print a shell's completion script
    #[command(after_help = "Examples:\n  source <(postroad completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Parses the process's arguments, or exits with help or with what is wrong.
pub fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        // clap quotes the argument that it refuses, so the message is made from harmless copies.
        let harmless = Cli::try_parse_from(env::args_os().map(harmless)).err();
        harmless.unwrap_or_else(|| clap::Error::new(error.kind()).with_cmd(&Cli::command())).exit()
    })
}

fn harmless(argument: OsString) -> String {
    let argument = argument.to_string_lossy();
    let option = argument.split_once('=').filter(|(name, _)| name.starts_with("--"));
    let (name, value) = argument.split_at(option.map_or(0, |(name, _)| name.len() + 1));
    let is_secret = ["://", "@", "password"].iter().any(|sign| value.contains(sign));
    terminal::one_line(&[name, if is_secret { "(hidden)" } else { value }].concat()).into_owned()
}
