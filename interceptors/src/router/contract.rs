//! Routing by type: the handler's payload says where it listens.

use postroad_core::{Event, Json, Request, Subject, engine::RouteKind};

use super::{Endpoint, Handler, Router, absolute, signature::for_each_arity};

impl<S: Clone + Send + Sync + 'static> Router<S> {
    /// Handles the [`Event`] that the handler takes as its last argument, in `Json`.
    pub fn on<T, A, O>(self, handler: impl Handler<T, S, Signature = (A, O)>) -> Self
    where
        A: Payload<Value: Event>,
    {
        self.add_contract(Contract::event::<A::Value>(), handler.into_endpoint())
    }

    /// Answers the [`Request`] that the handler takes as its last argument, in `Json`.
    pub fn answer<T, A, O>(self, handler: impl Handler<T, S, Signature = (A, O)>) -> Self
    where
        A: Payload<Value: Request>,
        O: Replies<<A::Value as Request>::Reply>,
    {
        self.add_contract(Contract::request::<A::Value>(), handler.into_endpoint())
    }

    fn add_contract(self, contract: Contract, mut endpoint: Endpoint<S>) -> Self {
        let (kind, name) = (contract.kind, absolute(&contract.subject));
        endpoint.contract = Some(contract);
        self.add(kind, name, endpoint)
    }
}

/// An [`Event`] or a [`Request`] with its type erased.
#[derive(Clone)]
pub(super) struct Contract {
    pub kind: RouteKind,
    pub subject: Subject,
    #[cfg(feature = "asyncapi")]
    pub payload: postroad_core::Schema,
    #[cfg(feature = "asyncapi")]
    pub reply: postroad_core::Schema,
}

impl Contract {
    pub fn event<E: Event>() -> Self {
        Self {
            kind: RouteKind::Event,
            subject: E::SUBJECT,
            #[cfg(feature = "asyncapi")]
            payload: E::SCHEMA,
            #[cfg(feature = "asyncapi")]
            reply: postroad_core::Schema::UNKNOWN,
        }
    }

    pub fn request<R: Request>() -> Self {
        Self {
            kind: RouteKind::Request,
            subject: R::SUBJECT,
            #[cfg(feature = "asyncapi")]
            payload: R::SCHEMA,
            #[cfg(feature = "asyncapi")]
            reply: R::REPLY_SCHEMA,
        }
    }
}

/// Arguments that end in a JSON payload.
#[diagnostic::on_unimplemented(
    message = "the handler's last argument does not name a contract",
    label = "its arguments are `{Self}`",
    note = "take the event or request last, as in `Json(order): Json<OrderCreated>` or `_: Json<Ping>`"
)]
pub trait Payload {
    /// What the payload decodes to.
    type Value;
}

#[diagnostic::do_not_recommend]
impl<T> Payload for Json<T> {
    type Value = T;
}

macro_rules! payload {
    ($($argument:ident)*; $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($argument,)* $last: Payload> Payload for ($($argument,)* $last,) {
            type Value = $last::Value;
        }
    };
}

for_each_arity!(payload);

/// What a handler returns to reply with an `R`.
#[diagnostic::on_unimplemented(
    message = "the request's reply is `{R}`, but the handler returns `{Self}`",
    label = "replies with another type",
    note = "return `Json<{R}>` or `Result<Json<{R}>, HandlerError>`, or change the contract's `Reply`"
)]
pub trait Replies<R> {}

#[diagnostic::do_not_recommend]
impl<R> Replies<R> for Json<R> {}

#[diagnostic::do_not_recommend]
impl Replies<()> for () {}

#[diagnostic::do_not_recommend]
impl<R, T: Replies<R>, E> Replies<R> for Result<T, E> {}
