//! Brokers, and clients that know nothing of Postroad.

use std::{
    collections::BTreeMap,
    io::Write,
    sync::{
        Arc, LazyLock, Once,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::try_join_all;
use postroad::{Admin, App, AppBuilder, Bytes, Context, Counter, HandlerError, Router};
use postroad_core::Outlet;
use postroad_kafka::KafkaTransport;
use postroad_testbed::{Kafka, LIMIT, eventually, eventually_async};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{
        AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication,
    },
    client::DefaultClientContext,
    config::FromClientConfig,
    consumer::{BaseConsumer, Consumer},
    producer::{FutureProducer, FutureRecord},
};
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

/// Few partitions, since the tests make hundreds of topics.
pub fn transport(kafka: &Kafka) -> KafkaTransport {
    KafkaTransport::new(&kafka.url()).unwrap().partitions(4).request_partitions(2)
}

/// Undoes a harm when it is dropped, and so even if the test panics.
#[must_use]
pub struct OnDrop<'a>(Box<dyn Fn() + 'a>);

impl<'a> OnDrop<'a> {
    pub fn new(undo: impl Fn() + 'a) -> Self {
        Self(Box::new(undo))
    }
}

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        self.0();
    }
}

/// The one broker that tests may disturb, for one test at a time. Its proxy is healed for each.
pub struct Disturbed {
    pub kafka: &'static Kafka,
    _turn: MutexGuard<'static, ()>,
}

impl Disturbed {
    pub async fn take() -> Self {
        static KAFKA: LazyLock<Kafka> = LazyLock::new(|| Kafka::builder().behind_proxy().start());
        static TURN: Mutex<()> = Mutex::const_new(());
        let _turn = TURN.lock().await;
        KAFKA.proxy().heal();
        Self { kafka: &KAFKA, _turn }
    }
}

/// A broker with TLS and passwords.
pub fn secured() -> &'static Kafka {
    static KAFKA: LazyLock<Kafka> =
        LazyLock::new(|| Kafka::builder().sasl_ssl().long_lived().start());
    &KAFKA
}

/// rdkafka alone, on the broker's plain listener.
pub struct Raw<'a>(pub &'a Kafka);

impl Raw<'_> {
    pub fn client<T: FromClientConfig>(&self, settings: &[(&str, &str)]) -> T {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.0.direct_address());
        config.extend(settings.iter().map(|&(name, value)| (name.into(), value.into())));
        config.create().unwrap()
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client(&[])
    }

    pub fn topics(&self, namespace: &str) -> Vec<String> {
        let all = self.client::<BaseConsumer>(&[]).fetch_metadata(None, LIMIT).unwrap();
        within(namespace, all.topics().iter().map(|topic| topic.name()))
    }

    pub fn partition_counts(&self, namespace: &str) -> BTreeMap<String, usize> {
        let all = self.client::<BaseConsumer>(&[]).fetch_metadata(None, LIMIT).unwrap();
        let prefix = format!("{namespace}.");
        let own = all.topics().iter().filter(|topic| topic.name().starts_with(&prefix));
        own.map(|topic| (topic.name().into(), topic.partitions().len())).collect()
    }

    pub fn groups(&self, namespace: &str) -> Vec<String> {
        let all = self.client::<BaseConsumer>(&[]).fetch_group_list(None, LIMIT).unwrap();
        within(namespace, all.groups().iter().map(|group| group.name()))
    }

    pub fn members(&self, group: &str) -> Vec<String> {
        let found = self.client::<BaseConsumer>(&[]).fetch_group_list(Some(group), LIMIT).unwrap();
        let groups = found.groups().iter().filter(|group| group.state() == "Stable");
        groups.flat_map(|group| group.members()).map(|member| member.id().into()).collect()
    }

    /// Removes the records of a topic's first partition below `offset`, as retention would.
    pub async fn delete_records(&self, topic: &str, offset: i64) {
        let mut below = TopicPartitionList::new();
        below.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
        self.admin().delete_records(&below, &patient()).await.unwrap();
    }

    /// Removes a group with its commits, as their expiry would.
    pub async fn delete_group(&self, group: &str) {
        let admin = self.admin();
        let is_deleted =
            async || admin.delete_groups(&[group], &patient()).await.unwrap()[0].is_ok();
        eventually_async("the group is empty and deleted", is_deleted).await;
    }

    pub async fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        new.config.extend(settings);
        let created = self.admin().create_topics([&new], &patient()).await.unwrap();
        assert!(created.iter().all(Result::is_ok), "{created:?}");
        let client: BaseConsumer = self.client(&[]);
        let is_led =
            |partition| client.fetch_watermarks(topic, partition, Duration::from_secs(1)).is_ok();
        eventually("the topic has leaders", || (0..partitions).all(is_led)).await;
    }

    pub async fn delete(&self, topics: &[String]) {
        let names: Vec<_> = topics.iter().map(String::as_str).collect();
        let deleted = self.admin().delete_topics(&names, &patient()).await.unwrap();
        assert!(deleted.iter().all(Result::is_ok), "{deleted:?}");
    }

    /// Replaces all of a topic's settings with this one.
    pub async fn configure(&self, topic: &str, name: &str, value: &str) {
        let (admin, topic) = (self.admin(), ResourceSpecifier::Topic(topic));
        admin.alter_configs([&AlterConfig::new(topic).set(name, value)], &patient()).await.unwrap();
        let is_set = || async {
            let described = admin.describe_configs([&topic], &patient()).await.unwrap();
            described[0].as_ref().unwrap().get(name).unwrap().value.as_deref() == Some(value)
        };
        eventually_async("the broker has the setting", is_set).await;
    }

    /// What `group` has committed for a partition: the offset and its metadata.
    pub fn commit_of(&self, group: &str, topic: &str, partition: i32) -> (Option<i64>, String) {
        let mut asked = TopicPartitionList::new();
        asked.add_partition(topic, partition);
        let client: BaseConsumer = self.client(&[("group.id", group)]);
        let found = client.committed_offsets(asked, LIMIT).unwrap();
        let commit = &found.elements()[0];
        (commit.offset().to_raw().filter(|&offset| offset >= 0), commit.metadata().into())
    }

    pub async fn produce(&self, record: FutureRecord<'_, [u8], [u8]>) {
        self.client::<FutureProducer>(&[]).send(record, LIMIT).await.unwrap();
    }
}

