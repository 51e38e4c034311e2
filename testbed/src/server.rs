use std::process::Command;

use nix::sys::signal::Signal;
use parking_lot::{Mutex, MutexGuard};

use crate::Process;
use crate::wait::LIMIT;

/// A server process that can be started again.
#[derive(Debug)]
pub(crate) struct Server {
    recipe: Mutex<Recipe>,
    process: Mutex<Process>,
}

#[derive(Debug)]
struct Recipe {
    command: Command,
    ready_line: &'static str,
    fatal_signal: Signal,
}

impl Recipe {
    fn launch(&mut self) -> Process {
        let (process, _stdin) = Process::spawn_killed_by(&mut self.command, self.fatal_signal);
        // A JVM on a loaded machine is slower to start than anything a test waits for.
        process.wait_for_line_within(self.ready_line, 3 * LIMIT);
        process
    }
}

impl Server {
    /// Returns once the server has logged `ready_line`.
    pub(crate) fn start(command: Command, ready_line: &'static str) -> Self {
        Self::start_killed_by(command, ready_line, Signal::SIGKILL)
    }

    pub(crate) fn start_killed_by(
        command: Command,
        ready_line: &'static str,
        fatal_signal: Signal,
    ) -> Self {
        let mut recipe = Recipe { command, ready_line, fatal_signal };
        let process = recipe.launch();
        Self { recipe: Mutex::new(recipe), process: Mutex::new(process) }
    }

    pub(crate) fn process(&self) -> MutexGuard<'_, Process> {
        self.process.lock()
    }

    pub(crate) fn restart(&self) {
        let mut process = self.process();
        process.kill();
        *process = self.recipe.lock().launch();
    }
}

/// The fault controls of a single-process server, for a type that has `fn server(&self) -> &Server`.
macro_rules! fault_controls {
    () => {
        /// Kills the server with SIGKILL. Its port stays reserved.
        pub fn kill(&self) {
            self.server().process().kill();
        }

        /// Shuts the server down in good order, and waits for that. Its port stays reserved.
        pub fn stop(&self) {
            self.server().process().end_with($crate::Signal::SIGTERM);
        }

        /// Kills the server if it is running, and starts it again on the same port and files.
        pub fn restart(&self) {
            self.server().restart();
        }

        /// Suspends the server: its connections stay open, and nothing answers.
        pub fn freeze(&self) {
            self.server().process().freeze();
        }

        /// Resumes a frozen server.
        pub fn thaw(&self) {
            self.server().process().thaw();
        }

        /// The server's process id.
        pub fn pid(&self) -> u32 {
            self.server().process().pid()
        }

        /// What the server has logged since it last started.
        pub fn log(&self) -> String {
            self.server().process().output()
        }
    };
}
