//! Emitting events and making calls.

mod builders;
mod contract;
mod ordered;
mod outlet;
mod targets;

use std::{fmt, sync::Arc};

use futures::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use smol_str::SmolStr;

pub use builders::{Call, Calling, Emit, Emitting, Staged};
pub use ordered::PartialEmit;
pub use outlet::{Outbound, OutboundKind, Outlet};

use crate::{
    Envelope, Error, ErrorKind, FromPayload, IntoPayload, Json, MessageId, Result, Subject, join,
};
use builders::Draft;

/// The name of a transport that was given none.
pub const DEFAULT_TRANSPORT: &str = "default";

/// Emits events and makes calls. It is cheap to clone.
#[derive(Clone)]
pub struct Client {
    outlets: Arc<[Outlet]>,
    transport: SmolStr,
    prefix: SmolStr,
    target: Option<SmolStr>,
}

impl Client {
    /// A client that puts `prefix` before every subject, after any prefix that this one has.
    #[must_use]
    pub fn scoped(&self, prefix: impl AsRef<str>) -> Self {
        Self { prefix: SmolStr::new(join(&self.prefix, prefix.as_ref())), ..self.clone() }
    }

    /// A client whose messages are for `service` alone. An event to `*` is for every subscriber.
    #[must_use]
    pub fn to(&self, service: impl AsRef<str>) -> Self {
        Self { target: Some(SmolStr::new(service)), ..self.clone() }
    }

    /// A client that sends through the transport of this name.
    #[must_use]
    pub fn transport(&self, name: impl AsRef<str>) -> Self {
        Self { transport: SmolStr::new(name), ..self.clone() }
    }

    /// An event. Await it to send it; `Ok` means that the broker has it.
    pub fn emit(&self, subject: impl AsRef<str>, payload: impl IntoPayload) -> Emit {
        Emit::new(self.draft(subject.as_ref(), payload))
    }

    /// A call whose reply is JSON. Await it to make it.
    pub fn send<R: DeserializeOwned>(
        &self,
        subject: impl AsRef<str>,
        payload: impl IntoPayload,
    ) -> Call<R> {
        let decode = |reply: &_| Json::from_payload(reply).map(|Json(value)| value);
        Call::new(self.draft_call(subject.as_ref(), payload), decode)
    }

    /// A call whose reply is raw `Bytes` or in another codec.
    pub fn send_as<R: FromPayload>(
        &self,
        subject: impl AsRef<str>,
        payload: impl IntoPayload,
    ) -> Call<R> {
        Call::new(self.draft_call(subject.as_ref(), payload), R::from_payload)
    }

    /// Emits events in order, with no round trip for each, and gives their ids.
    pub async fn emit_all(
        &self,
        events: impl IntoIterator<Item = Emit>,
    ) -> Result<Vec<MessageId>, PartialEmit> {
        PartialEmit::collect(self.emit_stream(stream::iter(events))).await
    }

    /// Emits a stream of events in order, and yields the result of each in that order.
    ///
    /// After a failure it takes no more events, and ends with the results of those in flight.
    pub fn emit_stream<S: Stream<Item = Emit>>(
        &self,
        events: S,
    ) -> impl Stream<Item = Result<MessageId>> + Unpin + use<S> {
        ordered::InOrder::new(Box::pin(events)).fuse()
    }

    fn draft_call(&self, subject: &str, payload: impl IntoPayload) -> Result<Draft> {
        if subject == "*" || self.target.as_deref() == Some("*") {
            let why = "a call has one responder, so it cannot go to `*`";
            return Err(Error::new(ErrorKind::InvalidTarget, why));
        }
        self.draft(subject, payload)
    }

    fn draft(&self, subject: &str, payload: impl IntoPayload) -> Result<Draft> {
        let outlet = Outlet::of(self)?;
        let subject = Subject::new(&join(&self.prefix, subject))?;
        let target = self.target.clone().filter(|service| service != "*");
        if let Some(service) = &target {
            outlet
                .transport()
                .check_service_name(service)
                .map_err(|error| Error::new(ErrorKind::InvalidTarget, error.message()))?;
        }
        let payload = payload.into_payload().map_err(|cause| {
            let why = format_args!("the payload for {subject} does not encode: {cause}");
            Error::new(ErrorKind::InvalidPayload, why)
        })?;
        let source = outlet.identity().service.clone();
        let mut envelope = Box::new(Envelope::new(subject, source, payload));
        envelope.target = target;
        Ok(Draft { outlet: outlet.clone(), envelope })
    }
}

// These belong to `Outlet`, which only this crate exports, so that a service's `Client` offers no way
// to close a transport or to pass by its layers.
impl Outlet {
    /// A client that sends through `outlets`. An app makes its own: see `App::client`.
    pub fn client(outlets: impl IntoIterator<Item = Self>) -> Client {
        Client {
            outlets: outlets.into_iter().collect(),
            transport: SmolStr::new_inline(DEFAULT_TRANSPORT),
            prefix: SmolStr::default(),
            target: None,
        }
    }

    /// The outlet that `client` sends through.
    pub fn of(client: &Client) -> Result<&Self> {
        let Client { outlets, transport, .. } = client;
        if outlets.is_empty() {
            let fix = "the app has no transport: add one with `.transport(…)`";
            return Err(Error::new(ErrorKind::NoTransport, fix));
        }
        outlets.iter().find(|outlet| outlet.name() == transport).ok_or_else(|| {
            let known: Vec<_> = outlets.iter().map(Self::name).collect();
            Error::new(
                ErrorKind::TransportNotFound,
                format_args!("no transport is named {transport:?}: use one of {known:?}"),
            )
        })
    }

    /// Every outlet of the app that `client` belongs to.
    pub fn all_of(client: &Client) -> &[Self] {
        &client.outlets
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("transport", &self.transport)
            .field("prefix", &self.prefix)
            .field("target", &self.target)
            .finish()
    }
}
