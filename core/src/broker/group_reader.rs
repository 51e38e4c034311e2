//! Reading an address that all replicas share: events with no key, or requests.
//!
//! The broker deals the messages out and takes back those whose hold runs out. This extends the
//! holds, and keeps what the broker does not: each message's progress, and whether its holder died.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use smol_str::SmolStr;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    Broker, Received, SubscribeOptions, Subscription, Tag,
    connection::{RETRY, answered, within},
    in_flight::{Held, InFlight},
    replica::Replica,
    settler::{Settlements, Settler, id_at, wait_for_room},
};
use crate::{
    Error, ErrorKind, Result,
    cluster::{Address, Destination, Position, ProgressRecord, ProgressStore},
    transport::{Delivery, Feed, Lane, Receipt, Vital},
};

pub(super) struct GroupReader {
    replica: Replica,
    feed: Feed,
    lane: Lane,
    source: Destination,
    address: Address,
    options: SubscribeOptions,
    progress: ProgressStore,
    /// The directory's epoch that `options.after` belongs to.
    epoch: SmolStr,
    joined: tokio::sync::Mutex<Option<Joined>>,
    /// A fetch has failed. The group may be gone, and joining makes it again.
    must_rejoin: AtomicBool,
}

/// A subscription, and the connection that it was made on.
type Joined = (Arc<dyn Broker>, Arc<dyn Subscription>);

impl GroupReader {
    /// `lease` is the longest of any replica in the group, since a broker may keep one hold for them all.
    pub fn new(
        replica: &Replica,
        feed: &Feed,
        source: Destination,
        after: Position,
        lease: Duration,
    ) -> Self {
        let (group, lane) = match &source {
            Destination::Requests(subject, _) => (Destination::RESPONDERS, feed.requests(subject)),
            _ => (replica.identity().service.as_str(), None),
        };
        let address = source.address();
        // A fetch may take a message when its wait begins, and a lease counts from when that wait ends.
        let hold = lease + replica.connection.heartbeat_interval();
        Self {
            replica: replica.clone(),
            feed: feed.clone(),
            lane: lane.unwrap_or(feed.events()).clone(),
            options: SubscribeOptions { group: Address::word(group).to_string(), after, hold },
            progress: ProgressStore::new(&address, group),
            epoch: replica.monitor.directory().epoch.clone(),
            joined: tokio::sync::Mutex::default(),
            must_rejoin: AtomicBool::new(false),
            source,
            address,
        }
    }

    /// Joins the group now, so that a refusal can fail the start.
    pub async fn join(&self) -> Result<()> {
        let broker = self.replica.connection.broker();
        let subscription = answered(broker.subscribe(&self.address, &self.options)).await?;
        *self.joined.lock().await = Some((broker, subscription.into()));
        Ok(())
    }

    /// Reads until `stop`, and returns once all that it has read is settled or released.
    pub async fn run(self, stop: CancellationToken) {
        let mut vital =
            self.replica.connection.vitals.register(format!("reading {}", self.address));
        while !stop.is_cancelled() && !self.feed.is_stopped() {
            let in_flight = InFlight::new(self.feed.lease());
            let _revoke_at_the_end = scopeguard::guard(in_flight.lease.clone(), |it| it.revoke());
            let settler = Settler::new(&self.replica, &in_flight.lease, &in_flight.mailbox);
            let fetch = self.fetch_all(&in_flight, settler, &stop, &mut vital);
            let has_crashed = tokio::select! {
                biased;
                () = self.replica.crashed.cancelled() => true,
                _ = futures::future::join(fetch, self.settle_all(&in_flight)) => false,
                () = self.extend_all(&in_flight) => false,
            };
            if has_crashed {
                in_flight.lease.revoke();
                return in_flight.mailbox.discard_all().await;
            }
        }
    }

