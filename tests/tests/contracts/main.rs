//! Typed contracts, AsyncAPI documents and batch handlers.

#[macro_use]
mod broker;

mod asyncapi;
mod batch_timing;
mod batches;
mod shop;
mod typed;
