//! The real binary, as separate processes, on real servers.
#![cfg(unix)]

mod bad_input;
mod calls;
mod dead_letters;
mod emit;
mod every_command;
mod listen;
mod outbox;
mod sandbox;
