//! Measurements with real processes and default settings. They print figures, and assert none.

mod recovery;
mod scale;

pub use recovery::recovery;
pub use scale::{Case, scale};
