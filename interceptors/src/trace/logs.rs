//! The span that puts a message's id on its handler's logs.

use bytes::Bytes;
use postroad_core::{BoxError, Inbound, Stack};
use tower::{Layer, Service};
use tracing::{Instrument, Span, level_filters::LevelFilter};

/// A span with the fields that name one attempt, and any others given.
///
/// Its level is `ERROR` so that it is on wherever any log is. The first check also keeps `tracing`
/// from passing it to the `log` crate as an error, in a program that has no subscriber.
macro_rules! attempt_span {
    ($target:literal, $name:literal, $message:expr $(, $($more:tt)*)?) => {
        if $crate::trace::logs::has_subscriber() {
            tracing::error_span!(
                target: $target,
                $name,
                id = $message.envelope().id.to_string(),
                subject = $message.envelope().subject.as_str(),
                handler = $message.route().name.as_str(),
                attempt = $message.attempt(),
                $($($more)*)?
            )
        } else {
            tracing::Span::none()
        }
    };
}
#[cfg(feature = "otel")]
pub(super) use attempt_span;

pub(super) fn has_subscriber() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

pub(super) fn message_span(message: &Inbound) -> Span {
    attempt_span!("postroad::message", "message", message)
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
            Box::pin(span.in_scope(|| inner.run(message)).instrument(span))
        })
    }
}
