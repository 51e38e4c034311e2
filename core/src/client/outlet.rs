//! The way out: a named transport under its outbound layers.

use std::{
    fmt,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tower::BoxError;

use super::targets::Targets;
use crate::{
    Counter, Envelope, Error, ErrorKind, Message, Result, Stack, Subject,
    engine::TimeoutPause,
    settings::after,
    transport::{DynTransport, Identity, Reply},
};

/// A message on its way through the outbound layers.
#[derive(Clone, Debug)]
pub struct Outbound {
    kind: OutboundKind,
    envelope: Box<Envelope>,
    enqueued: Option<EnqueuedSender>,
    pub(super) has_chosen_id: bool,
    /// Stops the timeout of the handler that sends it, until it or a clone has passed the layers.
    pause: Weak<Mutex<Option<TimeoutPause>>>,
}

/// What will happen to an [`Outbound`] message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutboundKind {
    /// It is emitted.
    Event,
    /// It is sent, and its reply is awaited.
    Request,
    /// It is an event for an outbox, and does not reach the broker now.
    Staged,
}

impl Outbound {
    pub(super) fn new(
        kind: OutboundKind,
        envelope: Box<Envelope>,
        enqueued: Option<EnqueuedSender>,
    ) -> Self {
        Self { kind, envelope, enqueued, has_chosen_id: false, pause: Weak::new() }
    }

    /// What will happen to the message.
    pub fn kind(&self) -> OutboundKind {
        self.kind
    }

    /// The message.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// The message, to change.
    pub fn envelope_mut(&mut self) -> &mut Envelope {
        &mut self.envelope
    }
}

impl Message for Outbound {
    type Error = Error;

    fn box_error(error: Error) -> BoxError {
        error.into()
    }

    fn unbox_error(error: BoxError) -> Error {
        error
            .downcast()
            .map_or_else(|other| Error::new(ErrorKind::PublishFailed, other), |own| *own)
    }
}

/// Tells the sender that its event has passed the layers and is in the transport's queue. A staged
/// event goes to no transport, and is handed back through this instead.
#[derive(Clone, Debug)]
pub(super) struct EnqueuedSender(Arc<Mutex<Option<oneshot::Sender<Option<Envelope>>>>>);

pub(super) type EnqueuedReceiver = oneshot::Receiver<Option<Envelope>>;

impl EnqueuedSender {
    pub fn new() -> (Self, EnqueuedReceiver) {
        let (sender, enqueued_receiver) = oneshot::channel();
        (Self(Arc::new(Mutex::new(Some(sender)))), enqueued_receiver)
    }

    fn send(enqueued: Option<Self>, staged: Option<Envelope>) {
        if let Some(sender) = enqueued.and_then(|enqueued| enqueued.0.lock().take()) {
            let _ = sender.send(staged);
        }
    }
}

/// A named transport under its outbound layers. It is cheap to clone.
#[derive(Clone)]
pub struct Outlet(Arc<OutletInner>);

struct OutletInner {
    name: String,
    bottom: Arc<TransportService>,
    stack: Stack<Outbound>,
}

/// The service under all outbound layers, which hands messages to the transport.
struct TransportService {
    transport: DynTransport,
    identity: Identity,
    closed: AtomicBool,
    watcher: OnceLock<OutcomeWatcher>,
    targets: Targets,
}

type OutcomeWatcher = Box<dyn Fn(Option<&Error>) + Send + Sync>;

impl Outlet {
    /// An outlet over `transport`. `layers` wraps the service that writes to it.
    pub fn new(
        name: impl Into<String>,
        transport: DynTransport,
        identity: Identity,
        layers: impl FnOnce(Stack<Outbound>) -> Stack<Outbound>,
    ) -> Self {
        let bottom = Arc::new(TransportService {
            transport,
            identity,
            closed: false.into(),
            watcher: OnceLock::new(),
            targets: Targets::default(),
        });
        let shared = Arc::clone(&bottom);
        let mut bare = Stack::from_fn(move |message: Outbound| {
            let bottom = Arc::clone(&shared);
            let Outbound { kind, envelope, enqueued, has_chosen_id, pause } = message;
            // A buffer calls this on a task of its own, so the pause ends only in the future.
            let end_pause = move || drop(pause.upgrade().map(|pause| pause.lock().take()));
            match kind {
                OutboundKind::Event => Box::pin(async move {
                    end_pause();
                    bottom.emit(envelope, enqueued, has_chosen_id).await
                }),
                OutboundKind::Request => Box::pin(async move {
                    end_pause();
                    bottom.call(envelope).await
                }),
                OutboundKind::Staged => Box::pin(async move {
                    end_pause();
                    bottom.stage(*envelope, enqueued)
                }),
            }
        });
        bare.may_hold = false;
        Self(Arc::new(OutletInner { name: name.into(), bottom, stack: layers(bare) }))
    }

    /// The name that routers and clients choose it by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The transport.
    pub fn transport(&self) -> &DynTransport {
        &self.0.bottom.transport
    }

