//! One attempt of one handler at one message.

use std::{any::Any, sync::Arc};

use tower::BoxError;

use super::{Route, route::BoundRoute};
use crate::{Client, Envelope, HandlerError, Message};

/// A message on its way through the inbound layers to one handler.
#[derive(Clone, Debug)]
pub struct Inbound {
    envelope: Arc<Envelope>,
    route: Arc<BoundRoute>,
    attempt: u32,
    extensions: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Inbound {
    pub(super) fn new(envelope: Arc<Envelope>, route: Arc<BoundRoute>, attempt: u32) -> Self {
        Self { envelope, route, attempt, extensions: Vec::new() }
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

    pub(super) fn timeout(&self) -> std::time::Duration {
        let timeout = self.route.timeout;
        self.route().settings.batch.map_or(timeout, |batch| batch.longest_run(timeout))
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
