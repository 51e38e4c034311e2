//! The `postroad` command.

mod args;
mod bench;
mod broker;
mod dlq;
mod emit;
mod failure;
mod message;
mod outbox;
mod replica;
mod send;
mod service;
mod status;
mod tail;
mod text;

use std::process::ExitCode;

use clap::CommandFactory;
use tokio::runtime::Builder;

use args::{Cli, Command};
use failure::{Failure, Outcome};
use text::{Output, terminal};

fn main() -> ExitCode {
    let cli = args::parse();
    terminal::start_logging(matches!(cli.command, Command::Listen(_) | Command::Serve(_)));
    // One thread starts handlers in the order of their events. The benchmark runs as an app does.
    let mut builder = match cli.command {
        Command::Bench(_) => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build().map_err(|cause| Failure::io("cannot start", &cause));
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // A write to a pipe that nobody reads must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(Cli { broker, command }: Cli) -> Outcome {
    match command {
        Command::Emit(emit) => emit.run(&broker).await,
        Command::Send(send) => send.run(&broker).await,
        Command::Listen(listen) => listen.run(&broker).await,
        Command::Serve(serve) => serve.run(&broker).await,
        Command::Tail(tail) => tail.run(&broker).await,
        Command::Status(status) => status.run(&broker).await,
        Command::Dlq(dlq) => dlq.run(&broker).await,
        Command::Service(service) => service.run(&broker).await,
        Command::Outbox(outbox) => outbox.run(&broker).await,
        Command::Bench(bench) => bench.run(&broker).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "postroad", &mut script);
            Output::print(&script).await
        }
    }
}
