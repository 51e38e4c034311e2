//! A list of layers of any types.

use std::sync::Arc;

use bytes::Bytes;
use postroad_core::{BoxError, Message, Stack};
use tower::{Layer, Service};

/// Any `tower::Layer` whose service takes `M` and passes the response on.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer for `{M}` messages",
    note = "make one with `from_fn(|message: {M}, next: Next<{M}>| async move {{ next.run(message).await }})`"
)]
pub trait MessageLayer<M: Message>: Send + Sync + 'static {
    /// Puts the layer on top of `inner`.
    fn wrap(&self, inner: Stack<M>) -> Stack<M>;
}

impl<M: Message, L> MessageLayer<M> for L
where
    L: Layer<Stack<M>> + Send + Sync + 'static,
    L::Service: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    fn wrap(&self, inner: Stack<M>) -> Stack<M> {
        Stack::new(self.layer(inner))
    }
}

/// Layers in the order of tower's `ServiceBuilder`: the first added sees a message first.
pub struct Layers<M: Message>(Vec<Arc<dyn MessageLayer<M>>>);

impl<M: Message> Layers<M> {
    /// Adds a layer under those already there.
    pub fn push(&mut self, layer: impl MessageLayer<M>) {
        self.0.push(Arc::new(layer));
    }

    /// Puts every layer on top of `inner`.
    pub fn wrap(&self, inner: Stack<M>) -> Stack<M> {
        self.0.iter().rev().fold(inner, |inner, layer| layer.wrap(inner))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `outer` above those already there.
    pub(crate) fn enclose(&mut self, outer: &Self) {
        self.0.splice(0..0, outer.0.iter().cloned());
    }
}

impl<M: Message> Default for Layers<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M: Message> Clone for Layers<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
