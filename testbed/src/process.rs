use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};

use crate::wait::{LIMIT, wait_until};
use crate::watcher::Watcher;

/// A child process whose output is collected. It is killed when dropped, and when the test process ends.
#[derive(Debug)]
pub struct Process {
    name: String,
    fatal_signal: Signal,
    life: Mutex<Life>,
    output: Arc<Output>,
}

#[derive(Debug)]
struct Life {
    child: Child,
    /// Dismissed as soon as the child is reaped, since its id may then go to another process.
    watcher: Option<Watcher>,
}

impl Life {
    fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("poll a child process")?;
        self.watcher = None;
        Some(status)
    }
}

impl Process {
    /// Starts `command` with nothing on its standard input.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stdin(command).0
    }

    /// Starts `command`, and also returns the pipe to its standard input.
    pub fn spawn_with_stdin(command: &mut Command) -> (Self, ChildStdin) {
        Self::spawn_killed_by(command, Signal::SIGKILL)
    }

    pub(crate) fn spawn_killed_by(
        command: &mut Command,
        fatal_signal: Signal,
    ) -> (Self, ChildStdin) {
        let name = command.get_program().display().to_string();
        // Signals go to the whole group, and so reach the child's own children.
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let script = format!("kill -{} -$1; kill -CONT -$1", fatal_signal as i32);
        let watcher = Some(Watcher::new(&script, child.id().to_string()));

        let output = Arc::new(Output::default());
        output.collect(Stream::Stdout, child.stdout.take().expect("a pipe"));
        output.collect(Stream::Stderr, child.stderr.take().expect("a pipe"));
        let stdin = child.stdin.take().expect("a pipe");
        (Self { name, fatal_signal, life: Mutex::new(Life { child, watcher }), output }, stdin)
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.life.lock().child.id()
    }

    /// Sends `signal`, unless the process has ended.
    pub fn signal(&self, signal: Signal) {
        let mut life = self.life.lock();
        if life.status().is_none() {
            // This fails only if the process ended just now.
            let _ = killpg(Pid::from_raw(life.child.id().cast_signed()), signal);
        }
    }

    /// Sends SIGKILL and waits for the process to end.
    pub fn kill(&self) {
        self.end_with(self.fatal_signal);
    }

    /// Sends SIGTERM, without waiting.
    pub fn terminate(&self) {
        self.signal(Signal::SIGTERM);
    }

    /// Sends SIGSTOP, and on Linux waits until it has taken effect.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        // The signal goes to one thread, and the others work on until that one gets a core.
        wait_until("a process to stand still", || {
            self.status().is_some() || self.fact("State:").is_none_or(|state| state == "T")
        });
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub(crate) fn end_with(&self, signal: Signal) {
        self.signal(signal);
        self.thaw();
        self.wait();
    }

    /// How the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.life.lock().status()
    }

    /// Waits, for at most [`LIMIT`], until the process has ended and all its output is collected.
    pub fn wait(&self) -> ExitStatus {
        let deadline = Instant::now() + LIMIT;
        self.output.wait_for(deadline, |_| false);
        loop {
            if let Some(status) = self.status() {
                return status;
            }
            assert!(
                Instant::now() < deadline,
                "{} did not end within {LIMIT:?}:\n{}",
                self.name,
                self.output()
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns the first line of either stream that contains `text`, waiting at most [`LIMIT`] for it.
    pub fn wait_for_line(&self, text: &str) -> String {
        self.wait_for_line_within(text, LIMIT)
    }

    /// [`wait_for_line`](Self::wait_for_line) with another limit.
    pub(crate) fn wait_for_line_within(&self, text: &str, limit: Duration) -> String {
        self.output.wait_for(Instant::now() + limit, |line| line.contains(text)).unwrap_or_else(
            || {
                panic!(
                    "{} ended, or ran for {limit:?}, without printing {text:?}:\n{}",
                    self.name,
                    self.output()
                )
            },
        )
    }

    /// The lines of standard output so far.
    pub fn stdout(&self) -> String {
        self.output.text(&[Stream::Stdout])
    }

    /// The lines of standard error so far.
    pub fn stderr(&self) -> String {
        self.output.text(&[Stream::Stderr])
    }

    /// The lines of both streams so far.
    pub fn output(&self) -> String {
        self.output.text(&[Stream::Stdout, Stream::Stderr])
    }

    /// The running process's resident memory. Linux only.
    pub fn resident_bytes(&self) -> u64 {
        self.memory("VmRSS:")
    }

    /// The most resident memory that the running process has had. Linux only.
    pub fn peak_resident_bytes(&self) -> u64 {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> u64 {
        let kibibytes = self.fact(field).and_then(|text| text.parse::<u64>().ok());
        kibibytes.unwrap_or_else(|| panic!("{} is not running:\n{}", self.name, self.output()))
            * 1024
    }

    /// The first word of a field of Linux's status page for the process.
    fn fact(&self, field: &str) -> Option<String> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        value.split_whitespace().next().map(Into::into)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.fatal_signal);
        self.thaw();
        let _ = self.life.get_mut().child.wait();
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Default)]
struct Output {
    collected: Mutex<Collected>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Collected {
    lines: Vec<(Stream, String)>,
    open_streams: usize,
}

impl Output {
    fn collect(self: &Arc<Self>, stream: Stream, pipe: impl Read + Send + 'static) {
        self.collected.lock().open_streams += 1;
        let output = Arc::clone(self);
        std::thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                output
                    .collected
                    .lock()
                    .lines
                    .push((stream, String::from_utf8_lossy(&line).into_owned()));
                output.changed.notify_all();
            }
            output.collected.lock().open_streams -= 1;
            output.changed.notify_all();
        });
    }

    /// The first `wanted` line, or `None` once both streams have closed or `deadline` has passed.
    fn wait_for(&self, deadline: Instant, wanted: impl Fn(&str) -> bool) -> Option<String> {
        let mut collected = self.collected.lock();
        let mut searched = 0;
        loop {
            if let Some((_, line)) =
                collected.lines[searched..].iter().find(|(_, line)| wanted(line))
            {
                return Some(line.clone());
            }
            if collected.open_streams == 0 || Instant::now() >= deadline {
                return None;
            }
            searched = collected.lines.len();
            self.changed.wait_until(&mut collected, deadline);
        }
    }

    fn text(&self, streams: &[Stream]) -> String {
        let collected = self.collected.lock();
        let lines = collected.lines.iter().filter(|(stream, _)| streams.contains(stream));
        lines.flat_map(|(_, line)| [line, "\n"]).collect()
    }
}
