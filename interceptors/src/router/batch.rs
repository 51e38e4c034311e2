//! Async functions as handlers of many events at once.

use std::{sync::Arc, time::Duration};

use postroad_core::{
    Client, FromMessage, HandlerError, Inbound, State,
    engine::{BatchLimits, BatchOutcome, batched},
};

use super::{
    Endpoint,
    signature::{Arguments, Async, Function, SplitLast, for_each_arity},
};

/// By default a handler has slots for this many batches, so that one gathers while others run.
const BATCHES_AT_ONCE: usize = 4;

/// Makes an event handler of a function that takes up to `size` events at once. An event waits at
/// most `wait` for others.
///
/// The function's last argument is a `Vec` of what each event gives, such as `Json<T>` or
/// `(Context, Json<T>)`. Before it may come `State` and `Client`. It returns one result for all, or
/// a `Vec` with a result for each.
///
/// A batch that fails as a whole runs again in halves, so that only the events at fault lose an
/// attempt. The handler timeout applies to each call, and concurrency counts events.
pub fn batch<F, A, E, O, S>(function: F, size: usize, wait: Duration) -> Endpoint<S, ((E,), O)>
where
    F: Function<A, Returns: Async<Value = O> + Send>,
    A: SplitLast<Front: Shared + Arguments<S> + Send, Last: Events<Item = E>>,
    E: FromMessage<S> + Send,
    O: BatchResult,
    S: Clone + Send + Sync + 'static,
{
    let mut endpoint = Endpoint::new::<F>(move |state: &S| {
        let (function, state) = (function.clone(), Arc::new(state.clone()));
        batched(move |messages| {
            let (function, state) = (function.clone(), Arc::clone(&state));
            Box::pin(async move { run(function, &*state, &messages).await })
        })
    });
    endpoint.settings.batch = Some(BatchLimits { size, wait });
    endpoint.settings.concurrency = Some(size.saturating_mul(BATCHES_AT_ONCE));
    endpoint.with_signature()
}

/// Calls `function` with the events that decode.
async fn run<F, A, E, S>(function: F, state: &S, messages: &[Inbound]) -> BatchOutcome
where
    F: Function<A, Returns: Async<Value: BatchResult>>,
    A: SplitLast<Front: Arguments<S>, Last: Events<Item = E>>,
    E: FromMessage<S>,
{
    let mut items = Vec::with_capacity(messages.len());
    let mut results = Vec::with_capacity(messages.len());
    for message in messages {
        results.push(E::from_message(message, state).await.map(|item| items.push(item)));
    }
    let given = items.len();
    if given == 0 {
        return Ok(results);
    }
    let first = &messages[0];
    let running = function.call_with(A::join(A::Front::extract(first, state).await?, items.into()));
    if let Some(own) = running.await.into_results()? {
        if own.len() != given {
            let returned = own.len();
            return Err(format!("the handler gave {returned} results for {given} events").into());
        }
        let decoded = results.iter_mut().filter(|result| result.is_ok());
        decoded.zip(own).for_each(|(result, own)| *result = own);
    }
    Ok(results)
}

/// The last argument of a batch handler.
#[diagnostic::on_unimplemented(
    message = "a batch handler takes its events last, in a `Vec`",
    label = "its last argument is `{Self}`",
    note = "write `events: Vec<Json<T>>`, or `Vec<(Context, Json<T>)>` to have each event's context"
)]
pub trait Events: From<Vec<Self::Item>> {
    /// What each event gives.
    type Item;
}

#[diagnostic::do_not_recommend]
impl<T> Events for Vec<T> {
    type Item = T;
}

/// Arguments that are the same for every event.
#[diagnostic::on_unimplemented(
    message = "only `State` and `Client` may come before a batch's events",
    label = "takes `{Self}` first",
    note = "move what belongs to one event into the `Vec`, as in `events: Vec<(Context, Json<T>)>`"
)]
pub trait Shared {}

macro_rules! shared {
    ($($argument:ident)*; $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($argument: Shared),*> Shared for ($($argument,)*) {}
    };
}

for_each_arity!(shared);

#[diagnostic::do_not_recommend]
impl<T> Shared for State<T> {}

#[diagnostic::do_not_recommend]
impl Shared for Client {}

type Results = Vec<Result<(), HandlerError>>;

/// What a batch handler returns.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot return `{Self}`",
    note = "return `()` for all events or `Vec<Result<(), HandlerError>>` for each, or a `Result` of either"
)]
pub trait BatchResult {
    /// Each event's result, or `None` if all are done.
    fn into_results(self) -> Result<Option<Results>, HandlerError>;
}

#[diagnostic::do_not_recommend]
impl BatchResult for () {
    fn into_results(self) -> Result<Option<Results>, HandlerError> {
        Ok(None)
    }
}

#[diagnostic::do_not_recommend]
impl<E: Into<HandlerError>> BatchResult for Vec<Result<(), E>> {
    fn into_results(self) -> Result<Option<Results>, HandlerError> {
        Ok(Some(self.into_iter().map(|result| result.map_err(Into::into)).collect()))
    }
}

#[diagnostic::do_not_recommend]
impl<T: BatchResult, E: Into<HandlerError>> BatchResult for Result<T, E> {
    fn into_results(self) -> Result<Option<Results>, HandlerError> {
        self.map_err(Into::into)?.into_results()
    }
}
