//! What the command shows, and where.

pub mod json;
mod output;
mod table;
pub mod terminal;

use std::time::{Duration, SystemTime};

pub use output::Output;
pub use table::Table;

/// `1 event`, `2 events`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A time in RFC 3339, in UTC.
pub fn timestamp(unix_millis: u64) -> String {
    /// The format ends with the year 9999, and a sender's clock may say anything.
    const LATEST: u64 = 253_402_300_799_999;
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis.min(LATEST));
    humantime::format_rfc3339_millis(time).to_string()
}

/// A duration to the second, such as `2m 5s`.
pub fn age(age: Duration) -> String {
    humantime::format_duration(Duration::from_secs(age.as_secs())).to_string()
}