    async fn subscription(&self) -> Result<Arc<dyn Subscription>> {
        let broker = self.replica.connection.broker();
        let mut joined = self.joined.lock().await;
        if let Some((used, subscription)) = &*joined
            && Arc::ptr_eq(used, &broker)
            && !self.must_rejoin.load(SeqCst)
        {
            return Ok(Arc::clone(subscription));
        }
        // Positions begin again after a loss, so old ones would skip or settle new messages.
        if self.replica.monitor.refresh().await?.epoch != self.epoch {
            return Err(Error::new(ErrorKind::Unavailable, "the broker has lost its data"));
        }
        let subscription = answered(broker.subscribe(&self.address, &self.options)).await?;
        self.must_rejoin.store(false, SeqCst);
        Ok(Arc::clone(&joined.insert((broker, subscription.into())).1))
    }

    async fn fetch_all(
        &self,
        in_flight: &InFlight,
        settler: Arc<Settler>,
        stop: &CancellationToken,
        vital: &mut Vital,
    ) {
        let connection = &self.replica.connection;
        while let Some(room) = wait_for_room(&self.feed, &self.lane, &in_flight.lease).await {
            let fetch = async {
                let subscription = self.subscription().await?;
                let ends_by = Instant::now() + connection.heartbeat_interval();
                *in_flight.fetch_ends_by.lock() = Some(ends_by);
                let fetched =
                    connection.long_poll(stop, |wait| subscription.fetch(room, wait)).await;
                *in_flight.fetch_ends_by.lock() = None;
                Ok::<_, Error>((fetched?, ends_by))
            };
            match fetch.await {
                Ok((fetched, ends_by)) => {
                    vital.up();
                    let fetched = self.hold(in_flight, fetched, ends_by.min(Instant::now()));
                    self.deliver(in_flight, &settler, fetched, vital).await;
                }
                Err(error) => {
                    self.must_rejoin.store(true, SeqCst);
                    stop.run_until_cancelled(sleep(vital.down(error.message()))).await;
                }
            }
        }
    }

    /// Notes the messages as held since `since`, and gives those that the engine does not have already.
    fn hold(
        &self,
        in_flight: &InFlight,
        mut fetched: Vec<Received>,
        since: Instant,
    ) -> Vec<Received> {
        let mut held = in_flight.held.lock();
        if held.is_empty() && !fetched.is_empty() {
            in_flight.lease.renew(since + self.replica.identity().settings.lease);
            in_flight.has_messages.notify_one();
        }
        fetched.retain(|Received { tag, .. }| match held.get_mut(&tag.position) {
            Some(known) => {
                known.tag = tag.clone();
                false
            }
            None => {
                held.insert(tag.position, Held { tag: tag.clone(), deaths: 0, progress: None });
                true
            }
        });
        fetched
    }

    async fn deliver(
        &self,
        in_flight: &InFlight,
        settler: &Arc<Settler>,
        fetched: Vec<Received>,
        vital: &mut Vital,
    ) {
        let connection = &*self.replica.connection;
        let repeated = fetched.iter().filter(|received| received.tag.delivery > 1);
        let repeated = Vec::from_iter(repeated.map(|received| received.tag.position));
        let mut records = loop {
            if let Some(records) =
                vital.report(self.progress.load(connection, &repeated).await).await
            {
                break records;
            }
        };
        let bytes = fetched.iter().map(|received| received.message.frame.size()).sum();
        if !fetched.is_empty() {
            self.replica.trimmer.note(&self.source, fetched.len(), bytes);
        }
        let (mut deliveries, mut undecodable) = (Vec::with_capacity(fetched.len()), Vec::new());
        for received in fetched {
            let Tag { position, delivery: count, .. } = received.tag;
            let mut delivery = self.to_delivery(settler, received);
            if count > 1 {
                let record = records.remove(&position);
                delivery.takeovers = ProgressRecord::deaths_before(record.as_ref(), count);
                delivery.progress = record.and_then(|record| record.progress).map(Box::new);
                if let Some(held) = in_flight.held.lock().get_mut(&position) {
                    (held.deaths, held.progress) = (delivery.takeovers, delivery.progress.clone());
                }
            }
            let is_request = matches!(self.source, Destination::Requests(..));
            if is_request && (delivery.defect.is_some() || delivery.newer_format) {
                undecodable.push(delivery);
            } else {
                deliveries.push(delivery);
            }
        }
        self.lane.push(deliveries);
        // Only the engine's side for events writes dead letters.
        self.feed.events().push(undecodable);
    }

