//! librdkafka's clients: their settings, and what they report.

use std::{
    collections::VecDeque,
    fmt::Display,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postroad_core::{BoxError, Error, ErrorKind, Result, Settings, SmolStr};
use rdkafka::{
    ClientConfig, ClientContext, Offset, TopicPartitionList,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::{BaseConsumer, Consumer as _, ConsumerContext, RebalanceProtocol},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    message::BorrowedMessage,
    types::RDKafkaRespErr,
};

use crate::{
    config::{Config, invalid},
    threads::ThreadWaker,
};

/// How long one question to the broker may take.
pub(crate) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) type Consumer = BaseConsumer<Observer>;
pub(crate) type PartitionId = (SmolStr, i32);

/// What a client is for.
pub(crate) enum Role<'a> {
    /// Lets a record wait for `linger`, to share a request with those that follow, and gives it
    /// up after `timeout`.
    Producer { linger: Duration, batch_size: usize, timeout: Duration },
    /// Asks about topics, or administers them.
    Lookup,
    /// Reads the partitions that it is given, and joins no group.
    Reader(Reader<'a>),
    /// Holds a place in a group and commits, and reads nothing.
    Member { group: &'a str, assignor: &'a str, replica: &'a str },
}

/// The settings of a client that reads.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub name: &'a str,
    /// The group whose commits it can ask for.
    pub group: &'a str,
    /// How long the broker holds a fetch for which it has no records.
    pub wait: Duration,
    /// How long a whole answer may take to arrive.
    pub timeout: Duration,
    /// Whether reaching the end of a partition is reported, as an error.
    pub reports_end: bool,
}

impl Role<'_> {
    fn client_id(&self) -> String {
        match self {
            Self::Producer { .. } => "postroad-producer".into(),
            Self::Lookup => "postroad-lookup".into(),
            Self::Reader(Reader { name, .. }) => format!("postroad-{name}"),
            Self::Member { replica, .. } => member_name(replica),
        }
    }
}

/// The client id by which a replica is known in its groups.
pub(crate) fn member_name(replica: &str) -> String {
    format!("postroad-member-{replica}")
}

/// Short, since a group learns of a rebalance only through its heartbeats.
pub(crate) fn heartbeat_interval(settings: &Settings) -> Duration {
    (settings.lease / 10).min(Duration::from_millis(500))
}

