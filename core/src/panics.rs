//! Keeping the panics of user code away from the engine.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Runs `work`, and gives its result or the message of its panic.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(message_of)
}

/// The message that a panic was raised with.
pub(crate) fn message_of(panic: Box<dyn Any + Send>) -> String {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or_else(|| panic.downcast_ref().copied()).unwrap_or("no message");
    let message = message.to_owned();
    // A panic can carry any value, even one that panics again when it is dropped.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(panic))) {
        std::mem::forget(second);
    }
    message
}

/// Holds a value of the user's, and catches the panic of its `Drop`.
#[derive(Debug)]
pub(crate) struct SafeDrop<T>(pub Option<T>);

impl<T> Drop for SafeDrop<T> {
    fn drop(&mut self) {
        if let Err(panic) = catch(|| drop(self.0.take())) {
            tracing::error!(panic, "a handler's value panicked as it was dropped");
        }
    }
}
