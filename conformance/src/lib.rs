//! The behaviour suite that every Postroad transport passes.
