//! The caller's side of calls: a thread that reads one partition of the service's reply topic.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use postroad_core::{
    Envelope, Error, ErrorKind, Result,
    transport::{PendingCalls, Reply, Vital, stable_hash},
};
use rdkafka::{Message, Offset, consumer::Consumer as _};
use tokio::sync::watch;

use crate::{
    broker::Broker,
    client::{ends_reader, failed_to, partition_list, unavailable},
    directory::Directory,
    names::Place,
    reader_health::ReaderHealth,
    record::ReplyAddress,
};

const VITAL: &str = "reading replies";
const FETCH_WAIT: Duration = Duration::from_millis(500);
/// After this long with no reply, the reader checks that its topic is still the same.
const QUIET: Duration = Duration::from_secs(1);
/// How many records are read again by a reader whose position is void.
const LOOK_BACK: i64 = 10_000;

pub(crate) struct Replies {
    broker: Arc<Broker>,
    directory: Arc<Directory>,
    pub calls: PendingCalls,
    /// Set once the reader's position is fixed, so that no reply to it can be missed.
    address: watch::Sender<Option<Result<ReplyAddress>>>,
    is_started: AtomicBool,
}

/// Where a new reader begins.
enum Resume {
    /// No call has been made yet.
    AtEnd,
    /// The last reader's positions are void.
    LookingBack,
    /// The last reader got nothing from these positions on, though there are records.
    At(Vec<i64>),
}

impl Replies {
    /// Nothing is created or read until the first call.
    pub fn new(broker: &Arc<Broker>, directory: &Arc<Directory>) -> Arc<Self> {
        Arc::new(Self {
            broker: Arc::clone(broker),
            directory: Arc::clone(directory),
            calls: PendingCalls::default(),
            address: watch::Sender::default(),
            is_started: AtomicBool::new(false),
        })
    }

