//! Runs a command beside throwaway servers; see `scripts/with-brokers`.

use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::thread;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use postroad_testbed::{Kafka, Postgres, Redis, Signal};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

const USAGE: &str = "\
Usage: scripts/with-brokers [--test-kafka] COMMAND [ARGUMENT...]

Starts Redis, Kafka and PostgreSQL on loopback, runs COMMAND with REDIS_URL,
KAFKA_URL and DATABASE_URL set, and stops them.

  --test-kafka  Start only the Kafka that tests share, and set POSTROAD_TEST_KAFKA_URL";

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1).peekable();
    let test_kafka = arguments.next_if(|argument| argument == "--test-kafka").is_some();
    let Some(program) =
        arguments.next_if(|argument| !argument.as_encoded_bytes().starts_with(b"-"))
    else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let mut command = Command::new(&program);
    command.args(arguments);

    let outcome = if test_kafka {
        let kafka = Kafka::builder().long_lived().start();
        run(command.env(Kafka::SHARED_URL_VARIABLE, kafka.url()))
    } else {
        // Benchmarks run here, so Kafka and PostgreSQL do without the shortcuts that tests take.
        let starting = thread::spawn(|| (Redis::start(), Postgres::with_args(["-c", "fsync=on"])));
        let kafka = Kafka::builder().long_lived().full_speed().start();
        let Ok((redis, postgres)) = starting.join() else { return ExitCode::FAILURE };
        run(command.envs([
            ("REDIS_URL", redis.url()),
            ("KAFKA_URL", kafka.url()),
            ("DATABASE_URL", postgres.url()),
        ]))
    };
    exit_code(&program, outcome)
}

/// Passes signals on to the command, which keeps its servers for as long as it takes to shut down.
#[tokio::main(flavor = "current_thread")]
async fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child = command.spawn()?;
    loop {
        let signal = tokio::select! {
            status = child.wait() => return status,
            _ = interrupt.recv() => Signal::SIGINT,
            _ = terminate.recv() => Signal::SIGTERM,
        };
        // A terminal sends Ctrl-C to the command itself, and a second one often means "stop at once".
        let already_sent =
            signal == Signal::SIGINT && (io::stdin().is_terminal() || io::stderr().is_terminal());
        if !already_sent && let Some(pid) = child.id() {
            kill(Pid::from_raw(pid.cast_signed()), signal)?;
        }
    }
}

/// The code that a shell would give.
fn exit_code(program: &OsStr, outcome: io::Result<ExitStatus>) -> ExitCode {
    match outcome {
        Ok(status) => {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
        }
        Err(error) => {
            eprintln!("with-brokers: cannot run {}: {error}", program.display());
            ExitCode::from(127)
        }
    }
}
