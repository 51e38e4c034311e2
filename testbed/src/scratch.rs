use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{Uid, User};
use tempfile::TempDir;

use crate::watcher::Watcher;

/// A temporary directory that is removed even if it is never dropped.
#[derive(Debug)]
pub(crate) struct Scratch {
    directory: TempDir,
    owner: Option<User>,
    _watcher: Watcher,
}

impl Scratch {
    pub(crate) fn new(name: &str) -> Self {
        let directory = TempDir::with_prefix(format!("postroad-{name}-"))
            .expect("create a temporary directory");
        // The pause lets the server that writes here die first.
        let watcher = Watcher::new(r#"sleep 2; rm -rf "$1""#, directory.path());
        Self { directory, owner: None, _watcher: watcher }
    }

    /// A directory for programs that refuse to run as root.
    pub(crate) fn unprivileged(name: &str) -> Self {
        let mut scratch = Self::new(name);
        if Uid::effective().is_root() {
            let nobody = User::from_name("nobody").ok().flatten().expect("a user named nobody");
            scratch.owner = Some(nobody);
            scratch.hand_over(scratch.path());
        }
        scratch
    }

    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        std::fs::write(&path, contents).expect("write a temporary file");
        self.hand_over(&path);
        path
    }

    /// A command that runs in this directory, as its owner.
    pub(crate) fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        // Readiness is read from the log, so that must be in English.
        command.current_dir(self.path()).env("LC_ALL", "C");
        if let Some(owner) = &self.owner {
            command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
        }
        command
    }

    fn hand_over(&self, path: &Path) {
        if let Some(owner) = &self.owner {
            std::os::unix::fs::chown(path, Some(owner.uid.as_raw()), Some(owner.gid.as_raw()))
                .expect("chown");
        }
    }
}
