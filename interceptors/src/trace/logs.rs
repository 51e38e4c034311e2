//! The span that puts a message's id on its handler's logs.

use std::future::poll_fn;

use bytes::Bytes;
use futures::{FutureExt, future::lazy};
use postroad_core::{BoxError, Inbound, Message, Stack};
use tower::{Layer, Service};
use tracing::{Span, level_filters::LevelFilter};

/// With no subscriber, `tracing` would pass a span on to the `log` crate as an error.
pub(super) fn has_subscriber() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

/// Its level is `ERROR` so that it is on wherever any log is. It has the id alone, since a log
/// layer formats each field for every message, whether or not the handler logs.
pub(super) fn message_span(message: &Inbound) -> Span {
    if !has_subscriber() {
        return Span::none();
    }
    tracing::error_span!(target: "postroad::message", "message", id = ?message.envelope().id)
}

/// Passes `message` down the stack at the first poll, so that a span is entered once for both.
pub(super) fn run_lazily<M: Message>(
    stack: &Stack<M>,
    message: M,
) -> impl Future<Output = Result<Bytes, M::Error>> + Send + Unpin + use<M> {
    let stack = stack.clone();
    lazy(move |_| stack.run(message)).flatten()
}

/// An inbound layer that runs each attempt in a `tracing` span with the target `postroad::message`,
/// so that a handler's logs carry the message's id. With no subscriber it adds nothing to a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageSpans;

impl<S> Layer<S> for MessageSpans
where
    S: Service<Inbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Inbound>;

    fn layer(&self, inner: S) -> Stack<Inbound> {
        let inner = Stack::new(inner);
        Stack::from_fn(move |message: Inbound| {
            let span = message_span(&message);
            if span.is_disabled() {
                return inner.run(message);
            }
            let mut running = run_lazily(&inner, message);
            Box::pin(poll_fn(move |task| span.in_scope(|| running.poll_unpin(task))))
        })
    }
}
