//! A namespace, a history, and the processes that share them.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};

use futures::TryStreamExt;
use postroad::{Admin, App, DeadLetterFilter};
use postroad_testbed::{Process, eventually};
use tempfile::TempDir;

use super::{
    actor::{Job, READY, Role, Script, Setup},
    history::{ActorId, Entry, Fact, Reader, Recorder, Tag},
};

/// Where processes play. Its directory, with the history and their logs, stays after a panic.
#[derive(Debug)]
pub struct Stage {
    program: PathBuf,
    directory: TempDir,
    namespace: String,
    origin: SystemTime,
    last_actor: ActorId,
    /// What processes started from now on are told.
    pub setup: Setup,
    /// Writes the harness's own lines.
    pub recorder: Recorder,
}

/// A process on a stage. It is killed when dropped.
#[derive(Debug)]
pub struct Actor {
    /// Its name in the history.
    pub id: ActorId,
    /// The process.
    pub process: Process,
    recorder: Recorder,
}

pub(super) fn gate(directory: &Path, actor: ActorId) -> PathBuf {
    directory.join(format!("{actor}.gate"))
}

impl Stage {
    /// `program` is the `faults` binary.
    pub fn new(program: impl Into<PathBuf>, setup: Setup) -> Self {
        let directory = TempDir::with_prefix("postroad-faults-").expect("create a directory");
        let origin = SystemTime::now();
        Self {
            program: program.into(),
            namespace: format!("faults-{:08x}", fastrand::u32(..)),
            recorder: Recorder::open(directory.path(), origin, 0),
            last_actor: 0,
            directory,
            origin,
            setup,
        }
    }

    /// The namespace that its processes share.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Starts a process, and does not wait for it.
    pub fn spawn(&mut self, role: Role, url: &str) -> Actor {
        self.last_actor += 1;
        let script = Script {
            id: self.last_actor,
            role,
            url: url.into(),
            namespace: self.namespace.clone(),
            directory: self.directory.path().into(),
            origin: self.origin,
            setup: self.setup.clone(),
        };
        self.recorder.record(Fact::Spawned(script.id, role));
        let mut command = Command::new(&self.program);
        command.arg("actor").arg(serde_json::to_string(&script).expect("a script is JSON"));
        let process = Process::spawn(command.current_dir(&script.directory));
        Actor { id: script.id, process, recorder: self.recorder.clone() }
    }

    /// Starts a process, and waits until its app has started.
    pub fn start(&mut self, role: Role, url: &str) -> Actor {
        let actor = self.spawn(role, url);
        actor.wait_until_ready();
        actor
    }

    /// Lets the actor's handlers of [`Act::AwaitGate`](super::actor::Act::AwaitGate) finish.
    pub fn open_gate(&self, actor: &Actor) {
        std::fs::write(gate(self.directory.path(), actor.id), "").expect("write a file");
    }

    /// An app in this process that only sends.
    pub async fn connect(&self, url: &str) -> App {
        let transport = postroad::transport(url).expect("a broker's URL");
        let app = App::builder("harness").transport(transport).namespace(&self.namespace);
        app.start().await.expect("the harness reaches the broker")
    }

    /// The history from its start.
    pub fn history(&self) -> Reader {
        Reader::open(self.directory.path())
    }

    /// Waits until the history has an entry for which `is_last` holds, and gives that.
    pub async fn until(&self, what: &str, mut is_last: impl FnMut(&Entry) -> bool) -> Entry {
        let (mut history, mut last) = (self.history(), None);
        eventually(what, || {
            last = history.find(&mut is_last);
            last.is_some()
        })
        .await;
        last.expect("it was found")
    }

    /// Waits until `name` has given each of `tags` for some entry, and gives the last of those.
    pub async fn until_each(
        &self,
        what: &str,
        tags: impl IntoIterator<Item = Tag>,
        name: impl Fn(&Entry) -> Option<Tag>,
    ) -> Entry {
        let mut missing: std::collections::HashSet<_> = tags.into_iter().collect();
        let is_last = |entry: &Entry| {
            name(entry).is_some_and(|tag| missing.remove(&tag)) && missing.is_empty()
        };
        self.until(what, is_last).await
    }

    /// Adds the service's dead letters to the history, and gives them.
    pub async fn record_dead_letters(&self, admin: &Admin, service: Role) -> Vec<Tag> {
        let letters = admin.dead_letters(&service.service(), &DeadLetterFilter::all()).await;
        let tags = letters.expect("list dead letters").map_ok(|letter| {
            serde_json::from_slice::<Job>(letter.envelope.body()).expect("a job, unchanged").tag
        });
        let tags: Vec<_> = tags.try_collect().await.expect("read dead letters");
        tags.iter().for_each(|&tag| self.recorder.record(Fact::DeadLetter(service, tag)));
        tags
    }

    /// Leaves the history and the logs behind, and says where.
    pub fn keep(&mut self) {
        self.directory.disable_cleanup(true);
        eprintln!("The history and the logs are in {}", self.directory.path().display());
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.keep();
        }
    }
}

impl Actor {
    /// Waits until its app has started.
    pub fn wait_until_ready(&self) {
        self.process.wait_for_line(READY);
    }

    /// Sends SIGKILL.
    pub fn kill(&self) {
        self.recorder.record(Fact::Killed(self.id));
        self.process.kill();
        self.recorder.record(Fact::Gone(self.id));
    }

    /// Sends SIGSTOP.
    pub fn freeze(&self) {
        self.recorder.record(Fact::Frozen(self.id));
        self.process.freeze();
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) {
        self.process.thaw();
        self.recorder.record(Fact::Thawed(self.id));
    }
}
