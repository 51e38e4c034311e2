//! Finding and running the programs that servers are made of.

use std::io::Write;
use std::path::{self, PathBuf};
use std::process::Command;

use crate::Process;

/// Finds `program`, or panics, naming the Debian package that has it.
pub(crate) fn find(program: &str, package: &str) -> PathBuf {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    // Debian puts some servers where an ordinary user's PATH does not reach.
    find_in(std::env::split_paths(&search_path).chain(["/usr/sbin".into()]), program).unwrap_or_else(|| {
        panic!("{program} is missing: install {package} (its name on Debian), or run scripts/install-deps")
    })
}

pub(crate) fn find_in(
    directories: impl Iterator<Item = PathBuf>,
    program: &str,
) -> Option<PathBuf> {
    directories
        .filter_map(|directory| path::absolute(directory.join(program)).ok())
        .find(|path| path.is_file())
}

/// Runs a command that must succeed, and returns its standard output without the final line end.
pub(crate) fn run(command: &mut Command) -> String {
    run_with_input(command, b"")
}

pub(crate) fn run_with_input(command: &mut Command, input: &[u8]) -> String {
    let (process, mut stdin) = Process::spawn_with_stdin(command);
    // If the command ends without reading, its status and output say why.
    let _ = stdin.write_all(input);
    drop(stdin);
    let status = process.wait();
    assert!(status.success(), "{command:?} failed ({status}):\n{}", process.output());
    process.stdout().trim_end_matches(['\r', '\n']).to_owned()
}
