//! An empty broker for each run.

use std::{
    collections::HashMap,
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use futures::executor::block_on;
use postroad_testbed::{Kafka, Proxy, Redis, RedisCluster};
use postroad_workload::{Result, Server};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication, TopicResult},
    client::DefaultClientContext,
};

use crate::plan::Broker;

const DELAY: Duration = Duration::from_millis(1);
const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Where a contender finds its broker.
#[derive(Clone, Default)]
pub struct Endpoint {
    pub url: String,
    pub pids: Vec<u32>,
    /// The authority that signed the broker's certificate.
    pub ca: Option<PathBuf>,
}

/// Redis is started anew for each run. Kafka is slow to start and to warm, so it is emptied.
#[derive(Default)]
pub struct Servers {
    kafkas: HashMap<Server, Result<WarmKafka>>,
}

impl Servers {
    /// Runs `work` on an empty broker. On Kafka, `topics` are created first, with their partitions.
    pub fn with_broker<T>(
        &mut self,
        broker: Broker,
        server: Server,
        topics: &[(String, i32)],
        work: impl FnOnce(&Endpoint) -> Result<T>,
    ) -> Result<T> {
        match broker {
            Broker::Memory if server != Server::Plain => Err("memory has no such server".into()),
            Broker::Memory => {
                work(&Endpoint { url: "memory://bench".into(), ..Default::default() })
            }
            Broker::Redis => with_redis(server, work),
            Broker::Kafka => {
                let kafka = self.kafkas.entry(server).or_insert_with(|| WarmKafka::start(server));
                let kafka = kafka.as_ref().map_err(|error| format!("Kafka did not start: {error}"));
                kafka?.with_topics(topics, work)
            }
        }
    }
}

fn with_redis<T>(server: Server, work: impl FnOnce(&Endpoint) -> Result<T>) -> Result<T> {
    if server == Server::Cluster {
        let cluster = RedisCluster::start();
        let pids = cluster.nodes().iter().map(Redis::pid).collect();
        let url = format!("redis+cluster://{}", cluster.addresses());
        return work(&Endpoint { url, pids, ca: None });
    }
    let redis = if server == Server::Tls { Redis::tls() } else { Redis::start() };
    let ca = (server == Server::Tls).then(|| redis.ca_path().to_owned());
    let proxy = (server == Server::Delayed).then(|| Proxy::start(redis.port()));
    let url = proxy.as_ref().map_or(redis.url(), |proxy| {
        proxy.delay(DELAY);
        format!("redis://{}", proxy.address())
    });
    work(&Endpoint { url, pids: vec![redis.pid()], ca })
}

struct WarmKafka {
    endpoint: Endpoint,
    admin: AdminClient<DefaultClientContext>,
    kafka: Kafka,
}

impl WarmKafka {
    fn start(server: Server) -> Result<Self> {
        // Otherwise a run's files are deleted a minute later, during another's.
        let builder = Kafka::builder().full_speed().long_lived();
        let builder = builder.property("log.segment.delete.delay.ms", "1");
        let kafka = match server {
            Server::Plain => builder.start(),
            Server::Delayed => builder.behind_proxy().start(),
            Server::Tls => builder.sasl_ssl().start(),
            Server::Cluster => return Err("only Redis is run as a cluster".into()),
        };
        let mut url = kafka.url();
        match server {
            Server::Delayed => kafka.proxy().delay(DELAY),
            Server::Tls => url += &tls_options(&kafka),
            _ => {}
        }
        let direct = format!("kafka://{}", kafka.direct_address());
        let warm = Self {
            endpoint: Endpoint { url, pids: vec![kafka.pid()], ca: None },
            admin: admin(&kafka)?,
            kafka,
        };
        for (job, topics) in crate::launch::kafka_warm_up(&direct)? {
            warm.with_topics(&topics, |_| job.run().map(drop))?;
        }
        Ok(warm)
    }

    fn with_topics<T>(
        &self,
        topics: &[(String, i32)],
        work: impl FnOnce(&Endpoint) -> Result<T>,
    ) -> Result<T> {
        let options = AdminOptions::new().operation_timeout(Some(ADMIN_TIMEOUT));
        let new =
            topics.iter().map(|(name, n)| NewTopic::new(name, *n, TopicReplication::Fixed(1)));
        if !topics.is_empty() {
            check(block_on(self.admin.create_topics(&new.collect::<Vec<_>>(), &options))?)?;
        }
        topics.iter().try_for_each(|(name, partitions)| self.await_leaders(name, *partitions))?;
        let result = work(&self.endpoint);
        let metadata = self.admin.inner().fetch_metadata(None, ADMIN_TIMEOUT)?;
        let names = metadata.topics().iter().map(|topic| topic.name());
        let ours: Vec<_> = names.filter(|name| !name.starts_with("__")).collect();
        if !ours.is_empty() {
            check(block_on(self.admin.delete_topics(&ours, &options))?)?;
        }
        result
    }

    /// A new partition has no leader for a moment, and one peer fails to start then.
    fn await_leaders(&self, topic: &str, partitions: i32) -> Result {
        let began = Instant::now();
        loop {
            // A client that once found the topic unknown goes on saying so.
            let client = admin(&self.kafka)?;
            let ask = |partition| client.inner().fetch_watermarks(topic, partition, ADMIN_TIMEOUT);
            match (0..partitions).find_map(|partition| ask(partition).err()) {
                None => return Ok(()),
                Some(_) if began.elapsed() < ADMIN_TIMEOUT => sleep(Duration::from_millis(20)),
                Some(error) => return Err(format!("topic {topic}: {error}").into()),
            }
        }
    }
}

fn admin(kafka: &Kafka) -> Result<AdminClient<DefaultClientContext>> {
    Ok(ClientConfig::new().set("bootstrap.servers", kafka.direct_address()).create()?)
}

fn tls_options(kafka: &Kafka) -> String {
    format!(
        "?security.protocol=SASL_SSL&sasl.mechanism=PLAIN&sasl.username={}&sasl.password={}\
         &ssl.ca.location={}",
        Kafka::USER,
        Kafka::PASSWORD,
        kafka.ca_path().display()
    )
}

fn check(results: Vec<TopicResult>) -> Result {
    match results.into_iter().find_map(|result| result.err()) {
        Some((topic, code)) => Err(format!("topic {topic}: {code}").into()),
        None => Ok(()),
    }
}
