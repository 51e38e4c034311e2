//! The circuit breaker: senders fail at once while the broker takes no writes.

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use postroad_core::{
    BoxError, Counter, Counters, Error, ErrorKind, Outbound, OutboundKind, Result, Stack,
    transport::{DynTransport, Identity, Supervisor},
};
use serde::Serialize;
use tokio::time::{sleep, timeout};
use tower::{Layer, Service};

/// When a circuit breaker opens, and how often it tries to close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BreakerSettings {
    /// Failed broker writes in a row that open it. Default: 5.
    pub threshold: u32,
    /// The wait before each probe. Default: 1 s.
    pub probe_interval: Duration,
}

impl Default for BreakerSettings {
    fn default() -> Self {
        Self { threshold: 5, probe_interval: Duration::from_secs(1) }
    }
}

/// Whether a circuit breaker lets messages through. A later state is a worse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BreakerState {
    /// Messages go to the broker.
    #[default]
    Closed,
    /// One probe is under way, and messages are still refused.
    HalfOpen,
    /// Messages are refused with `CIRCUIT_OPEN`.
    Open,
}

/// A circuit breaker at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BreakerStatus {
    /// Whether it lets messages through.
    pub state: BreakerState,
    /// Failed writes since the last good one.
    pub failures: u64,
    /// How often it went from closed to open.
    pub trips: u64,
    /// Emits and calls that it refused.
    pub rejected: u64,
}

/// An outbound tower layer that guards one transport. Clones share its state.
///
/// It hears of writes through [`record`](Self::record), so a closed one adds nothing to a message's
/// future. It asks the transport's `probe` when to close, so it needs no traffic and risks no message.
#[derive(Clone)]
pub struct CircuitBreaker(Arc<Shared>);

struct Shared {
    settings: BreakerSettings,
    name: String,
    transport: DynTransport,
    counters: Counters,
    supervisor: Supervisor,
    probe_timeout: Duration,
    /// It is closed and has no failure to forget, so messages need not take the lock.
    is_healthy: AtomicBool,
    circuit: Mutex<Circuit>,
}

#[derive(Default)]
struct Circuit {
    status: BreakerStatus,
    /// The failed writes in a row. Messages that shared a write report clones of one error.
    recent_failures: Vec<Error>,
    is_retired: bool,
}

impl CircuitBreaker {
    /// A closed breaker for the transport called `name`. Fails on settings that cannot work.
    pub fn new(
        settings: BreakerSettings,
        name: &str,
        transport: &DynTransport,
        identity: &Identity,
    ) -> Result<Self> {
        if !(1..=10_000).contains(&settings.threshold) || settings.probe_interval.is_zero() {
            return Err(Error::new(
                ErrorKind::InvalidConfig,
                "the circuit breaker needs a threshold of 1 to 10,000 and a probe interval above \
                 zero; to remove it, pass `None`",
            ));
        }
        Ok(Self(Arc::new(Shared {
            settings,
            name: name.into(),
            transport: Arc::clone(transport),
            counters: identity.counters.clone(),
            supervisor: identity.supervisor.clone(),
            probe_timeout: identity.settings.publish_timeout,
            is_healthy: AtomicBool::new(true),
            circuit: Mutex::default(),
        })))
    }

    /// Its state and counts.
    pub fn status(&self) -> BreakerStatus {
        self.0.circuit.lock().status
    }

    /// Records how the transport answered an emit or a call: see `Outlet::watch_outcomes`.
    pub fn record(&self, error: Option<&Error>) {
        // A responder's error came through the broker, so the write before it was a good one.
        match error.filter(|error| error.responder().is_none()) {
            None => self.0.write_succeeded(),
            Some(error) if error.is_confined() => {}
            Some(error) => match error.kind() {
                ErrorKind::PublishFailed | ErrorKind::Unavailable => self.0.write_failed(error),
                _ => {}
            },
        }
    }