    /// Who the transport works for.
    pub fn identity(&self) -> &Identity {
        &self.0.bottom.identity
    }

    /// Tells `watcher` how the transport answered each emit and call that came through the layers:
    /// with its error, or with `None`. Unlike a layer it adds no future to a message.
    ///
    /// An outlet has one watcher, the first that it is given.
    pub fn watch_outcomes(&self, watcher: impl Fn(Option<&Error>) + Send + Sync + 'static) {
        let _ = self.0.bottom.watcher.set(Box::new(watcher));
    }

    /// Emits an event as it is, past the layers and uncounted. Events keep the order of their
    /// first polls.
    pub async fn emit(&self, event: Envelope) -> Result<()> {
        self.0.bottom.check_message(&event)?;
        let target = event.target.clone();
        self.transport().emit(event).await?;
        self.0.bottom.check_target(target);
        Ok(())
    }

    /// Refuses later messages with `SHUTDOWN`, and destroys the transport.
    pub async fn close(&self) -> Result<()> {
        self.0.bottom.closed.store(true, Relaxed);
        self.0.bottom.targets.stop();
        self.transport().destroy().await
    }

    pub(super) fn run(&self, mut message: Outbound) -> BoxFuture<'static, Reply> {
        if !self.0.stack.may_hold {
            return self.0.stack.run(message);
        }
        let pause = Arc::default();
        message.pause = Arc::downgrade(&pause);
        let (bottom, subject) = (Arc::clone(&self.0.bottom), message.envelope.subject.clone());
        let deadline = message.envelope.deadline;
        let reply = self.0.stack.run(message);
        Box::pin(async move {
            *pause.lock() = Some(TimeoutPause::begin());
            let Some(deadline) = deadline else { return reply.await };
            // A layer may hold a call back, so the whole stack needs a timeout too. It ends just after
            // the timeout under the layers, so that they see that one first.
            let reply = timeout_at(deadline + Duration::from_millis(1), reply).await;
            reply.unwrap_or_else(|_| Err(bottom.timed_out(&subject)))
        })
    }
}

impl TransportService {
    fn check_message(&self, envelope: &Envelope) -> Result<()> {
        if self.closed.load(Relaxed) {
            return Err(Error::new(ErrorKind::Shutdown, "the app has stopped"));
        }
        envelope.check(self.identity.settings.max_message_size)
    }

    fn report(&self, error: Option<&Error>) {
        if let Some(watcher) = self.watcher.get() {
            watcher(error);
        }
    }

    fn check_target(&self, target: Option<SmolStr>) {
        if let Some(target) = target {
            self.targets.check(target, &self.transport, &self.identity);
        }
    }

    fn timed_out(&self, subject: &Subject) -> Error {
        self.identity.counters.add(Counter::CallTimeouts, 1);
        Error::new(ErrorKind::Timeout, format_args!("no reply to {subject} came in time"))
    }

    fn stage(&self, event: Envelope, enqueued: Option<EnqueuedSender>) -> Reply {
        event.check(self.identity.settings.max_message_size)?;
        EnqueuedSender::send(enqueued, Some(event));
        Ok(Bytes::new())
    }

    async fn emit(
        &self,
        event: Box<Envelope>,
        enqueued: Option<EnqueuedSender>,
        has_chosen_id: bool,
    ) -> Reply {
        self.check_message(&event)?;
        let target = event.target.clone();
        let mut write = match self.transport.broker_ids() {
            Some(ids) if !has_chosen_id => {
                ids.emit_unnamed(*event).map_ok(|id| id.to_string().into()).right_future()
            }
            _ => self.transport.emit(*event).map_ok(|()| Bytes::new()).left_future(),
        };
        // A transport queues an event at the first poll, which fixes its place in the order.
        let first_poll = futures::poll!(&mut write);
        EnqueuedSender::send(enqueued, None);
        let written = match first_poll {
            Poll::Ready(written) => written,
            Poll::Pending => write.await,
        };
        let counter = if written.is_ok() { Counter::Emitted } else { Counter::EmitFailures };
        self.identity.counters.add(counter, 1);
        self.report(written.as_ref().err());
        if written.is_ok() {
            self.check_target(target);
        }
        written
    }

    async fn call(&self, mut request: Box<Envelope>) -> Reply {
        self.check_message(&request)?;
        let Identity { counters, settings, .. } = &self.identity;
        let deadline = *request.deadline.get_or_insert_with(|| after(settings.call_timeout));
        let subject = request.subject.clone();
        counters.add(Counter::Calls, 1);
        let timer = counters.call_durations().map(|durations| (durations, Instant::now()));
        let reply = timeout_at(deadline, self.transport.send(*request)).await;
        if let Some((durations, started)) = timer {
            durations.observe(started.elapsed().as_secs_f64());
        }
        let Ok(reply) = reply else { return Err(self.timed_out(&subject)) };
        counters
            .add(if reply.is_ok() { Counter::CallsSucceeded } else { Counter::CallFailures }, 1);
        self.report(reply.as_ref().err());
        reply
    }
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outlet").field(&self.name()).finish()
    }
}
