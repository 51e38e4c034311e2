//! `rdkafka`, used directly. Its options are in `plan.toml`.

use std::{collections::BTreeMap, time::Duration};

use postroad_workload::{
    Contender, Job, Order, Result, Role, Settings, fail, handle, handle_reply, job,
};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::{Header, Headers},
    producer::{FutureProducer, FutureRecord},
};
use tokio::{
    runtime::Handle,
    sync::{Mutex, mpsc},
};

/// What Postroad writes beside each payload.
const STAMP: &str = "1 order.created orders 1767225600000 019b76da-a800-7c3e-9d41-5f0b2a6c8e17";
const POLL: Duration = Duration::from_millis(100);

fn config(job: &Job, options: &BTreeMap<String, String>) -> ClientConfig {
    let mut config: ClientConfig = options.clone().into_iter().collect();
    config.set("bootstrap.servers", job.scheme_and_address().1);
    config
}

fn consumer(job: &Job) -> Result<BaseConsumer> {
    let mut config = config(job, &job.settings.consumer);
    Ok(config.set("group.id", &job.name).set("auto.offset.reset", "earliest").create()?)
}

async fn produce(producer: &FutureProducer, topic: &str, order: &Order) -> Result {
    let json = serde_json::to_vec(order)?;
    let Settings { keys, headers, .. } = job().settings;
    let key = keys.map(|keys| (order.id % keys).to_string());
    let mut record = FutureRecord { key: key.as_ref(), ..FutureRecord::to(topic).payload(&json) };
    for _ in 0..headers {
        let all = record.headers.take().unwrap_or_default();
        record.headers = Some(all.insert(Header { key: "postroad-message", value: Some(STAMP) }));
    }
    producer.send(record, Duration::MAX).await.map_err(|(error, _)| error)?;
    Ok(())
}

fn decode(message: &impl Message) -> Result<Order> {
    Ok(serde_json::from_slice(message.payload().unwrap_or_default())?)
}

/// Gives a loop that blocks in `poll` a thread of its own.
fn on_own_thread<F: Future<Output = Result>>(work: impl FnOnce() -> F + Send + 'static) {
    let runtime = Handle::current();
    std::thread::spawn(move || runtime.block_on(work()).unwrap_or_else(|error| fail(error)));
}

/// A loop that handles one record at a time, and stores offsets only for what it has handled.
pub(crate) struct Events {
    topic: &'static str,
    producer: FutureProducer,
}

impl Contender for Events {
    async fn start(job: &'static Job, role: Role) -> Result<Self> {
        if role.handles() {
            let consumer = consumer(job)?;
            consumer.subscribe(&[&job.name])?;
            on_own_thread(|| consume(consumer, job));
        }
        Ok(Self { topic: &job.name, producer: config(job, &job.settings.producer).create()? })
    }

    async fn send(&self, order: &Order) -> Result {
        produce(&self.producer, self.topic, order).await
    }
}

async fn consume(consumer: BaseConsumer, job: &Job) -> Result {
    loop {
        let mut last_offsets = BTreeMap::new();
        for _ in 0..job.settings.batch.unwrap_or(1) {
            let Some(message) = consumer.poll(POLL).transpose()? else { break };
            if job.settings.headers > 0 {
                message.headers().and_then(|all| all.try_get(0)).ok_or("a header is missing")?;
            }
            handle(&decode(&message)?).await;
            last_offsets.insert(message.partition(), message.offset());
        }
        for (partition, offset) in last_offsets {
            consumer.store_offset(&job.name, partition, offset)?;
        }
    }
}

/// Two produce-and-fetch hops, there and back, for one caller.
pub(crate) struct Hops {
    topic: &'static str,
    producer: FutureProducer,
    replies: Mutex<mpsc::UnboundedReceiver<Order>>,
}

impl Contender for Hops {
    async fn start(job: &'static Job, _: Role) -> Result<Self> {
        let producer: FutureProducer = config(job, &job.settings.producer).create()?;
        let (responder, reply_topic) = (producer.clone(), format!("{}.reply", job.name));
        let (arrived, replies) = mpsc::unbounded_channel();
        read_partition(job, &reply_topic, move |reply| Ok(arrived.send(reply)?))?;
        read_partition(job, &job.name, move |request| {
            let json = serde_json::to_vec(&request)?;
            let record = FutureRecord::<(), _>::to(&reply_topic).payload(&json);
            // The caller's getting it is the confirmation.
            drop(responder.send_result(record).map_err(|(error, _)| error)?);
            Ok(())
        })?;
        Ok(Self { topic: &job.name, producer, replies: Mutex::new(replies) })
    }

    async fn send(&self, order: &Order) -> Result {
        let mut replies = self.replies.lock().await;
        produce(&self.producer, self.topic, order).await?;
        handle_reply(order, &replies.recv().await.ok_or("the reader of replies has ended")?)
    }
}

fn read_partition(
    job: &Job,
    topic: &str,
    each: impl Fn(Order) -> Result + Send + 'static,
) -> Result {
    let (consumer, mut partition) = (consumer(job)?, TopicPartitionList::new());
    partition.add_partition_offset(topic, 0, Offset::Beginning)?;
    consumer.assign(&partition)?;
    on_own_thread(async move || consumer.iter().try_for_each(|message| each(decode(&message?)?)));
    Ok(())
}
