//! The builders of one event and of one call.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::future::{self, BoxFuture};
use smol_str::SmolStr;
use tower::BoxError;

use super::{Outbound, OutboundKind, Outlet, outlet::EnqueuedSender};
use crate::{
    Envelope, Error, ErrorKind, Headers, MessageId, Result, settings::after, transport::Reply,
};

#[derive(Debug)]
pub(super) struct Draft {
    pub outlet: Outlet,
    /// The envelope is boxed, since it is moved at each builder call and each layer.
    pub envelope: Box<Envelope>,
}

/// The methods that events and calls share.
macro_rules! envelope_methods {
    () => {
        /// Sets a header.
        pub fn header(self, name: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
            self.edit(|envelope| envelope.headers.insert(name, value))
        }

        /// Adds all of `headers`, as when passing a message on.
        pub fn headers(self, headers: &Headers) -> Self {
            self.edit(|envelope| {
                for (name, value) in headers.iter() {
                    envelope.headers.append(name, value);
                }
            })
        }

        fn edit(mut self, change: impl FnOnce(&mut Envelope)) -> Self {
            if let Ok(draft) = &mut self.draft {
                change(&mut draft.envelope);
            }
            self
        }
    };
}

/// An event that is sent when awaited, and then gives its id.
#[derive(Debug)]
#[must_use = "an event is sent only when it is awaited"]
pub struct Emit {
    draft: Result<Draft>,
    has_chosen_id: bool,
}

impl Emit {
    pub(super) fn new(draft: Result<Draft>) -> Self {
        Self { draft, has_chosen_id: false }
    }

    envelope_methods!();

    /// Events with one key and one first segment are handled one at a time, in order.
    pub fn key(self, key: impl fmt::Display) -> Self {
        self.key_bytes(key.to_string())
    }

    /// Sets a key that is not text.
    pub fn key_bytes(self, key: impl Into<Bytes>) -> Self {
        self.edit(|envelope| envelope.key = Some(key.into()))
    }

    /// Uses this id and not a fresh one, as when passing an event on or sending it again.
    pub fn id(self, id: MessageId) -> Self {
        Self { has_chosen_id: true, ..self.edit(|envelope| envelope.id = id) }
    }

    /// Sends a null payload, which deletes the key from a compacted Kafka topic.
    pub fn tombstone(self) -> Self {
        self.edit(|envelope| envelope.payload = None)
    }

    pub(super) fn size(&self) -> usize {
        self.draft.as_ref().map_or(0, |draft| draft.envelope.size())
    }

    pub(super) fn start(self, enqueued: Option<EnqueuedSender>) -> Emitting {
        match self.draft {
            Ok(Draft { outlet, envelope }) => {
                let id = envelope.id.clone();
                let mut event = Outbound::new(OutboundKind::Event, envelope, enqueued);
                event.has_chosen_id = self.has_chosen_id;
                Emitting { id, confirmation: outlet.run(event) }
            }
            Err(error) => Emitting {
                id: uuid::Uuid::nil().into(),
                confirmation: Box::pin(future::err(error)),
            },
        }
    }
}

/// An event that is ready to be stored. An outbox sends it later with [`Outlet::emit`].
#[derive(Clone, Debug)]
pub struct Staged {
    /// The name of the transport that it is for.
    pub transport: SmolStr,
    /// The event.
    pub envelope: Envelope,
}

impl Staged {
    /// Checks the event and takes it through the outbound layers, but not to the broker.
    pub async fn new(emit: Emit) -> Result<Self> {
        let Draft { outlet, envelope } = emit.draft?;
        let (enqueued, mut enqueued_receiver) = EnqueuedSender::new();
        outlet.run(Outbound::new(OutboundKind::Staged, envelope, Some(enqueued))).await?;
        match enqueued_receiver.try_recv() {
            Ok(Some(envelope)) => Ok(Self { transport: outlet.name().into(), envelope }),
            _ => Err(Error::new(ErrorKind::PublishFailed, "an outbound layer dropped the event")),
        }
    }
}

/// The future of an [`Emit`].
pub struct Emitting {
    id: MessageId,
    confirmation: BoxFuture<'static, Reply>,
}

impl IntoFuture for Emit {
    type Output = Result<MessageId>;
    type IntoFuture = Emitting;

    fn into_future(self) -> Emitting {
        self.start(None)
    }
}

impl Future for Emitting {
    type Output = Result<MessageId>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // A confirmation is empty, unless the broker has given the event an id of its own.
        let confirmation = ready!(self.confirmation.as_mut().poll(cx))?;
        let given = str::from_utf8(&confirmation).ok().filter(|id| !id.is_empty());
        Poll::Ready(Ok(given.map_or_else(|| self.id.clone(), MessageId::from)))
    }
}

type Decode<R> = fn(&Bytes) -> Result<R, BoxError>;

/// A call that is made when awaited, and then gives its reply as an `R`.
#[derive(Debug)]
#[must_use = "a call is made only when it is awaited"]
pub struct Call<R> {
    draft: Result<Draft>,
    timeout: Option<Duration>,
    decode: Decode<R>,
}

impl<R> Call<R> {
    pub(super) fn new(draft: Result<Draft>, decode: Decode<R>) -> Self {
        Self { draft, timeout: None, decode }
    }

    envelope_methods!();

    /// How long to wait for the reply, in place of the app's call timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

/// The future of a [`Call`].
pub struct Calling<R> {
    reply: BoxFuture<'static, Reply>,
    decode: Decode<R>,
}

impl<R> IntoFuture for Call<R> {
    type Output = Result<R>;
    type IntoFuture = Calling<R>;

    fn into_future(self) -> Calling<R> {
        let reply = match self.draft {
            Ok(Draft { outlet, mut envelope }) => {
                let timeout = self.timeout.unwrap_or(outlet.identity().settings.call_timeout);
                envelope.deadline = Some(after(timeout));
                outlet.run(Outbound::new(OutboundKind::Request, envelope, None))
            }
            Err(error) => Box::pin(future::err(error)),
        };
        Calling { reply, decode: self.decode }
    }
}

impl<R> Future for Calling<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let reply = ready!(self.reply.as_mut().poll(cx))?;
        Poll::Ready((self.decode)(&reply).map_err(|cause| {
            let expected = std::any::type_name::<R>();
            let why = format_args!("the reply does not decode as `{expected}`: {cause}");
            Error::new(ErrorKind::InvalidPayload, why)
        }))
    }
}
