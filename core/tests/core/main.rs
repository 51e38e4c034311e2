//! Core against a scripted transport. Random cases are seeded, and a failure names its seed.

mod any_order;
mod engine;
mod formats;
mod header_format;
mod messages;
mod ordered;
mod patterns;
mod script;
mod urls;
