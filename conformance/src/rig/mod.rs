//! What a case works with: a namespace, replicas in it, and ways to wait.

mod freezer;
mod journal;
mod replica;

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use postroad_core::{Backoff, Client, Settings, transport::DeadLetter};
use postroad_interceptors::Router;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use freezer::Freezer;
pub(crate) use journal::{Journal, Numbered, Outcome, Run, numbered};
pub(crate) use replica::Replica;

use crate::{Fixture, Freezable, Timings};
use replica::Plan;

/// The service that most cases send to.
pub(crate) const WORKER: &str = "worker";

/// Longer than any case.
pub(crate) const NEVER: Duration = Duration::from_secs(3600);

/// One case's namespace and replicas.
pub struct Rig {
    fixture: Arc<dyn Fixture>,
    pub(crate) namespace: String,
    pub(crate) timings: Timings,
    replicas: Mutex<Vec<Replica>>,
    freezers: Mutex<Vec<Freezer>>,
}

impl Rig {
    pub(crate) fn new(fixture: Arc<dyn Fixture>) -> Self {
        let namespace = format!("c{:012x}", uuid::Uuid::new_v4().as_u128() >> 80);
        let (replicas, freezers) = Default::default();
        Self { timings: fixture.timings(), fixture, namespace, replicas, freezers }
    }

    /// The lease stays at its default, so that a stalled test machine causes no takeover.
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.namespace.clone_from(&self.namespace);
        settings.backoff = Backoff::fixed(Duration::from_millis(10));
        settings.handler_timeout = NEVER;
        settings.call_timeout = self.timings.patience;
        settings.publish_timeout = self.timings.patience;
        settings
    }

    fn plan(&self, service: &str, router: Router, adjust: impl FnOnce(&mut Settings)) -> Plan {
        let mut settings = self.settings();
        adjust(&mut settings);
        let addresses_everything = self.fixture.addresses_everything();
        Plan { service: service.into(), router, settings, addresses_everything }
    }

    /// Starts a replica of [`WORKER`].
    pub(crate) async fn worker(&self, router: Router) -> Replica {
        self.start(WORKER, router, |_| {}).await
    }

    /// Starts a replica that only sends.
    pub(crate) async fn sender(&self) -> Replica {
        self.start("sender", Router::new(), |_| {}).await
    }

    pub(crate) async fn start(
        &self,
        service: &str,
        router: Router,
        adjust: impl FnOnce(&mut Settings),
    ) -> Replica {
        let plan = self.plan(service, router, adjust);
        let transport = self.fixture.transport(&plan.settings.namespace);
        let replica = plan.start(transport).await.expect("a replica starts");
        self.replicas.lock().push(replica.clone());
        replica
    }

    /// Starts a replica on a thread of its own, which `router` may freeze from within.
    pub(crate) async fn start_freezable(
        &self,
        service: &str,
        router: impl FnOnce(Freezer) -> Router,
        adjust: impl FnOnce(&mut Settings),
    ) -> (Replica, Freezer) {
        let freezer = Freezer::new(self.fixture.freezable(&self.namespace));
        self.launch(self.plan(service, router(freezer.clone()), adjust), freezer).await
    }

    /// Starts a sender whose runtime can be made to stand still, with nothing cut off.
    pub(crate) async fn stalling_sender(&self) -> (Replica, Freezer) {
        let freezer = Freezer::new(Freezable::new(self.fixture.transport(&self.namespace)));
        self.launch(self.plan("sender", Router::new(), |_| {}), freezer).await
    }

    async fn launch(&self, plan: Plan, freezer: Freezer) -> (Replica, Freezer) {
        self.freezers.lock().push(freezer.clone());
        let replica = freezer.start(plan).await.expect("a replica starts");
        if !freezer.has_thread() {
            self.replicas.lock().push(replica.clone());
        }
        (replica, freezer)
    }

    /// Makes a client reach `service`, with an address only where every message needs one.
    pub(crate) fn address(
        &self,
        service: &'static str,
    ) -> impl Fn(&Client) -> Client + Copy + use<> {
        let is_needed = self.fixture.addresses_everything();
        move |client| if is_needed { client.to(service) } else { client.clone() }
    }

    /// Sets the shortest lease.
    pub(crate) fn short_lease(&self) -> impl Fn(&mut Settings) + Copy + use<> {
        let lease = self.timings.lease;
        move |settings| settings.lease = lease
    }

    /// Repeats `attempt` until it succeeds. If patience runs out, its last error is the evidence.
    pub(crate) async fn eventually<T, E: Debug>(
        &self,
        what: &str,
        mut attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let (started, patience) = (Instant::now(), self.timings.patience);
        loop {
            let last = match attempt().await {
                Ok(value) => return value,
                Err(last) => last,
            };
            let waited = started.elapsed();
            assert!(waited < patience, "waited {patience:?} in vain until {what}: {last:?}");
            sleep((waited / 10).clamp(Duration::from_millis(2), Duration::from_millis(200))).await;
        }
    }

    pub(crate) async fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        self.eventually(what, async || holds().then_some(()).ok_or("it never was so")).await;
    }

    pub(crate) async fn until_handled(
        &self,
        journal: &Journal,
        numbers: impl IntoIterator<Item = u32> + Clone,
    ) {
        self.eventually("every event is handled", async || journal.has_handled(numbers.clone()))
            .await;
    }

    pub(crate) async fn until_started(&self, journal: &Journal, runs: usize) {
        let what = format!("{runs} runs have started");
        self.eventually(&what, async || match journal.runs().len() {
            started if started >= runs => Ok(()),
            started => Err(started),
        })
        .await;
    }

    pub(crate) async fn in_time<T>(&self, what: &str, work: impl IntoFuture<Output = T>) -> T {
        let patience = self.timings.patience;
        let outcome = timeout(patience, work).await;
        outcome.unwrap_or_else(|_| panic!("waited {patience:?} in vain until {what}"))
    }

    /// Gives what must not happen the time to.
    pub(crate) async fn quiet(&self) {
        sleep(self.timings.quiet).await;
    }

    /// Waits until [`WORKER`] has dead letters, of which there must be exactly `N`.
    pub(crate) async fn dead_letters<const N: usize>(&self, reader: &Replica) -> [DeadLetter; N] {
        let read = async || match self.fixture.dead_letters(&reader.outlet, WORKER).await {
            Ok(letters) if letters.len() >= N => Ok(letters),
            too_few => Err(too_few.map(|letters| letters.len())),
        };
        let letters = self.eventually(&format!("there are {N} dead letters"), read).await;
        letters.try_into().unwrap_or_else(|letters: Vec<DeadLetter>| {
            let errors: Vec<_> = letters.iter().take(10).map(|letter| &letter.error).collect();
            panic!("there are {} dead letters, not {N}: {errors:?}", letters.len())
        })
    }

    pub(crate) async fn clear_away(self) {
        let (replicas, freezers) = (self.replicas.into_inner(), self.freezers.into_inner());
        let stops = join_all(replicas.iter().map(|replica| replica.try_stop(Duration::ZERO)));
        let ends = join_all(freezers.iter().map(Freezer::end));
        // The verdict is in, and a broker that the case broke must not change it.
        let _ = timeout(self.timings.patience, futures::future::join(stops, ends)).await;
    }
}