    /// Closes it for good, so that a stopped app answers `SHUTDOWN` and is probed no more.
    pub fn retire(&self) {
        let mut circuit = self.0.circuit.lock();
        circuit.is_retired = true;
        self.0.close(&mut circuit);
    }
}

impl Shared {
    /// Counts the message as refused and gives its error, unless the breaker is closed.
    fn refuse_if_open(&self, kind: OutboundKind) -> Option<Error> {
        if self.is_healthy.load(Relaxed) || kind == OutboundKind::Staged {
            return None;
        }
        let mut circuit = self.circuit.lock();
        if circuit.status.state == BreakerState::Closed {
            return None;
        }
        circuit.status.rejected += 1;
        let cause = circuit.recent_failures.last().cloned();
        drop(circuit);
        if kind == OutboundKind::Request {
            self.counters.add(Counter::Calls, 1);
            self.counters.add(Counter::CallFailures, 1);
        } else {
            self.counters.add(Counter::EmitFailures, 1);
        }
        let (name, cause) = (&self.name, cause.as_ref().map_or("", Error::message));
        let why = format_args!("nothing was sent, as writes to transport {name:?} fail: {cause}");
        Some(Error::new(ErrorKind::CircuitOpen, why))
    }

    fn write_succeeded(&self) {
        if !self.is_healthy.load(Relaxed) {
            let mut circuit = self.circuit.lock();
            if circuit.status.state == BreakerState::Closed {
                self.close(&mut circuit);
            }
        }
    }

    fn write_failed(self: &Arc<Self>, error: &Error) {
        let mut circuit = self.circuit.lock();
        if circuit.is_retired
            || circuit.status.state != BreakerState::Closed
            || circuit.recent_failures.iter().any(|known| known.is_same_failure(error))
        {
            return;
        }
        self.is_healthy.store(false, Relaxed);
        circuit.recent_failures.push(error.clone());
        circuit.status.failures += 1;
        if circuit.status.failures < u64::from(self.settings.threshold) {
            return;
        }
        circuit.status.state = BreakerState::Open;
        circuit.status.trips += 1;
        drop(circuit);
        tracing::warn!(transport = self.name, "the circuit breaker opens: {}", error.message());
        let probe = probe_until_closed(Arc::downgrade(self), self.settings.probe_interval);
        tokio::spawn(self.supervisor.watch("the circuit breaker's probe", probe));
    }

    fn close(&self, circuit: &mut Circuit) {
        circuit.recent_failures.clear();
        (circuit.status.state, circuit.status.failures) = (BreakerState::Closed, 0);
        self.is_healthy.store(true, Relaxed);
    }

    /// Returns false, and changes nothing, if the breaker has been retired.
    fn enter(&self, state: BreakerState) -> bool {
        let mut circuit = self.circuit.lock();
        if !circuit.is_retired {
            circuit.status.state = state;
        }
        !circuit.is_retired
    }
}

async fn probe_until_closed(breaker: Weak<Shared>, interval: Duration) {
    loop {
        sleep(interval).await;
        let Some(breaker) = breaker.upgrade() else { return };
        if !breaker.enter(BreakerState::HalfOpen) {
            return;
        }
        if let Ok(Ok(())) = timeout(breaker.probe_timeout, breaker.transport.probe()).await {
            breaker.close(&mut breaker.circuit.lock());
            return tracing::info!(transport = breaker.name, "the circuit breaker closes");
        }
        breaker.enter(BreakerState::Open);
    }
}

impl<S> Layer<S> for CircuitBreaker
where
    S: Service<Outbound, Response = Bytes, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = Stack<Outbound>;

    fn layer(&self, inner: S) -> Stack<Outbound> {
        let breaker = Arc::clone(&self.0);
        Stack::new(inner).screened(move |message: &Outbound| breaker.refuse_if_open(message.kind()))
    }
}

impl fmt::Debug for CircuitBreaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CircuitBreaker").field(&self.status()).finish()
    }
}
