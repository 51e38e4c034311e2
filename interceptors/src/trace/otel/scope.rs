//! Running the rest of a stack inside a span, and marking how it ended.

use std::{
    fmt::Display,
    future::poll_fn,
    task::{Poll, ready},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use opentelemetry::{
    Context, KeyValue,
    trace::{Status, TraceContextExt},
};
use postroad_core::{Message, Stack};
use tracing::Span;

use crate::trace::logs::run_lazily;

/// What is current while a message is in flight.
pub(super) struct Scope {
    pub context: Context,
    pub log_span: Span,
    pub ending: Ending,
}

/// What is left to do for the span in a scope's context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// It does not record, or is done with.
    Nothing,
    /// It belongs to the log span, and ends with that.
    Mark,
    /// It stands alone, so the scope must also end it.
    MarkAndEnd,
}

impl Scope {
    /// `code` gives an error's `error.type`.
    pub fn run<M: Message<Error: Display>>(
        mut self,
        stack: &Stack<M>,
        message: M,
        code: fn(&M::Error) -> &str,
    ) -> BoxFuture<'static, Result<Bytes, M::Error>> {
        let mut running = run_lazily(stack, message);
        Box::pin(poll_fn(move |task| {
            let _attached = self.context.clone().attach();
            let result = ready!(self.log_span.in_scope(|| running.poll_unpin(task)));
            self.end(result.as_ref().err().map(|error| (code(error), error as &dyn Display)));
            Poll::Ready(result)
        }))
    }

    fn end(&mut self, failure: Option<(&str, &dyn Display)>) {
        let ending = std::mem::replace(&mut self.ending, Ending::Nothing);
        if ending == Ending::Nothing {
            return;
        }
        let span = self.context.span();
        if let Some((code, error)) = failure {
            let text = error.to_string();
            span.set_attribute(KeyValue::new("error.type", code.to_owned()));
            span.add_event("exception", vec![KeyValue::new("exception.message", text.clone())]);
            span.set_status(Status::error(text));
        }
        if ending == Ending::MarkAndEnd {
            span.end();
        }
    }
}

// The engine's timeouts and its catching of panics lie above every layer, which sees only a drop.
impl Drop for Scope {
    fn drop(&mut self) {
        self.end(Some(("INTERRUPTED", &"it timed out, panicked or was cancelled")));
    }
}
