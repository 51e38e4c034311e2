//! Events: a stream for the namespace, and durable consumers that a service's replicas share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_nats::{
    HeaderMap,
    jetstream::{
        Message,
        consumer::{DeliverPolicy, PullConsumer, pull},
        stream,
    },
};
use futures::{StreamExt, TryFutureExt};
use parking_lot::Mutex;
use postroad_core::{
    Counter, Envelope, Result, StartFrom, async_trait,
    transport::{DeadLetter, Feed, Lease, Progress, Receipt, Reply, Settle},
};
use tokio::time::{Instant, sleep};

use crate::link::{FORMAT, Link, decode, put, token, unavailable, within};

const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// Small, since a pull counts messages and each may be a megabyte.
const MAX_BATCH: usize = 32;
/// A stop waits for the pull that is under way.
const PULL_WAIT: Duration = Duration::from_millis(500);

pub(crate) async fn emit(link: &Link, event: Envelope) -> Result<()> {
    let subject = match &event.target {
        Some(service) => link.subject(format_args!("events.to.{}", token(service))),
        None => link.subject("events.all"),
    };
    let mut headers = HeaderMap::new();
    FORMAT.write_event(&event, put(&mut headers));
    store(link, subject, headers, &event).await
}

async fn store(link: &Link, subject: String, headers: HeaderMap, event: &Envelope) -> Result<()> {
    let (jetstream, body) = (link.jetstream.clone(), event.body().clone());
    let write = async move { jetstream.publish_with_headers(subject, headers, body).await };
    link.publish(async { link.in_turn(write).await?.await.map(drop).map_err(unavailable) }).await
}

/// The stream that holds the subjects under `kind`, made if it is missing.
async fn stream(link: &Link, kind: &str, max_age: Duration) -> Result<stream::Stream> {
    let config = stream::Config {
        name: link.subject(kind).replace('.', "_"),
        subjects: vec![link.subject(format_args!("{kind}.>"))],
        max_age,
        ..Default::default()
    };
    within(link.identity.settings.lease, link.jetstream.get_or_create_stream(config)).await
}

/// Makes the streams, and again whenever the server has lost them.
pub(crate) async fn keep_streams(link: &Arc<Link>) -> Result<()> {
    async fn created_at(link: &Link) -> Result<i128> {
        stream(link, "dead", Duration::ZERO).await?;
        Ok(stream(link, "events", RETENTION).await?.cached_info().created.unix_timestamp_nanos())
    }

    // Of two replicas that make a stream at once, the server may refuse one.
    let mut known = created_at(link).or_else(|_| created_at(link)).await?;
    let (shared, mut vital) = (Arc::clone(link), link.vitals.register("the NATS connection"));
    link.spawn(async move {
        loop {
            let Some(seen) = vital.report(created_at(&shared).await).await else { continue };
            if std::mem::replace(&mut known, seen) != seen {
                tracing::error!("NATS has lost the stream of events");
                shared.identity.counters.add(Counter::DataLosses, 1);
            }
            sleep(Duration::from_secs(1)).await;
        }
    });
    Ok(())
}

/// Reads the events for this service alone, and if `subscribes` those for all.
///
/// A consumer has one filter, so a service reads every event and the engine skips the unwanted.
pub(crate) async fn consume(link: &Arc<Link>, feed: &Feed, subscribes: bool) -> Result<()> {
    let start = match link.identity.settings.start_from {
        StartFrom::Beginning => DeliverPolicy::All,
        StartFrom::Now => DeliverPolicy::New,
    };
    let inbox = format!("to.{}", token(&link.identity.service));
    for source in [Some(inbox), subscribes.then(|| "all".into())].into_iter().flatten() {
        let consumer = consumer(link, &source, start).await?;
        let reader = read(Arc::clone(link), feed.clone(), source, consumer);
        link.spawn(link.readers.track_future(reader));
    }
    Ok(())
}

async fn consumer(link: &Link, source: &str, start: DeliverPolicy) -> Result<PullConsumer> {
    let lease = link.identity.settings.lease;
    let name = token(&format!("{}@{source}", link.identity.service));
    let config = |deliver_policy| pull::Config {
        durable_name: Some(name.clone()),
        filter_subject: link.subject(format_args!("events.{source}")),
        deliver_policy,
        ack_wait: lease,
        // The engine bounds what is in hand.
        max_ack_pending: -1,
        ..Default::default()
    };
    let stream = stream(link, "events", RETENTION).await?;
    let consumer = within(lease, stream.get_or_create_consumer(&name, config(start))).await?;
    match &consumer.cached_info().config {
        stored if stored.ack_wait == lease => Ok(consumer),
        stored => within(lease, stream.create_consumer(config(stored.deliver_policy))).await,
    }
}

