//! Postroad's own format, which `docs/kafka-format.md` describes.

mod format;
mod operations;

pub(crate) use format::{NativeFormat, event_record};
pub(crate) use operations::NativeOperations;
