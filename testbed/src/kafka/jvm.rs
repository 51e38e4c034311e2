use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::program;

/// Trades peak speed for a start that costs little processor time.
pub(super) const QUICK_START: &[&str] =
    &["-Xms128m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];

/// The heap and collector of Kafka's own start script.
pub(super) const FULL_SPEED: &[&str] = &[
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
];

const COMMON: &[&str] = &[
    // A killed JVM would leave its counters file behind.
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dfile.encoding=UTF-8",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    // This logger says when the broker is ready.
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
];

static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/fetch-kafka");
    // Not `program::run`: a first download may take longer than its limit.
    let output = Command::new(&script).stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", script.display()));
    assert!(
        output.status.success(),
        "scripts/fetch-kafka could not get Kafka's jars; it needs Maven and Java 17"
    );
    format!("{}/*", String::from_utf8_lossy(&output.stdout).trim_end())
});

/// A command that runs one of Kafka's main classes.
pub(super) fn command(tuning: &[&str], class: &str) -> Command {
    let mut command = Command::new(program::find("java", "default-jre-headless"));
    command.args(tuning).args(COMMON).args(["-cp", &CLASS_PATH, class]);
    command
}
