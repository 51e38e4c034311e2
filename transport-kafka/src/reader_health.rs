//! A reader's health, and getting it to fetch again soon after an outage.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{Error, Result, SmolStr, transport::Vital};
use rdkafka::{Offset, consumer::Consumer as _, error::RDKafkaErrorCode as Code};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Broker, offsets_at},
    client::{Consumer, PartitionId, failed_to, unavailable},
    threads::Detached,
};

/// How often a reader that is down is checked.
const RECHECK: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(60);

/// Looks into a reader's errors on a thread of its own, which ends when this is dropped. A node
/// that hangs thus holds up no partition on another node.
pub(crate) struct ReaderHealth(Arc<Shared>);

struct Shared {
    reader: Arc<Detached<Consumer>>,
    partitions: Mutex<Vec<PartitionId>>,
    failure: Mutex<Option<Error>>,
    ended: CancellationToken,
}

impl ReaderHealth {
    /// `timeout` is the one that `reader` was made with. Another thread must poll the reader.
    pub fn start(
        broker: &Arc<Broker>,
        name: String,
        reader: &Arc<Detached<Consumer>>,
        timeout: Duration,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            reader: Arc::clone(reader),
            partitions: Mutex::default(),
            failure: Mutex::default(),
            ended: CancellationToken::new(),
        });
        let checker = Checker {
            broker: Arc::clone(broker),
            shared: Arc::clone(&shared),
            timeout,
            timed_out_at: None,
        };
        let vital = broker.vitals.register(name);
        broker.spawn_thread("kafka-health", move || checker.run(vital))?;
        Ok(Self(shared))
    }

    /// Sets the partitions that the reader must be able to reach.
    pub fn watch(&self, mut partitions: Vec<PartitionId>) {
        partitions.sort_unstable();
        *self.0.partitions.lock() = partitions;
    }

    /// Why the reader must be replaced, if it must.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure.lock().clone()
    }
}

impl Drop for ReaderHealth {
    fn drop(&mut self) {
        self.0.ended.cancel();
        self.0.reader.context().on_trouble.wake();
    }
}

struct Checker {
    broker: Arc<Broker>,
    shared: Arc<Shared>,
    timeout: Duration,
    /// When a fetch last timed out though its node answered other requests.
    timed_out_at: Option<Instant>,
}

impl Checker {
    fn run(mut self, mut vital: Vital) {
        let shared = Arc::clone(&self.shared);
        let observer = shared.reader.context();
        let mut is_down = false;
        while !shared.ended.is_cancelled() {
            let (trouble, has_timed_out) = (observer.take_trouble(), observer.take_timeout());
            let has_lost_connection = observer.take_lost_connection();
            if trouble.is_some() || has_timed_out || has_lost_connection || is_down {
                let outcome = self.check(trouble, has_timed_out);
                is_down = outcome.is_err();
                match outcome {
                    Ok(()) => vital.up(),
                    Err(error) => _ = vital.down(error.message()),
                }
            }
            observer.on_trouble.wait(if is_down { RECHECK } else { IDLE });
        }
    }

    fn check(&mut self, trouble: Option<(Code, String)>, has_timed_out: bool) -> Result<()> {
        let partitions = self.shared.partitions.lock().clone();
        // Only a partition's leader can answer this.
        if let Err(error) = offsets_at(&self.broker.lookup(), &partitions, Offset::End) {
            self.timed_out_at = None;
            return Err(unavailable("reach the leader of each partition", error.message()));
        }
        match trouble {
            Some((
                Code::TopicAuthorizationFailed | Code::BadCompression | Code::NotImplemented,
                why,
            )) => {
                return Err(unavailable("read", why));
            }
            _ if has_timed_out => self.note_timeout()?,
            _ => {}
        }
        self.refresh_leaders(partitions.iter().map(|(topic, _)| topic).collect())
    }

    /// One timeout may be a connection that went silent. Two in a row mean that the link is too slow.
    fn note_timeout(&mut self) -> Result<()> {
        let previous = self.timed_out_at.replace(Instant::now());
        if previous.is_none_or(|at| at.elapsed() > self.timeout * 3) {
            return Ok(());
        }
        let Some(longer) = self.broker.fetch_timeout.raise(self.timeout, Instant::now()) else {
            return Ok(());
        };
        let why = format_args!("the link is slow, so a fetch now gets {longer:?}");
        let failure = unavailable(format_args!("fetch within {:?}", self.timeout), why);
        Err(self.shared.failure.lock().insert(failure).clone())
    }

    /// A client that has lost every broker forgets the leaders too, and fetches nothing until it
    /// hears of them.
    fn refresh_leaders(&self, topics: BTreeSet<&SmolStr>) -> Result<()> {
        let ping = self.broker.format.names().ping();
        // rdkafka asks about one topic, or about all.
        let only =
            (topics.len() <= 1).then(|| topics.first().map_or(&*ping, |topic| topic.as_str()));
        // The answer may come behind a fetch, and a request that times out ends the connection.
        let found = self.shared.reader.fetch_metadata(only, self.timeout);
        let found = found.map_err(|why| failed_to("reach Kafka", why))?;
        let mut own =
            found.topics().iter().filter(|topic| topics.contains(&SmolStr::new(topic.name())));
        match own.find(|topic| topic.partitions().iter().any(|partition| partition.leader() < 0)) {
            Some(topic) => {
                Err(unavailable(format_args!("read {}", topic.name()), "a partition has no leader"))
            }
            None => Ok(()),
        }
    }
}
