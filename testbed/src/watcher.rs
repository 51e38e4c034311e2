use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Runs a clean-up script if this process ends without dropping the watcher: it was killed, or kept it in a static.
#[derive(Debug)]
pub(crate) struct Watcher(Child);

impl Watcher {
    /// `script` is shell code, and sees `argument` as `$1`.
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        // `read` fails when the kernel closes our end of the pipe. A process group of its own keeps the
        // shell clear of the Ctrl-C or timeout that ends us.
        let shell = Command::new("sh")
            .args(["-c", &format!("read dismissed || {{ {script}; }}"), "postroad-testbed-watcher"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Self(shell.expect("start sh"))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(pipe) = &mut self.0.stdin {
            let _ = pipe.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}
