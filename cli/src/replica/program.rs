//! Running the user's COMMAND for one message.

use std::{
    ffi::OsString,
    future::pending,
    io,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures::future::{join, maybe_done};
use postroad::{Bytes, ErrorKind, HandlerError, Inbound};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStderr, Command},
    time::timeout,
};

use crate::failure::{Failure, Outcome};

/// How much of the end of standard error is a failure's text. A dead letter keeps 4 KiB.
const ERROR_BYTES: usize = 2048;

/// How long standard error may stay open after a failure, held by a child of the command.
const STDERR_GRACE: Duration = Duration::from_secs(1);

pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
}

impl Program {
    /// The program of `command`, if it has one, of which `at_once` will run together.
    pub fn find(command: &[OsString], at_once: usize) -> Outcome<Option<Self>> {
        let Some((name, arguments)) = command.split_first() else { return Ok(None) };
        if which::which(name).is_err() {
            let why = format_args!("the command {name:?} does not exist or is not executable");
            return Err(Failure::new(ErrorKind::InvalidConfig, why));
        }
        system::allow_children(at_once);
        Ok(Some(Self { name: name.clone(), arguments: arguments.to_vec() }))
    }

    /// Runs it for an event. What it prints goes to standard error, as standard output is JSON lines.
    pub async fn run(&self, event: &Inbound) -> Result<(), HandlerError> {
        self.converse(event, io::stderr().into(), 0).await.map(drop)
    }

    /// Runs it for a request. Output past `max_size` ends it, and is returned for the app to refuse.
    pub async fn output(&self, request: &Inbound, max_size: usize) -> Result<Bytes, HandlerError> {
        self.converse(request, Stdio::piped(), max_size).await
    }

    async fn converse(
        &self,
        message: &Inbound,
        stdout: Stdio,
        max_size: usize,
    ) -> Result<Bytes, HandlerError> {
        let mut running = self
            .spawn(message, stdout)
            .map_err(|cause| format!("cannot run {:?}: {cause}", self.name))?;
        let (stdin, stderr) = (running.0.stdin.take(), running.0.stderr.take());
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A command need not read its input.
                let _ = stdin.write_all(message.envelope().body()).await;
            }
            pending().await
        };
        let mut last_words = Vec::new();
        let status = {
            let mut complaints = pin!(maybe_done(keep_end(stderr, &mut last_words)));
            let (output, status) = tokio::select! {
                ended = running.finish(max_size) => ended?,
                (never, ()) = join(feed, &mut complaints) => never,
            };
            let Some(status) = status.filter(|status| !status.success()) else {
                return Ok(output.into());
            };
            let _ = timeout(STDERR_GRACE, complaints).await;
            status
        };
        let text = String::from_utf8_lossy(&last_words);
        Err(match text[text.ceil_char_boundary(text.len().saturating_sub(ERROR_BYTES))..].trim() {
            "" => format!("the command ended with {status}").into(),
            end => end.into(),
        })
    }

    fn spawn(&self, message: &Inbound, stdout: Stdio) -> io::Result<Running> {
        let envelope = message.envelope();
        let mut command = Command::new(&self.name);
        command
            .args(&self.arguments)
            .env("POSTROAD_ID", envelope.id.to_string())
            .env("POSTROAD_SUBJECT", envelope.subject.as_str())
            .env("POSTROAD_KEY", &*String::from_utf8_lossy(envelope.key.as_deref().unwrap_or(b"")))
            .env("POSTROAD_ATTEMPT", message.attempt().to_string())
            .stdin(Stdio::piped())
            .stdout(stdout)
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        // In a group of its own, it can be killed with its children, and Ctrl-C lets it drain.
        #[cfg(unix)]
        command.process_group(0);
        command.spawn().map(Running)
    }
}

/// A command that is killed, with its children, if it is dropped before its end.
struct Running(Child);

impl Running {
    /// The output, and the status unless the output was too large to wait for it.
    async fn finish(&mut self, max_size: usize) -> io::Result<(Vec<u8>, Option<ExitStatus>)> {
        let mut output = Vec::new();
        if let Some(stdout) = &mut self.0.stdout {
            stdout.take(max_size as u64 + 1).read_to_end(&mut output).await?;
        }
        let status = if output.len() > max_size { None } else { Some(self.0.wait().await?) };
        Ok((output, status))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A child has an id only until it is reaped, so this id cannot belong to another process.
        if let Some(id) = self.0.id() {
            system::kill_group(id);
        }
    }
}

async fn keep_end(stderr: Option<ChildStderr>, end: &mut Vec<u8>) {
    let Some(mut stderr) = stderr else { return };
    loop {
        end.drain(..end.len().saturating_sub(2 * ERROR_BYTES));
        end.reserve(2 * ERROR_BYTES);
        if stderr.read_buf(end).await.unwrap_or(0) == 0 {
            return;
        }
    }
}

#[cfg(unix)]
mod system {
    use nix::{
        sys::{
            resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit},
            signal::{Signal, killpg},
        },
        unistd::Pid,
    };

    pub fn kill_group(id: u32) {
        let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
    }

    /// A child takes four descriptors, so the usual limit of 1,024 is too low for 256 of them.
    pub fn allow_children(at_once: usize) {
        if let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) {
            let needed = (at_once as nix::libc::rlim_t).saturating_mul(4).saturating_add(256);
            let _ = setrlimit(RLIMIT_NOFILE, needed.min(hard).max(soft), hard);
        }
    }
}

#[cfg(not(unix))]
mod system {
    pub fn kill_group(_: u32) {}

    pub fn allow_children(_: usize) {}
}