pub fn patient() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(LIMIT)).operation_timeout(Some(LIMIT))
}

fn within<'a>(namespace: &str, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let prefix = format!("{namespace}.");
    names.filter(|name| name.starts_with(&prefix)).map(String::from).collect()
}

/// A namespace, or the name of an external topic, that no other test has.
pub fn fresh_name() -> String {
    format!("k{:012x}", fastrand::u64(..) >> 16)
}

pub fn app(service: &str, namespace: &str, transport: KafkaTransport) -> AppBuilder {
    keep_log();
    App::builder(service)
        .namespace(namespace)
        .transport(transport)
        .call_timeout(LIMIT)
        .publish_timeout(LIMIT)
}

pub async fn stop(apps: impl IntoIterator<Item = App>) {
    try_join_all(apps.into_iter().map(App::shutdown)).await.unwrap();
}

/// How many events of `source` wait for `service`, as the status of all services has it.
pub async fn backlog(app: &App, service: &str, source: &str) -> u64 {
    let services = Admin::new(&app.client()).status().await.unwrap();
    let backlogs =
        services.iter().filter(|own| own.service == service).flat_map(|own| &own.backlogs);
    backlogs.filter(|own| own.source == source).map(|own| own.unread + own.in_hand).sum()
}

static LOG: parking_lot::Mutex<Vec<String>> = parking_lot::Mutex::new(Vec::new());

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        // The test harness shows it if the test fails.
        eprint!("{text}");
        LOG.lock().push(text.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn keep_log() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| tracing_subscriber::fmt().with_writer(|| LogWriter).init());
}

/// How many lines that hold all of `words` the apps of this process have logged.
pub fn logged(words: &[&str]) -> usize {
    LOG.lock().iter().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

pub fn count(app: &App, counter: Counter) -> u64 {
    Outlet::of(&app.client()).unwrap().identity().counters.get(counter)
}

/// A handler that counts its starts, and ends once it is let go.
#[derive(Clone, Default)]
pub struct Latch {
    started: Arc<AtomicUsize>,
    pub open: CancellationToken,
}

impl Latch {
    pub async fn pass(self) -> Result<(), HandlerError> {
        self.started.fetch_add(1, SeqCst);
        self.open.cancelled().await;
        Ok(())
    }

    pub fn started(&self) -> usize {
        self.started.load(SeqCst)
    }
}

/// What handlers were given, in order.
#[derive(Clone, Default)]
pub struct Seen(Arc<parking_lot::Mutex<Vec<(Context, Bytes)>>>);

impl Seen {
    /// Notes the events that match `pattern`.
    pub fn events(&self, pattern: &str) -> Router {
        let seen = self.clone();
        Router::new().event(pattern, move |context: Context, body: Bytes| {
            seen.note(context, body);
            async { Ok::<_, HandlerError>(()) }
        })
    }

    /// Notes `job.added`, and echoes `job.ask`.
    pub fn worker(&self) -> Router {
        self.events("job.added").request("job.ask", async |body: Bytes| Ok::<_, HandlerError>(body))
    }

    pub fn note(&self, context: Context, body: Bytes) {
        self.0.lock().push((context, body));
    }

    pub fn all(&self) -> Vec<(Context, Bytes)> {
        self.0.lock().clone()
    }

    pub fn bodies(&self) -> Vec<String> {
        self.all().iter().map(|(_, body)| String::from_utf8_lossy(body).into()).collect()
    }

    pub async fn until(&self, count: usize) -> Vec<(Context, Bytes)> {
        eventually(&format!("{count} events are handled"), || self.0.lock().len() >= count).await;
        self.all()
    }

    /// The first emit that is confirmed is handled, a call is answered, and the app is ready.
    pub async fn assert_working(&self, app: &App, word: &'static str) {
        let (client, body) = (app.client(), Bytes::from(word));
        let is_confirmed = || async { client.emit("job.added", body.clone()).await.is_ok() };
        eventually_async("an emit is confirmed", is_confirmed).await;
        eventually(&format!("{word:?} is handled"), || {
            self.bodies().iter().any(|seen| seen == word)
        })
        .await;
        let call =
            || client.send_as::<Bytes>("job.ask", body.clone()).timeout(Duration::from_secs(10));
        eventually_async("a call is answered", || async {
            call().await.is_ok_and(|echo| echo == body)
        })
        .await;
        eventually("the app is ready", || app.health().is_ready()).await;
    }
}
