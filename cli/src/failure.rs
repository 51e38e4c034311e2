//! How a command ends badly, and the exit status for it.

use std::{fmt::Display, io, process::ExitCode};

use postroad::{Error, ErrorKind};

use crate::text::terminal;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Failed(Error),
    Misuse(String),
    /// The reader of standard output has closed it, as `head` does. That is not an error.
    PipeClosed,
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self::Failed(Error::new(kind, message))
    }

    pub fn io(what: impl Display, cause: &io::Error) -> Self {
        Self::new(ErrorKind::Unavailable, format_args!("{what}: {cause}"))
    }

    /// Adds how far the work had got.
    pub fn after(self, progress: impl Display) -> Self {
        match self {
            Self::Failed(error) => {
                Self::new(error.kind(), format_args!("{}; {progress}", error.message()))
            }
            other => other,
        }
    }

    pub fn report(self) -> ExitCode {
        let (message, status) = match self {
            // `Debug` has a handler's extensions too.
            Self::Failed(error) => (format!("{error:?}"), 1),
            Self::Misuse(message) => (message, 2),
            Self::PipeClosed => return ExitCode::SUCCESS,
        };
        terminal::note(format_args!("error: {message}"));
        ExitCode::from(status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
