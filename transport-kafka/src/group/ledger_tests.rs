//! Properties of the ledger and its bookmark.