    pub async fn call(self: &Arc<Self>, request: Envelope) -> Reply {
        let broker = &self.broker;
        if broker.format.externals().contains(&request.subject) {
            let why =
                format_args!("{} is an external topic, which takes no calls", request.subject);
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        broker.format.check_request_subject(&request.subject)?;
        let reply = self.calls.register(request.id.clone()).reply();
        let written = async {
            let place =
                self.directory.place_of_call(request.subject.clone(), request.target.clone());
            let (address, place) = futures::try_join!(self.address(), place)?;
            broker.write(place, broker.format.request(request, &address, broker.clock.now())?).await
        };
        // A reply may overtake the confirmation, and a stop ends the wait for either.
        tokio::select! {
            biased;
            reply = reply => reply,
            Err(error) = written => Err(error),
        }
    }

    async fn address(self: &Arc<Self>) -> Result<ReplyAddress> {
        if let Some(known) = &*self.address.borrow() {
            return known.clone();
        }
        if !self.is_started.swap(true, SeqCst) {
            let replies = Arc::clone(self);
            if let Err(error) = self.broker.spawn_thread("kafka-replies", move || replies.run()) {
                self.is_started.store(false, SeqCst);
                return Err(error);
            }
        }
        let mut address = self.address.subscribe();
        let limit = self.broker.failover_timeout();
        let known = tokio::time::timeout(limit, address.wait_for(Option::is_some)).await;
        known.ok().and_then(|known| known.ok()?.clone()).unwrap_or_else(|| {
            let why = format_args!("the reply topic could not be read within {limit:?}");
            Err(Error::new(ErrorKind::PublishFailed, why))
        })
    }

    fn run(&self) {
        let mut vital = self.broker.vitals.register(VITAL);
        let mut resume = Resume::AtEnd;
        while !self.broker.closed.is_cancelled() {
            let Err(error) = self.read(&mut vital, &mut resume) else { continue };
            let is_refusal = error.kind() == ErrorKind::InvalidConfig;
            let refusal = is_refusal
                .then(|| Err(Error::new(ErrorKind::PublishFailed, error.message()).confined()));
            self.address.send_replace(refusal);
            std::thread::sleep(vital.down(error.message()));
        }
    }

    /// Returns when the transport closes or a new reader is needed.
    fn read(&self, vital: &mut Vital, resume: &mut Resume) -> Result<()> {
        let broker = &self.broker;
        let losses = broker.losses();
        let settings = broker.reader_settings("replies", FETCH_WAIT);
        let reader = Arc::new(broker.reader(settings)?);
        let listing = broker.ensure(&[Place::Replies(broker.identity.service.clone())])?;
        let Some((topic, partitions)) = listing.into_iter().next() else { return Ok(()) };
        let partition =
            (stable_hash(broker.identity.replica.as_bytes()) % partitions as u64) as i32;
        let read = broker.format.reply_partitions(partition, partitions);
        let ids: Vec<_> = read.clone().map(|partition| (topic.clone(), partition)).collect();
        let logs = broker.bounds(&ids)?;
        let mut positions: Vec<i64> = match resume {
            Resume::AtEnd => logs.iter().map(|log| log.end).collect(),
            Resume::At(positions) if positions.len() == logs.len() => positions.clone(),
            _ => logs.iter().map(|log| log.start.max(log.end - LOOK_BACK)).collect(),
        };
        let starts = positions.iter().map(|&position| Offset::Offset(position));
        let assigned = reader.assign(&partition_list(ids.iter().zip(starts)));
        assigned.map_err(|why| failed_to("read replies", why))?;
        let health = ReaderHealth::start(broker, VITAL.into(), &reader, settings.timeout)?;
        health.watch(ids.clone());
        let retried_at = match std::mem::replace(resume, Resume::LookingBack) {
            Resume::At(positions) => positions,
            _ => Vec::new(),
        };
        vital.up();
        self.address.send_replace(Some(Ok(ReplyAddress { topic: topic.clone(), partition })));

        let mut heard_at = Instant::now();
        let mut was_behind_at = None;
        while !broker.closed.is_cancelled() && broker.losses() == losses {
            match reader.poll(FETCH_WAIT) {
                Some(Ok(message)) => {
                    (heard_at, was_behind_at) = (Instant::now(), None);
                    if let Some(position) =
                        positions.get_mut((message.partition() - read.start) as usize)
                    {
                        *position = message.offset() + 1;
                    }
                    if let Some((request, reply)) = broker.format.read_reply(&message) {
                        self.calls.complete(&request, reply);
                    }
                }
                Some(Err(error)) if ends_reader(&error) => {
                    return Err(failed_to("read replies", error));
                }
                _ if heard_at.elapsed() > QUIET && broker.cluster.latency().is_some() => {
                    heard_at = Instant::now();
                    let count = broker.partitions(&topic);
                    if matches!(count, Ok(Some(count)) if count > partitions) {
                        return Ok(());
                    }
                    let logs = broker.bounds(&ids).unwrap_or_default();
                    if matches!(count, Ok(None)) && broker.has_vanished(&topic)
                        || logs.iter().zip(&positions).any(|(log, &at)| log.end < at)
                    {
                        broker.report_loss(&format!("the topic {topic} was deleted"));
                        return Err(unavailable("read replies", "their topic was deleted"));
                    }
                    // After a broker's restart a client may stop fetching, and report nothing.
                    // If a new one gets nothing either, a large reply is on its way.
                    let is_behind = logs.iter().zip(&positions).any(|(log, &at)| log.end > at);
                    if is_behind
                        && positions != retried_at
                        && was_behind_at.replace(positions.clone()).as_ref() == Some(&positions)
                    {
                        *resume = Resume::At(positions);
                        return Err(unavailable("read replies", "some are there but do not come"));
                    }
                }
                _ => {}
            }
            if let Some(failure) = health.failure() {
                *resume = Resume::At(positions);
                return Err(failure);
            }
        }
        Ok(())
    }
}
