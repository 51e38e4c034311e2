//! The workloads of Postroad's comparison: what is sent, what a handler does and what is timed.
//!
//! A contender is a process. It gets one [`Job`] as JSON in its first argument, runs it once and
//! prints one [`Outcome`]. It supplies only the framework's part, as a [`Contender`].

mod job;
mod order;
mod run;
mod tally;
mod usage;

pub use job::{Job, Server, Settings, Step, Workload, job};
pub use order::Order;
pub use run::{Contender, Outcome, Role, run, spawn_vital};
pub use tally::{handle, handle_all, handle_reply};

/// Any failure: it ends the run.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error ends the run.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Ends the process with `error`.
pub fn fail(error: impl std::fmt::Display) -> ! {
    eprintln!("{error}");
    std::process::exit(1)
}
