//! A node's directory: its properties and its data.

use super::{Kafka, jvm};
use crate::program;
use crate::scratch::Scratch;
use crate::server::Server;

pub(super) const SCRAM_MECHANISMS: [&str; 2] = ["SCRAM-SHA-256", "SCRAM-SHA-512"];
const CLUSTER_ID: &str = "cG9zdHJvYWQtdGVzdGJlZA";
const PROPERTIES_FILE: &str = "server.properties";
const DATA_DIRECTORY: &str = "data";

pub(super) fn configure(scratch: &Scratch, properties: &str) {
    scratch.write(PROPERTIES_FILE, format!("log.dirs={DATA_DIRECTORY}\n{properties}"));
}

/// Prepares an empty data directory. `with_user` stores the SCRAM credentials of [`Kafka::USER`].
pub(super) fn format(scratch: &Scratch, with_user: bool) {
    let mut command = jvm::command(jvm::QUICK_START, "kafka.tools.StorageTool");
    command
        .args(["format", "--cluster-id", CLUSTER_ID, "--config", PROPERTIES_FILE])
        .current_dir(scratch.path());
    if with_user {
        for mechanism in SCRAM_MECHANISMS {
            command.args([
                "--add-scram",
                &format!("{mechanism}=[name={},password={}]", Kafka::USER, Kafka::PASSWORD),
            ]);
        }
    }
    program::run(&mut command);
}

pub(super) fn erase(scratch: &Scratch) {
    std::fs::remove_dir_all(scratch.path().join(DATA_DIRECTORY)).expect("remove Kafka's data");
}

/// Returns once the broker is ready.
pub(super) fn run_broker(scratch: &Scratch, tuning: &[&str]) -> Server {
    let mut command = jvm::command(tuning, "kafka.Kafka");
    command.arg(PROPERTIES_FILE).current_dir(scratch.path());
    Server::start(command, "Kafka Server started")
}
