//! Today's code handles all that the release stored. `samples/README.md` says what that is.

mod kafka;
mod outbox;
mod redis;
mod sample;
mod upgrade;
