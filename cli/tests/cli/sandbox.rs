//! A namespace on a broker, and running the command there.

use std::{
    io::Write,
    path::PathBuf,
    process::{ChildStdin, Command},
};

use postroad::{App, AppBuilder};
use postroad_testbed::{Kafka, Nats, Process, Redis, eventually};
use serde_json::Value;
use tempfile::TempDir;

pub struct Sandbox {
    pub url: String,
    pub namespace: String,
    redis: Option<Redis>,
    _nats: Option<Nats>,
    directory: TempDir,
}

/// The binary, with none of the settings of whoever runs the tests.
pub fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_postroad"));
    for variable in ["POSTROAD_URL", "POSTROAD_NAMESPACE", "DATABASE_URL", "RUST_LOG"] {
        command.env_remove(variable);
    }
    command
}

/// Waits for `process` to end with status 0, and gives its standard output.
#[track_caller]
pub fn succeeds(process: &Process) -> String {
    assert_eq!(process.wait().code(), Some(0), "{}", process.stderr());
    process.stdout()
}

/// Waits for `process` to end with `status`, and to have said `expected` on standard error.
#[track_caller]
pub fn fails(process: &Process, status: i32, expected: &str) {
    assert_eq!(process.wait().code(), Some(status), "{}", process.output());
    assert!(process.stderr().contains(expected), "no {expected:?} in: {}", process.stderr());
}

/// Sends SIGTERM, and gives the standard output of a clean stop.
#[track_caller]
pub fn stop(process: &Process) -> String {
    process.terminate();
    succeeds(process)
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// One field of each JSON line.
pub fn column(text: &str, field: &str) -> Vec<Value> {
    json_lines(text).into_iter().map(|mut line| line[field].take()).collect()
}

/// A file of the numbers below `count`, one a line.
pub fn numbers(count: u64) -> String {
    (0..count).map(|number| format!("{number}\n")).collect()
}

pub fn sorted_numbers(values: &[Value]) -> Vec<u64> {
    let mut numbers: Vec<_> = values.iter().map(|value| value.as_u64().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

pub async fn prints_lines(process: &Process, count: usize) {
    eventually(&format!("{count} lines"), || process.stdout().lines().count() >= count).await;
}

impl Sandbox {
    pub fn on_redis() -> Self {
        let redis = Redis::start();
        Self { url: redis.url(), redis: Some(redis), ..Self::at("") }
    }

    pub fn on_kafka() -> Self {
        Self::at(&Kafka::shared().url())
    }

    pub fn on_nats() -> Self {
        let nats = Nats::start();
        Self { url: nats.url(), _nats: Some(nats), ..Self::at("") }
    }

    pub fn at(url: &str) -> Self {
        let namespace = format!("cli-{:08x}", fastrand::u32(..));
        Self {
            url: url.into(),
            namespace,
            redis: None,
            _nats: None,
            directory: TempDir::new().unwrap(),
        }
    }

    pub fn redis(&self) -> &Redis {
        self.redis.as_ref().unwrap()
    }

    /// A path in the directory that the commands run in.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// An app of the library in this namespace.
    pub fn app(&self, service: &str) -> AppBuilder {
        let transport = postroad::transport(&self.url).unwrap();
        App::builder(service).transport(transport).namespace(&self.namespace)
    }

    /// The command with `words`, split at spaces, and then `more` as they are.
    pub fn command(&self, words: &str, more: &[&str]) -> Command {
        let mut command = binary();
        self.enter(&mut command).args(words.split(' ')).args(more);
        command
    }

    /// Runs a shell line, in which `"$POSTROAD"` is the command.
    pub fn shell(&self, line: &str) -> Process {
        let mut command = Command::new("bash");
        command.args(["-o", "pipefail", "-c", line]).env_remove("RUST_LOG");
        Process::spawn(self.enter(&mut command).env("POSTROAD", binary().get_program()))
    }

    fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("POSTROAD_URL", &self.url).env("POSTROAD_NAMESPACE", &self.namespace);
        command.current_dir(&self.directory)
    }

    pub fn spawn(&self, words: &str, more: &[&str]) -> Process {
        Process::spawn(&mut self.command(words, more))
    }

    pub fn spawn_with_stdin(&self, words: &str) -> (Process, ChildStdin) {
        Process::spawn_with_stdin(&mut self.command(words, &[]))
    }

    /// Runs a command that must succeed, and gives its standard output.
    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        succeeds(&self.spawn(words, &[]))
    }

    /// Starts a command with `input` on its standard input.
    pub fn feed(&self, words: &str, input: impl AsRef<[u8]>) -> Process {
        let (process, mut stdin) = self.spawn_with_stdin(words);
        // A command that refuses its input stops reading it.
        let _ = stdin.write_all(input.as_ref());
        process
    }

    /// Starts a command and waits until it is ready.
    pub fn start(&self, words: &str) -> Process {
        ready(self.spawn(words, &[]))
    }

    /// Starts a replica whose COMMAND is a shell script, and waits until it is ready.
    pub fn start_with_script(&self, words: &str, script: &str) -> Process {
        ready(self.spawn(words, &["--", "sh", "-c", script]))
    }

    pub fn emit_numbers(&self, words: &str, count: u64) -> String {
        succeeds(&self.feed(&format!("emit {words} --file -"), numbers(count)))
    }

    /// What `status --json` says of `service`, or null.
    pub fn status_of(&self, service: &str) -> Value {
        let status = json_lines(&self.run("status --json")).remove(0);
        let mut services = status["services"].as_array().unwrap().iter();
        services.find(|status| status["service"] == service).cloned().unwrap_or_default()
    }

    pub async fn has_dead_letters(&self, service: &str, count: u64) {
        let what = format!("{count} dead letters");
        eventually(&what, || self.status_of(service)["dead_letters"] == count).await;
    }
}

fn ready(process: Process) -> Process {
    process.wait_for_line("ready");
    assert!(process.stderr().lines().any(|line| line == "ready"), "{}", process.output());
    process
}