    fn to_delivery(&self, settler: &Arc<Settler>, Received { message, .. }: Received) -> Delivery {
        let receipt = Receipt::new(Arc::clone(settler) as _, message.position);
        let name = || id_at(&self.address, message.position);
        if !matches!(self.source, Destination::Requests(..)) {
            return message.frame.into_event(receipt, name);
        }
        let now = self.replica.connection.clock.earliest();
        let (delivery, caller) = message.frame.into_request(receipt, name, message.stored_at, now);
        if let Some(caller) = caller {
            settler.expect_reply(message.position, caller, &delivery.envelope);
        }
        delivery
    }

    /// Renews the lease whenever the broker has extended every hold. It never returns.
    async fn extend_all(&self, in_flight: &InFlight) {
        let (connection, lease) = (&self.replica.connection, &in_flight.lease);
        let term = connection.identity.settings.lease;
        let mut due = Instant::now();
        loop {
            sleep_until(due).await;
            let began = Instant::now();
            due = began + connection.heartbeat_interval();
            let tags = Vec::from_iter(in_flight.held.lock().values().map(|held| held.tag.clone()));
            if lease.is_lost(began) {
                return std::future::pending().await;
            }
            if tags.is_empty() {
                in_flight.rest().await;
                due = Instant::now() + connection.heartbeat_interval();
                continue;
            }
            // Messages that arrive meanwhile are not extended, and were taken by this time.
            let since = in_flight.fetch_ends_by.lock().map_or(began, |ends_by| ends_by.min(began));
            let extend = async { self.subscription().await?.extend(&tags).await };
            match within(term / 2, extend).await {
                Ok(()) => drop(lease.renew(since + term)),
                Err(_) => due = Instant::now() + RETRY.max,
            }
        }
    }

    /// Writes what the engine settles, until it has let go of everything.
    async fn settle_all(&self, in_flight: &InFlight) {
        let mut pending = Settlements::default();
        let mut failures = 0_u32;
        loop {
            in_flight.mailbox.collect(&mut pending).await;
            // A store that refuses progress must not keep finished messages from being settled.
            let recorded = self.record_progress(in_flight, &mut pending).await;
            let settled = self.settle(in_flight, &mut pending).await;
            if settled.is_ok() && pending.is_last {
                return;
            }
            match recorded.and(settled) {
                Ok(()) => {
                    failures = 0;
                    pending.wake_waiters();
                }
                Err(error) => {
                    tracing::debug!("could not settle messages of {}: {error}", self.address);
                    failures = failures.saturating_add(1);
                    sleep(RETRY.wait(failures)).await;
                }
            }
        }
    }

    async fn record_progress(&self, in_flight: &InFlight, pending: &mut Settlements) -> Result<()> {
        let records = in_flight.records(pending);
        if !records.is_empty() {
            self.progress.save(&*self.replica.connection, &records).await?;
        }
        pending.progress.clear();
        Ok(())
    }

    async fn settle(&self, in_flight: &InFlight, pending: &mut Settlements) -> Result<()> {
        let outcomes = in_flight.outcomes(pending);
        if !outcomes.is_empty() {
            let limit = self.replica.connection.transfer_limit();
            within(limit, async { self.subscription().await?.settle(&outcomes).await }).await?;
        }
        let mut held = in_flight.held.lock();
        for position in pending.done.drain(..).chain(pending.released.drain(..)) {
            held.remove(&position);
        }
        Ok(())
    }
}
