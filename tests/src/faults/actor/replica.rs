//! The handlers of the two services.

use std::time::Duration;

use postroad::{
    Attempts, Backoff, Client, Context, Handler, HandlerError, Json, Router, State, outbox::Inbox,
};
use tokio::time::{Instant, sleep};

use super::{Act, Job, Part, QUOTE, Role, Version};
use crate::faults::{
    history::{End, Fact, Recorder, Tag},
    stage::gate,
};

/// With the default ten, an event that always fails would hold its key for five minutes.
const ATTEMPTS: u32 = 3;
/// The default would go on waiting long after the database is back.
const DATABASE_BACKOFF: Backoff = Backoff::fixed(Duration::from_millis(50));

pub(super) fn routes(part: &Part) -> Router {
    let version = part.script.setup.version;
    if part.script.role == Role::Shipping {
        return handlers("*", version).with_state(part.clone());
    }
    let mut routes = handlers("order.*", version).request(QUOTE, quote);
    if let Some(outbox) = &part.outbox {
        let book = outbox.once("book", book).concurrency(4).attempts(Attempts::Unlimited);
        routes = routes.event("transfer.made", book.backoff(DATABASE_BACKOFF));
        if version.handles_reversals {
            routes = routes.event("transfer.reversed", on_event.attempts(ATTEMPTS));
        }
    }
    routes.with_state(part.clone())
}

/// The handlers that this version has on one pattern.
fn handlers(pattern: &str, version: Version) -> Router<Part> {
    let mut routes = Router::new();
    for place in 0..version.handlers {
        // A function would have a name, whatever the version.
        let work = |part, context, client, job| on_event(part, context, client, job);
        routes = if place != version.worker {
            routes.event(pattern, async || {})
        } else if version.is_named {
            routes.event(pattern, work.named("work").attempts(ATTEMPTS))
        } else {
            routes.event(pattern, work.attempts(ATTEMPTS))
        };
    }
    routes
}

/// A handler's run, whose end is recorded even if it is cancelled.
struct Run<'a> {
    recorder: &'a Recorder,
    tag: Tag,
    end: End,
}

impl<'a> Run<'a> {
    fn start(recorder: &'a Recorder, tag: Tag, context: &Context) -> Self {
        recorder.record(Fact::Started(tag, context.attempt()));
        Self { recorder, tag, end: End::Cancelled }
    }

    fn end(mut self, end: End) -> Result<(), HandlerError> {
        self.end = end;
        if end == End::Handled { Ok(()) } else { Err(HandlerError::new("PLANNED", "as asked")) }
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.recorder.record(Fact::Ended(self.tag, self.end));
    }
}

async fn on_event(
    State(mut part): State<Part>,
    context: Context,
    client: Client,
    Json(Job { tag, act }): Json<Job>,
) -> Result<(), HandlerError> {
    let run = Run::start(&part.recorder, tag, &context);
    match act {
        Act::FailOnce if context.attempt() == 1 => return run.end(End::Failed),
        Act::FailAlways if context.attempt() < ATTEMPTS => return run.end(End::Failed),
        Act::FailAlways => return run.end(End::GaveUp),
        Act::Refuse => return run.end(End::GaveUp).map_err(HandlerError::permanent),
        Act::Abort => std::process::abort(),
        Act::Succeed | Act::FailOnce => {}
        Act::Sleep(millis) => sleep(Duration::from_millis(millis)).await,
        Act::AwaitGate => {
            while !gate(&part.script.directory, part.script.id).exists() {
                sleep(Duration::from_millis(20)).await;
            }
        }
        Act::EmitWhileDraining => {
            part.is_stopping.wait_for(|&is_stopping| is_stopping).await?;
            sleep(Duration::from_secs(1)).await;
            Job { tag: tag.after(1), act: Act::Succeed }.emit(&client).await?;
        }
    }
    run.end(End::Handled)
}

/// Fails after its write, if at all, so that the inbox has something to roll back.
async fn book(
    State(part): State<Part>,
    context: Context,
    mut inbox: Inbox,
    Json(Job { tag, act }): Json<Job>,
) -> Result<(), HandlerError> {
    let run = Run::start(&part.recorder, tag, &context);
    let insert = sqlx::query("INSERT INTO effects (tag) VALUES ($1)").bind(tag.0.cast_signed());
    let is_written = insert.execute(&mut *inbox).await.is_ok();
    let is_to_fail = act == Act::FailOnce && context.attempt() == 1;
    run.end(if is_written && !is_to_fail { End::Handled } else { End::Failed })
}

/// Names the call in its reply or its error. Some answers overtake others.
async fn quote(State(part): State<Part>, Json(tag): Json<Tag>) -> Result<Json<Tag>, HandlerError> {
    part.recorder.record(Fact::Served(tag));
    match tag.place() % 10 {
        3 => sleep(Duration::from_millis(30)).await,
        7 => return Err(HandlerError::new("NO_QUOTE", "as asked").extension("tag", tag.0)),
        _ => {}
    }
    Ok(Json(tag))
}

/// A process that the machine does not run can cancel nothing, as if it had been sent SIGSTOP.
pub(super) async fn report_stalls(recorder: Recorder) {
    const TICK: Duration = Duration::from_millis(20);
    loop {
        let before = Instant::now();
        sleep(TICK).await;
        if before.elapsed() > 4 * TICK {
            recorder.record(Fact::Stalled(before.elapsed().as_millis() as u64));
        }
    }
}
