//! shove: a consumer of single messages, or with `batch` its batch consumer.

use std::{future::pending, time::Duration};

use postroad_workload::{
    Contender, Job, Order, Result, Role, handle, handle_all, job, spawn_vital,
};
use shove::{
    Backend, BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions,
    HasBatchConsumption, InMemory, Kafka, MessageHandler, MessageMetadata, Outcome, Publisher,
    Redis, TopologyBuilder,
    inmemory::InMemoryConfig,
    kafka::{KafkaCompression, KafkaConfig},
    redis::{RedisConfig, RedisMode},
};

const BATCH_AGE: Duration = Duration::from_millis(5);

shove::define_topic!(Orders, Order, TopologyBuilder::new(&job().name).build());

struct Handler;

impl MessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle(&self, order: Order, _: MessageMetadata, (): &()) -> Outcome {
        handle(&order).await;
        Outcome::Ack
    }
}

impl BatchMessageHandler<Orders> for Handler {
    type Context = ();

    async fn handle_batch(&self, batch: Vec<(Order, MessageMetadata)>, (): &()) -> Outcome {
        handle_all(batch.iter().map(order_of)).await;
        Outcome::Ack
    }
}

fn order_of((order, _): &(Order, MessageMetadata)) -> &Order {
    order
}

pub(crate) trait Configured: Backend + HasBatchConsumption {
    fn config(job: &Job) -> Result<Self::Config>;
}

impl Configured for Redis {
    fn config(job: &Job) -> Result<RedisConfig> {
        Ok(RedisConfig::new(RedisMode::Standalone { url: job.url.clone() }))
    }
}

impl Configured for Kafka {
    /// Its producer is always idempotent, and its consumer takes no options of librdkafka's.
    fn config(job: &Job) -> Result<KafkaConfig> {
        let mut config = KafkaConfig::new(job.scheme_and_address().1);
        for (name, value) in &job.settings.producer {
            config = match (name.as_str(), value.as_str()) {
                ("linger.ms", _) => config.with_producer_linger_ms(value.parse()?),
                ("batch.size", _) => config.with_producer_batch_size(value.parse()?),
                ("compression.type", "lz4") => {
                    config.with_producer_compression(KafkaCompression::Lz4)
                }
                _ => return Err(format!("shove cannot set {name}={value}").into()),
            };
        }
        Ok(config)
    }
}

impl Configured for InMemory {
    fn config(_: &Job) -> Result<InMemoryConfig> {
        Ok(InMemoryConfig::default())
    }
}

pub(crate) struct Shove<B: Backend> {
    publisher: Publisher<B>,
    _broker: Broker<B>,
}

impl<B: Configured> Contender for Shove<B> {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        let broker = Broker::<B>::new(B::config(job)?).await?;
        broker.topology().declare::<Orders>().await?;
        if role.handles() {
            for _ in 0..job.settings.consumers.unwrap_or(1) {
                consume(&broker, job)?;
            }
        }
        Ok(Self { publisher: broker.publisher().await?, _broker: broker })
    }

    async fn send(&self, order: &Order) -> Result {
        Ok(self.publisher.publish::<Orders>(order).await?)
    }
}

fn consume<B: Configured>(broker: &Broker<B>, job: &Job) -> Result {
    if let Some(size) = job.settings.batch {
        let options =
            BatchConsumerOptions::new().with_max_batch_size(size).with_max_batch_age(BATCH_AGE);
        let consumer = broker.batch_consumer();
        spawn_vital(async move { consumer.run::<Orders, _>(Handler, (), options).await });
        return Ok(());
    }
    let mut options = ConsumerOptions::new();
    if let Some(at_once) = job.settings.concurrency {
        options = options.with_prefetch_count(at_once.try_into()?);
    }
    let mut supervisor = broker.consumer_supervisor();
    supervisor.register::<Orders, _>(Handler, options)?;
    tokio::spawn(supervisor.run_until_timeout(pending(), Duration::ZERO));
    Ok(())
}
