//! What a message is made of, and the errors that travel with it.

mod codec;
mod envelope;
mod error;
mod handler_error;
mod headers;
mod id;
mod pattern;
mod subject;

pub use codec::{FromPayload, IntoPayload, IntoReply, Json};
pub use envelope::Envelope;
pub(crate) use envelope::check_size;
pub use error::{Error, ErrorKind, Result};
pub use handler_error::HandlerError;
pub use headers::Headers;
pub use id::MessageId;
pub use pattern::{Pattern, PatternSet};
pub use subject::{Subject, check_name, join};
