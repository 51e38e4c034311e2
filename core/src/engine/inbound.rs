//! One attempt of one handler at one message.

use std::{any::Any, future::poll_fn, sync::Arc, task::Poll};

use tower::BoxError;

use super::{Route, attempt::report_handler_reached, route::BoundRoute};
use crate::{Client, Envelope, HandlerError, Message};

/// A message on its way through the inbound layers to one handler.
#[derive(Clone, Debug)]
pub struct Inbound {
    envelope: Arc<Envelope>,
    route: Arc<BoundRoute>,
    attempt: u32,
    may_have_run: bool,
    extensions: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Inbound {
    pub(super) fn new(
        envelope: Arc<Envelope>,
        route: Arc<BoundRoute>,
        attempt: u32,
        may_have_run: bool,
    ) -> Self {
        Self { envelope, route, attempt, may_have_run, extensions: Vec::new() }
    }

    /// The message.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// The message, to change for this attempt alone.
    pub fn envelope_mut(&mut self) -> &mut Envelope {
        Arc::make_mut(&mut self.envelope)
    }

    /// The handler that it is going to.
    pub fn route(&self) -> &Route {
        &self.route.route
    }

    /// 1 at first, and one more after each failure.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// See [`Context::is_redelivery`](crate::Context::is_redelivery).
    pub fn is_redelivery(&self) -> bool {
        self.may_have_run || self.attempt > 1
    }

    /// Awaited by the service under all layers, before it calls the handler. It starts the handler's
    /// timeout, and never returns if the layers have held the message back for too long to start.
    pub fn start_handler(&self) -> impl Future<Output = ()> + Send + use<> {
        poll_fn(|_| if report_handler_reached() { Poll::Ready(()) } else { Poll::Pending })
    }

    /// The app's client.
    pub fn client(&self) -> &Client {
        &self.route.client
    }

    /// Attaches a value for later layers and for the [`Extension`](crate::Extension) extractor.
    pub fn insert_extension<T: Send + Sync + 'static>(&mut self, value: T) {
        self.extensions.push(Arc::new(value));
    }

    /// The latest value of this type that a layer attached.
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.extensions.iter().rev().find_map(|value| value.downcast_ref())
    }

    pub(super) fn bound_route(&self) -> &Arc<BoundRoute> {
        &self.route
    }
}

impl Message for Inbound {
    type Error = HandlerError;

    fn box_error(error: HandlerError) -> BoxError {
        error.into_boxed()
    }

    fn unbox_error(error: BoxError) -> HandlerError {
        error.into()
    }
}
