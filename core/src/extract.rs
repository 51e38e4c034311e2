//! What a handler can take as arguments.

use std::ops::Deref;

use crate::{Client, FromPayload, HandlerError, Headers, Inbound};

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