/// Makes a client, which finds the cluster through any of the `bootstrap` addresses.
pub(crate) fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(
    config: &Config,
    bootstrap: &str,
    settings: &Settings,
    role: Role<'_>,
    context: C,
) -> Result<T> {
    // Unless told otherwise OpenSSL frees its state at exit, and so does each of librdkafka's threads
    // as it ends. A client that closes just then would abort the process.
    openssl_sys::init();
    let mut client = ClientConfig::new();
    let mut set = |name: &str, value: &dyn Display| {
        client.set(name, config.native.get(name).cloned().unwrap_or_else(|| value.to_string()));
    };
    set("bootstrap.servers", &bootstrap);
    set("client.id", &role.client_id());
    set("allow.auto.create.topics", &false);
    set("enable.metrics.push", &false);
    set("socket.keepalive.enable", &true);
    set("socket.timeout.ms", &5000);
    set("socket.connection.setup.timeout.ms", &5000);
    // With every broker down a client starts over at half this interval, and makes a thread each time.
    set("reconnect.backoff.ms", &100);
    set("reconnect.backoff.max.ms", &250);
    set("retry.backoff.ms", &20);
    set("retry.backoff.max.ms", &250);
    set("topic.metadata.refresh.interval.ms", &30_000);
    match role {
        Role::Lookup => {}
        Role::Producer { linger, timeout, .. } => {
            set("enable.idempotence", &true);
            set("partitioner", &"murmur2_random");
            set("linger.ms", &(linger.as_secs_f64() * 1000.0));
            set("message.timeout.ms", &timeout.as_millis());
            // This limits a request's whole transfer. The other half is for a second try.
            let transfer = (settings.publish_timeout / 2).as_millis().clamp(5000, 300_000);
            set("socket.timeout.ms", &transfer);
            // The app and the topic have their own limits, and a dead letter must always fit.
            set("message.max.bytes", &1_000_000_000);
            set("queue.buffering.max.messages", &0);
        }
        Role::Reader(Reader { group, wait, timeout, reports_end, .. }) => {
            set("group.id", &group);
            set("socket.timeout.ms", &timeout.as_millis());
            set("enable.partition.eof", &reports_end);
            set("enable.auto.commit", &false);
            set("enable.auto.offset.store", &false);
            set("auto.offset.reset", &"error");
            set("fetch.wait.max.ms", &wait.as_millis());
            set("fetch.error.backoff.ms", &50);
            set("fetch.max.bytes", &(2 << 20));
            set("max.partition.fetch.bytes", &(1 << 20));
            set("receive.message.max.bytes", &(settings.max_message_size + 100_000_000));
            set("queued.max.messages.kbytes", &4096);
            set("queued.min.messages", &8000);
            set("fetch.queue.backoff.ms", &5);
        }
        Role::Member { group, assignor, .. } => {
            // A join waits for other members to time out, or to drain.
            let usual_rebalance = settings.lease + Duration::from_secs(5);
            let longest_rebalance = usual_rebalance + settings.drain;
            set("group.id", &group);
            set("group.protocol", &"classic");
            set("partition.assignment.strategy", &assignor);
            set("enable.auto.commit", &false);
            set("session.timeout.ms", &settings.lease.as_millis().min(3_600_000));
            set("heartbeat.interval.ms", &heartbeat_interval(settings).as_millis());
            set("max.poll.interval.ms", &(longest_rebalance.as_millis() * 2).min(86_400_000));
            // A commit waits behind a join. If it times out, the member connects and joins again,
            // which does no harm. The drain is left out, because this is also how long the member
            // waits for a frozen node before it asks another one for its coordinator.
            set("socket.timeout.ms", &usual_rebalance.as_millis().min(300_000));
            // Only this tells a member that its frozen coordinator has been replaced.
            set("coordinator.query.interval.ms", &2000);
        }
    }
    client.extend(config.native.clone());
    if let Role::Producer { batch_size, .. } = role {
        client.set("batch.size", batch_size.to_string());
    }
    let debugs = config.native.contains_key("debug");
    client.set_log_level(if debugs { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Notice });
    client.create_with_context(context).map_err(|error| match error {
        // The rest of this error is the setting's value, which may be a secret.
        KafkaError::ClientConfig(_, why, ..) | KafkaError::ClientCreation(why) => {
            invalid(format_args!("the Kafka settings are not valid: {why}"))
        }
        other => failed_to("start a Kafka client", other),
    })
}

pub(crate) fn unavailable(what: impl Display, cause: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("could not {what}: {cause}"))
}

/// [`unavailable`] for a cause that is kept as the error's source.
pub(crate) fn failed_to(what: impl Display, cause: impl Into<BoxError>) -> Error {
    let cause = cause.into();
    unavailable(what, &cause).with_source(cause)
}

/// Asks until there is an answer or [`LOOKUP_TIMEOUT`] is over, giving `ask` the time that is left.
///
/// For a moment after a topic's creation or a broker's restart, leaders and coordinators refuse.
pub(crate) fn look_up<T>(ask: impl FnMut(Duration) -> Result<T>) -> Result<T> {
    look_up_within(LOOKUP_TIMEOUT, ask)
}

