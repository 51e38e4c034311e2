//! Tests that span Postroad's crates, and the fault harness.

pub mod faults;

mod manual;
