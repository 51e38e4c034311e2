//! A layer from an async function.

use std::sync::Arc;

use bytes::Bytes;
use postroad_core::{BoxError, Message, Stack};
use tower::{Layer, Service};

/// The rest of the stack, as a [`from_fn`] layer sees it. Call [`run`](Stack::run) to go on.
pub type Next<M> = Stack<M>;

/// Makes a layer from a function of an `Inbound` or `Outbound` message and the [`Next`] step.
///
/// ```
/// use postroad_core::{Bytes, HandlerError, Inbound};
/// use postroad_interceptors::{Next, Router, from_fn};
///
/// async fn require_tenant(message: Inbound, next: Next<Inbound>) -> Result<Bytes, HandlerError> {
///     if message.envelope().headers.get("tenant").is_none() {
///         return Err(HandlerError::new("FORBIDDEN", "no tenant").permanent());
///     }
///     next.run(message).await
/// }
///
/// let router: Router = Router::new().layer(from_fn(require_tenant));
/// ```
pub fn from_fn<M, F, R>(function: F) -> FromFn<M>
where
    M: Message,
    F: Fn(M, Next<M>) -> R + Send + Sync + 'static,
    R: Future<Output = Result<Bytes, M::Error>> + Send + 'static,
{
    let function = Arc::new(function);
    FromFn(Arc::new(move |next| {
        let function = Arc::clone(&function);
        Stack::from_fn(move |message| Box::pin(function(message, next.clone())))
    }))
}

/// The layer that [`from_fn`] makes.
pub struct FromFn<M: Message>(Arc<dyn Fn(Stack<M>) -> Stack<M> + Send + Sync>);

impl<M: Message> Clone for FromFn<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M: Message, S> Layer<S> for FromFn<M>
where
    S: Service<M, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<M>;

    fn layer(&self, inner: S) -> Stack<M> {
        (self.0)(Stack::new(inner))
    }
}
