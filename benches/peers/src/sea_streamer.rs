//! sea-streamer, which has consumers but no handlers: the loops are the user's.
//!
//! By default it acknowledges by itself, whether or not a message was handled. With `batch` the
//! loops acknowledge what they have handled.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::FutureExt;
use postroad_workload::{
    Contender, Job, Order, Result, Role, Settings, handle, handle_all, spawn_vital,
};
use sea_streamer_kafka::{
    AutoOffsetReset, KafkaConsumer, KafkaConsumerOptions, KafkaProducer, KafkaProducerOptions,
    KafkaStreamer,
};
use sea_streamer_redis::{
    AutoCommit, AutoStreamReset, RedisConsumer, RedisConsumerOptions, RedisProducer, RedisStreamer,
};
use sea_streamer_types::{
    Buffer, Consumer, ConsumerGroup, ConsumerId, ConsumerMode, ConsumerOptions, Message, Producer,
    StreamKey, Streamer,
};
use tokio::sync::Semaphore;

fn decode(message: &impl Message) -> Result<Order> {
    Ok(serde_json::from_slice(message.message().as_bytes())?)
}

pub(crate) struct OnRedis(RedisProducer);

impl Contender for OnRedis {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        let streamer = RedisStreamer::connect(job.url.parse()?, Default::default()).await?;
        let stream = StreamKey::new(&job.name)?;
        for number in (0..job.settings.consumers.unwrap_or(1)).filter(|_| role.handles()) {
            let mut options = RedisConsumerOptions::new(ConsumerMode::LoadBalanced);
            options
                .set_consumer_group(ConsumerGroup::new(&job.name))?
                .set_consumer_id(ConsumerId::new(format!("consumer-{number}")))
                .set_auto_stream_reset(AutoStreamReset::Earliest)
                .set_mkstream(true);
            if let Some(size) = job.settings.batch {
                options
                    .set_batch_size(size)
                    .set_auto_commit(AutoCommit::Rolling)
                    .set_auto_commit_interval(Duration::from_millis(10));
            }
            let consumer = streamer.create_consumer(&[stream.clone()], options).await?;
            match job.settings.concurrency {
                Some(at_once) => spawn_vital(spawn_each_from_redis(Arc::new(consumer), at_once)),
                None => spawn_vital(consume_redis(consumer, job.settings.batch.is_some())),
            }
        }
        Ok(Self(streamer.create_producer(stream, Default::default()).await?))
    }

    async fn send(&self, order: &Order) -> Result {
        self.0.send(serde_json::to_vec(order)?.as_slice())?.await?;
        Ok(())
    }
}

async fn consume_redis(consumer: RedisConsumer, acknowledges: bool) -> Result {
    loop {
        let message = consumer.next().await?;
        handle(&decode(&message)?).await;
        if acknowledges {
            consumer.ack(&message)?;
        }
    }
}

async fn spawn_each_from_redis(consumer: Arc<RedisConsumer>, at_once: usize) -> Result {
    let slots = Arc::new(Semaphore::new(at_once));
    loop {
        let slot = Arc::clone(&slots).acquire_owned().await?;
        let message = consumer.next().await?;
        let (order, consumer) = (decode(&message)?, Arc::clone(&consumer));
        spawn_vital(async move {
            handle(&order).await;
            drop(slot);
            consumer.ack(&message)
        });
    }
}

pub(crate) struct OnKafka(KafkaProducer);

impl Contender for OnKafka {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        let streamer = KafkaStreamer::connect(job.url.parse()?, Default::default()).await?;
        let stream = StreamKey::new(&job.name)?;
        for _ in (0..job.settings.consumers.unwrap_or(1)).filter(|_| role.handles()) {
            let mut options = KafkaConsumerOptions::new(ConsumerMode::LoadBalanced);
            options
                .set_group_id(ConsumerGroup::new(&job.name))
                .set_auto_offset_reset(AutoOffsetReset::Earliest);
            for (name, value) in &job.settings.consumer {
                options.add_custom_option(name, value);
            }
            let consumer = streamer.create_consumer(&[stream.clone()], options).await?;
            spawn_vital(consume_kafka(consumer, stream.clone(), &job.settings));
        }
        let mut options = KafkaProducerOptions::default();
        for (name, value) in &job.settings.producer {
            options.add_custom_option(name, value);
        }
        Ok(Self(streamer.create_producer(stream, options).await?))
    }

    async fn send(&self, order: &Order) -> Result {
        self.0.send(serde_json::to_vec(order)?.as_slice())?.await?;
        Ok(())
    }
}

async fn consume_kafka(
    mut consumer: KafkaConsumer,
    stream: StreamKey,
    settings: &Settings,
) -> Result {
    let Some(size) = settings.batch else {
        loop {
            let order = decode(&consumer.next().await?)?;
            handle(&order).await;
        }
    };
    let mut orders = Vec::with_capacity(size);
    loop {
        let mut last_offsets = BTreeMap::new();
        let mut next = Some(consumer.next().await);
        while let Some(message) = next.transpose()? {
            orders.push(decode(&message)?);
            last_offsets.insert(message.shard_id(), message.sequence());
            next = (orders.len() < size).then(|| consumer.next().now_or_never()).flatten();
        }
        handle_all(&orders).await;
        orders.clear();
        for (partition, offset) in last_offsets {
            consumer.store_offset(&stream, &partition, &offset)?;
        }
    }
}