/// [`look_up`] with another time limit.
pub(crate) fn look_up_within<T>(
    limit: Duration,
    mut ask: impl FnMut(Duration) -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let left = || deadline.saturating_duration_since(Instant::now());
    let mut pause = Duration::from_millis(2);
    loop {
        match ask(left()) {
            Err(error) if error.kind() == ErrorKind::Unavailable && left() > pause * 2 => {}
            outcome => return outcome,
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

pub(crate) fn partition_list<'a>(
    partitions: impl IntoIterator<Item = (&'a PartitionId, Offset)>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in partitions {
        // Only a negative offset is refused, which leaves none.
        let _ = list.add_partition(topic, *partition).set_offset(offset);
    }
    list
}

/// A change to what a member holds, which the group waits to have [`acknowledge`]d.
pub(crate) struct Rebalance {
    pub is_assignment: bool,
    /// The group has already gone on without this member.
    pub is_lost: bool,
    pub partitions: Vec<PartitionId>,
}

/// Keeps what a client reports through callbacks, for the thread that polls it.
#[derive(Default)]
pub(crate) struct Observer {
    trouble: Mutex<Option<(RDKafkaErrorCode, String)>>,
    has_timed_out: AtomicBool,
    has_lost_connection: AtomicBool,
    /// It is woken at each error, and whenever a connection fails or a request times out.
    pub on_trouble: ThreadWaker,
    rebalances: Mutex<VecDeque<Rebalance>>,
    /// A poll ended with a callback, so the queue may hold more.
    was_called: AtomicBool,
    is_closing: AtomicBool,
}

impl Observer {
    /// The latest error since the last call.
    pub fn take_trouble(&self) -> Option<(RDKafkaErrorCode, String)> {
        self.trouble.lock().take()
    }

    /// Whether a fetch has timed out since the last call.
    pub fn take_timeout(&self) -> bool {
        self.has_timed_out.swap(false, Relaxed)
    }

    /// Whether a connection has failed, or could not be made, since the last call.
    pub fn take_lost_connection(&self) -> bool {
        self.has_lost_connection.swap(false, Relaxed)
    }

    pub fn take_rebalance(&self) -> Option<Rebalance> {
        self.rebalances.lock().pop_front()
    }

    /// From now on rebalances are acknowledged at once.
    pub fn close(&self) {
        self.is_closing.store(true, Relaxed);
    }
}

impl ClientContext for Observer {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        self.was_called.store(true, Relaxed);
        tracing::debug!(target: "librdkafka", "{facility}: {message}");
        // librdkafka reports a timeout only in its log, whether of a request or of connecting.
        if facility == "REQTMOUT" && message.contains("Timed out FetchRequest") {
            self.has_timed_out.store(true, Relaxed);
        }
        if matches!(facility, "REQTMOUT" | "FAIL") {
            self.has_lost_connection.store(true, Relaxed);
            self.on_trouble.wake();
        }
    }

    fn stats_raw(&self, _: &[u8]) {
        self.was_called.store(true, Relaxed);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown);
        let mut trouble = self.trouble.lock();
        // That all brokers are down says less than the error before it, which says why.
        if code != RDKafkaErrorCode::AllBrokersDown || trouble.is_none() {
            *trouble = Some((code, reason.into()));
        }
        self.on_trouble.wake();
    }
}

impl ConsumerContext for Observer {
    fn rebalance(&self, member: &Consumer, what: RDKafkaRespErr, list: &mut TopicPartitionList) {
        self.was_called.store(true, Relaxed);
        let is_assignment = what == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        if self.is_closing.load(Relaxed) {
            // A failure here changes nothing: the member is leaving.
            let _ = acknowledge(member, is_assignment);
            return;
        }
        let partitions =
            list.elements().iter().map(|e| (e.topic().into(), e.partition())).collect();
        let is_lost = member.assignment_lost();
        self.rebalances.lock().push_back(Rebalance { is_assignment, is_lost, partitions });
    }
}

/// Lets a rebalance go on. The member assigns itself nothing, as another client does the reading.
pub(crate) fn acknowledge(member: &Consumer, is_assignment: bool) -> KafkaResult<()> {
    let nothing = TopicPartitionList::new();
    match (member.rebalance_protocol(), is_assignment) {
        (RebalanceProtocol::Cooperative, true) => member.incremental_assign(&nothing),
        (RebalanceProtocol::Cooperative, false) => member.incremental_unassign(&nothing),
        (_, true) => member.assign(&nothing),
        (_, false) => member.unassign(),
    }
}

/// The next record or error, or `None` only if the client's queue is empty.
pub(crate) fn poll_now(consumer: &Consumer) -> Option<KafkaResult<BorrowedMessage<'_>>> {
    let was_called = &consumer.context().was_called;
    loop {
        match consumer.poll(Duration::ZERO) {
            None if was_called.swap(false, Relaxed) => {}
            polled => return polled,
        }
    }
}

/// Whether a reader must be replaced to get past `error`. librdkafka recovers from the others.
pub(crate) fn ends_reader(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        error.rdkafka_error_code(),
        Some(AutoOffsetReset | LogTruncation | UnknownPartition | UnknownTopic | Fatal)
    ) || matches!(error, KafkaError::MessageConsumptionFatal(_))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_outlasts_passing_errors_and_ends_at_a_lasting_one() {
        let mut answers = [Err(unavailable("ask", "no leader")), Ok(7)].into_iter();
        assert_eq!(look_up(|_| answers.next().unwrap()).unwrap(), 7);

        let mut answers = [Err(invalid("not allowed")), Ok(7)].into_iter();
        let refusal = look_up(|_| answers.next().unwrap()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidConfig);
    }
}