async fn read(link: Arc<Link>, feed: Feed, source: String, mut reading: PullConsumer) {
    let mut vital = link.vitals.register(format!("the reader of events.{source}"));
    let mut hold = Hold::begin(&link, &feed);
    loop {
        let room = tokio::select! {
            room = feed.events().wait_for_room() => room,
            () = feed.stopped() => return,
        };
        if hold.lease.is_lost(Instant::now()) {
            hold = Hold::begin(&link, &feed);
        }
        // Silence may mean that the consumer is gone. A new one reads all that came since.
        if !pull(&reading, &hold, &feed, room.messages).await && !feed.is_stopped() {
            let found = vital.report(consumer(&link, &source, DeliverPolicy::All).await).await;
            reading = found.unwrap_or(reading);
        }
    }
}

/// Returns whether any event came.
async fn pull(consumer: &PullConsumer, hold: &Arc<Hold>, feed: &Feed, room: usize) -> bool {
    let batch = consumer.batch().max_messages(room.min(MAX_BATCH)).expires(PULL_WAIT).messages();
    let Ok(mut batch) = within(hold.link.identity.settings.lease, batch).await else {
        return false;
    };
    let mut any_came = false;
    while let Some(Ok(message)) = batch.next().await {
        any_came = true;
        hold.deliver(message, feed);
    }
    any_came
}

/// The events that a reader has in hand under one lease.
struct Hold {
    link: Arc<Link>,
    lease: Lease,
    /// Where to acknowledge each, by the number of its delivery.
    in_hand: Mutex<HashMap<u64, async_nats::Subject>>,
}

impl Hold {
    fn begin(link: &Arc<Link>, feed: &Feed) -> Arc<Self> {
        let hold = Self { link: Arc::clone(link), lease: feed.lease(), in_hand: Mutex::default() };
        hold.lease.renew(Instant::now() + link.identity.settings.lease);
        let hold = Arc::new(hold);
        link.spawn(Arc::clone(&hold).renew());
        hold
    }

    /// Tells the server that work goes on. The lease counts only once the server has answered.
    async fn renew(self: Arc<Self>) {
        let term = self.link.identity.settings.lease;
        while !self.lease.is_lost(Instant::now()) {
            let began = Instant::now();
            for subject in self.in_hand.lock().values() {
                self.link.post(subject.clone(), HeaderMap::new(), "+WPI".into());
            }
            let round_trip = async {
                self.link.in_turn(std::future::ready(Result::<()>::Ok(()))).await?;
                stream(&self.link, "events", RETENTION).await
            };
            if within(term / 2, round_trip).await.is_ok() {
                self.lease.renew(began + term);
            }
            tokio::time::sleep_until(began + term / 4).await;
        }
    }

    fn deliver(self: &Arc<Self>, message: Message, feed: &Feed) {
        let (Ok(info), Some(subject)) = (message.info(), &message.reply) else { return };
        self.in_hand.lock().insert(info.consumer_sequence, subject.clone());
        let receipt = Receipt::new(Arc::clone(self) as _, info.consumer_sequence);
        let decoded = decode(&message, || info.stream_sequence.to_string().as_str().into());
        feed.events().push(vec![decoded.into_delivery(receipt, Duration::ZERO)]);
    }

    fn acknowledge(&self, tag: u64, verdict: &'static str) {
        // After the lease is lost, the event may be another replica's.
        let subject = self.in_hand.lock().remove(&tag);
        if let Some(subject) = subject.filter(|_| !self.lease.is_lost(Instant::now())) {
            self.link.post(subject, HeaderMap::new(), verdict.into());
        }
    }
}

#[async_trait]
impl Settle for Hold {
    fn lease(&self) -> &Lease {
        &self.lease
    }

    fn done(&self, tag: u64) {
        self.acknowledge(tag, "+ACK");
    }

    fn release(&self, tag: u64, _: Option<Progress>) {
        self.acknowledge(tag, "-NAK");
    }

    async fn dead_letter(&self, _: u64, letter: &DeadLetter) -> Result<()> {
        let mut headers = HeaderMap::new();
        FORMAT.write_dead_letter(letter, put(&mut headers));
        let service = token(&self.link.identity.service);
        let subject = self.link.subject(format_args!("dead.{service}"));
        store(&self.link, subject, headers, &letter.envelope).await
    }

    fn reply(&self, tag: u64, _: Reply) {
        self.done(tag);
    }
}
