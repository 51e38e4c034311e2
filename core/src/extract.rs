//! What a handler can take as arguments.

use std::{
    ops::Deref,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    Client, FromPayload, HandlerError, Headers, Inbound, MessageId, Subject, engine::RouteKind,
};

/// A handler's argument, made from the message and the router's state `S`.
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `{Self}` as an argument",
    label = "takes `{Self}`",
    note = "take the payload as `Json<T>` (where `T` derives `Deserialize`) or as `Bytes`",
    note = "take the router's state as `State<T>`, and give it with `.with_state(…)`"
)]
pub trait FromMessage<S>: Sized {
    /// Makes the argument. An error counts as the handler's own.
    fn from_message(
        message: &Inbound,
        state: &S,
    ) -> impl Future<Output = Result<Self, HandlerError>> + Send;
}

#[diagnostic::do_not_recommend]
impl<S: Sync, T: FromPayload> FromMessage<S> for T {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        T::from_payload(message.envelope().body()).map_err(HandlerError::invalid_payload)
    }
}

#[diagnostic::do_not_recommend]
impl<S: Sync> FromMessage<S> for Client {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        Ok(message.client().clone())
    }
}

#[diagnostic::do_not_recommend]
impl<S: Sync> FromMessage<S> for Headers {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        Ok(message.envelope().headers.clone())
    }
}

/// Tuples are for batches, in which each event is one item.
macro_rules! tuple_extractor {
    ($($part:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<S: Sync, $($part: FromMessage<S> + Send),*> FromMessage<S> for ($($part,)*) {
            async fn from_message(message: &Inbound, state: &S) -> Result<Self, HandlerError> {
                Ok(($($part::from_message(message, state).await?,)*))
            }
        }
    };
}

tuple_extractor!(A B);
tuple_extractor!(A B C);
tuple_extractor!(A B C D);

/// A clone of the router's state, or of a part of it: see [`FromRef`].
#[derive(Clone, Copy, Debug)]
pub struct State<T>(pub T);

/// Takes a part out of the state `S`, so that handlers can ask for that part alone.
pub trait FromRef<S> {
    /// Clones the part.
    fn from_ref(state: &S) -> Self;
}

impl<S: Clone> FromRef<S> for S {
    fn from_ref(state: &S) -> Self {
        state.clone()
    }
}

#[diagnostic::do_not_recommend]
impl<S: Sync, T: FromRef<S>> FromMessage<S> for State<T> {
    async fn from_message(_: &Inbound, state: &S) -> Result<Self, HandlerError> {
        Ok(Self(T::from_ref(state)))
    }
}

impl<T> Deref for State<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A value that a layer attached with [`Inbound::insert_extension`].
#[derive(Clone, Copy, Debug)]
pub struct Extension<T>(pub T);

#[diagnostic::do_not_recommend]
impl<S: Sync, T: Clone + 'static> FromMessage<S> for Extension<T> {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        let missing = || format!("no layer attached a `{}`", std::any::type_name::<T>());
        Ok(Self(message.extension::<T>().ok_or_else(missing)?.clone()))
    }
}

/// What is known about the message being handled.
#[derive(Clone, Debug)]
pub struct Context(Inbound);

#[diagnostic::do_not_recommend]
impl<S: Sync> FromMessage<S> for Context {
    async fn from_message(message: &Inbound, _: &S) -> Result<Self, HandlerError> {
        Ok(Self(message.clone()))
    }
}

impl Context {
    /// The full subject that the message was sent under.
    pub fn subject(&self) -> &Subject {
        &self.0.envelope().subject
    }

    /// The message's id, the same on every delivery: the thing to deduplicate by.
    pub fn id(&self) -> &MessageId {
        &self.0.envelope().id
    }

    /// The service that sent it; empty if a foreign producer did.
    pub fn source(&self) -> &str {
        &self.0.envelope().source
    }

    /// When it was sent, by the sender's clock.
    pub fn timestamp(&self) -> SystemTime {
        let since_epoch = Duration::from_millis(self.0.envelope().timestamp);
        SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// 1 at first, and one more after each failure. Takeovers do not count.
    pub fn attempt(&self) -> u32 {
        self.0.attempt()
    }

    /// The event's key, if it has one that is text.
    pub fn key(&self) -> Option<&str> {
        str::from_utf8(self.key_bytes()?).ok()
    }

    /// The event's key, whatever its bytes.
    pub fn key_bytes(&self) -> Option<&Bytes> {
        self.0.envelope().key.as_ref()
    }

    /// The sender's headers.
    pub fn headers(&self) -> &Headers {
        &self.0.envelope().headers
    }

    /// Whether the payload is null, and not merely empty.
    pub fn is_tombstone(&self) -> bool {
        self.0.envelope().payload.is_none()
    }

    /// The name of the running handler.
    pub fn handler(&self) -> &str {
        &self.0.route().name
    }

    /// For a request, the id that its reply is matched by.
    pub fn correlation_id(&self) -> Option<&MessageId> {
        (self.0.route().kind == RouteKind::Request).then(|| self.id())
    }

    /// For a request, when its caller gives up.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.envelope().deadline
    }
}
