//! The fault harness's command, which is also the program of the processes that it starts.

use std::process::ExitCode;

use clap::{
    CommandFactory, Parser, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
    error::ErrorKind,
};
use postroad_tests::faults::{
    self, BrokerKind, Plan, actor,
    measure::{self, Case},
};

/// Runs Postroad as real processes on throwaway servers, and does them harm.
#[derive(Parser)]
enum Command {
    /// Inflicts a schedule of faults under load, and checks the history
    Run {
        #[command(flatten)]
        plan: Plan,
        /// Keep the history and the logs even if every guarantee held
        #[arg(long)]
        keep: bool,
    },
    /// Measures how soon work moves and traffic resumes
    Recovery {
        #[arg(value_parser = one_node())]
        broker: BrokerKind,
        /// How often to measure each
        #[arg(long, default_value_t = 3)]
        rounds: u8,
    },
    /// Measures what ten times the usual size costs
    Scale {
        #[arg(value_parser = one_node())]
        broker: BrokerKind,
        #[arg(default_values = ["usual", "routes", "replicas", "keys", "retries"])]
        cases: Vec<Case>,
    },
    #[command(hide = true)]
    Actor { script: String },
}

/// Measurements restart the whole broker, and read the processor time of one process.
fn one_node() -> impl TypedValueParser<Value = BrokerKind> {
    PossibleValuesParser::new(["redis", "kafka", "nats"])
        .try_map(|name| BrokerKind::from_str(&name, false))
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let program = std::env::current_exe().expect("this program's path");
    let command = Command::parse();
    if !matches!(command, Command::Actor { .. }) {
        tracing_subscriber::fmt()
            .with_env_filter(tracing_subscriber::EnvFilter::from_default_env())
            .with_writer(std::io::stderr)
            .init();
    }
    match command {
        Command::Run { plan, keep } => {
            if let Err(mistake) = plan.check() {
                Command::command().error(ErrorKind::ValueValidation, mistake).exit();
            }
            let (report, mut stage) = faults::run(&program, &plan).await;
            if keep && report.violations.is_empty() {
                stage.keep();
            }
            print!("{report}");
            if !report.violations.is_empty() {
                return ExitCode::FAILURE;
            }
        }
        Command::Recovery { broker, rounds } => {
            measure::recovery(&program, broker, rounds.into()).await;
        }
        Command::Scale { broker, cases } => {
            for case in cases {
                measure::scale(&program, broker, case).await;
            }
        }
        Command::Actor { script } => {
            actor::play(serde_json::from_str(&script).expect("a script")).await;
        }
    }
    ExitCode::SUCCESS
}
