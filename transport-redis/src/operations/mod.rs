//! The parts from which each transport makes its operations for people.

mod backlog;
pub(crate) mod dead_letters;
mod reads;
pub(crate) mod remove;
pub(crate) mod status;
pub(crate) mod tail;

pub(crate) use backlog::BacklogCounter;
pub(crate) use reads::scan;
