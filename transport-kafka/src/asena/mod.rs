//! Joining a fleet of Asena services, in its format.

mod format;
mod operations;

pub(crate) use format::AsenaFormat;
pub(crate) use operations::AsenaOperations;
