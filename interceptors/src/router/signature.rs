//! The parts of a handler's signature.
//!
//! Each rule is a trait of its own, so that the compiler names the one that a function breaks.

use postroad_core::{FromMessage, HandlerError, Inbound};

/// Calls `$rule!` for one to eight arguments, with a `;` before the last.
macro_rules! for_each_arity {
    ($rule:ident) => {
        $rule!(; A1);
        $rule!(A1; A2);
        $rule!(A1 A2; A3);
        $rule!(A1 A2 A3; A4);
        $rule!(A1 A2 A3 A4; A5);
        $rule!(A1 A2 A3 A4 A5; A6);
        $rule!(A1 A2 A3 A4 A5 A6; A7);
        $rule!(A1 A2 A3 A4 A5 A6 A7; A8);
    };
}

pub(super) use for_each_arity;

/// A function of the tuple of arguments `A`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    label = "not an `async fn` of up to eight arguments",
    note = "pass the function itself, as in `create` and not `create()`",
    note = "a closure may be called many times, so clone what it captures before moving that into `async`"
)]
pub trait Function<A>: Clone + Send + Sync + 'static {
    /// What it returns.
    type Returns;

    /// Calls it.
    fn call_with(self, arguments: A) -> Self::Returns;
}

/// What an `async fn` returns.
#[diagnostic::on_unimplemented(
    message = "a handler must be async, but this one returns `{Self}` at once",
    label = "not async",
    note = "write `async fn`, or for a closure `|…| async move {{ … }}`"
)]
pub trait Async: Future<Output = Self::Value> {
    /// What it gives when awaited.
    type Value;
}

#[diagnostic::do_not_recommend]
impl<F: Future> Async for F {
    type Value = F::Output;
}

/// A tuple of extractors.
pub trait Arguments<S>: Sized {
    /// Makes each in turn.
    fn extract(
        message: &Inbound,
        state: &S,
    ) -> impl Future<Output = Result<Self, HandlerError>> + Send;
}

macro_rules! function {
    ($($argument:ident)*; $last:ident) => {
        function!($($argument)* $last);
    };
    ($($argument:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<F, R, $($argument),*> Function<($($argument,)*)> for F
        where
            F: FnOnce($($argument),*) -> R + Clone + Send + Sync + 'static,
        {
            type Returns = R;

            #[allow(non_snake_case)]
            fn call_with(self, ($($argument,)*): ($($argument,)*)) -> R {
                self($($argument),*)
            }
        }

        impl<S: Sync, $($argument: FromMessage<S> + Send),*> Arguments<S> for ($($argument,)*) {
            async fn extract(_message: &Inbound, _state: &S) -> Result<Self, HandlerError> {
                Ok(($($argument::from_message(_message, _state).await?,)*))
            }
        }
    };
}

function!();
for_each_arity!(function);

/// A tuple of arguments, as its last and those before it.
#[diagnostic::on_unimplemented(message = "this handler needs an argument for its payload")]
pub trait SplitLast {
    /// A tuple of all but the last.
    type Front;
    /// The last.
    type Last;

    /// Puts them together.
    fn join(front: Self::Front, last: Self::Last) -> Self;
}

macro_rules! split_last {
    ($($argument:ident)*; $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($argument,)* $last> SplitLast for ($($argument,)* $last,) {
            type Front = ($($argument,)*);
            type Last = $last;

            #[allow(non_snake_case)]
            fn join(($($argument,)*): Self::Front, last: $last) -> Self {
                ($($argument,)* last,)
            }
        }
    };
}

for_each_arity!(split_last);
