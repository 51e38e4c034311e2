//! Tests that span Postroad's crates, and the fault harness.

mod manual;
