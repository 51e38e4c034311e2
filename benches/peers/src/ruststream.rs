//! ruststream: a handler of single messages, or with `batch` of slices.

use std::{
    num::NonZeroUsize,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use postroad_workload::{Contender, Job, Order, Result, Role, handle, handle_all, job};
use ruststream::{
    memory::{MemoryBroker, MemoryPublish, MemoryPublisher, MemorySource},
    prelude::*,
};
use ruststream_fred::{
    RedisBroker, RedisPublish, RedisPublisher, RedisStream, StreamStart,
    pipeline::RedisPipelineSteps,
};
use ruststream_rdkafka::{
    Commit, KafkaBroker, KafkaPublish, KafkaPublisher, KafkaTopic, StartOffset,
};
use serde::Serialize;

#[derive(Serialize)]
#[serde(transparent)]
struct Sent<'a>(&'a Order);

impl OutgoingDestination for Sent<'_> {
    type Form = CallerName;
}

impl MessageHeaders for Sent<'_> {
    type Contract = NoHeaders;
}

/// `#[subscriber]` reads a source's type from its constructor, so settings must follow as a method.
trait ForJob {
    fn for_job(self) -> Self;
}

impl ForJob for RedisStream {
    fn for_job(self) -> Self {
        static CONSUMERS: AtomicUsize = AtomicUsize::new(0);
        let consumer = format!("consumer-{}", CONSUMERS.fetch_add(1, Relaxed));
        self.group(&job().name).consumer(consumer).start_id(StreamStart::Beginning)
    }
}

impl ForJob for KafkaTopic {
    fn for_job(self) -> Self {
        let mut topic = self.group(&job().name).start(StartOffset::Earliest);
        for (name, value) in &job().settings.consumer {
            topic = match (name.as_str(), value.as_str()) {
                ("enable.auto.offset.store", "false") => topic.commit(Commit::Tracked),
                _ => topic.config(name, value),
            };
        }
        topic
    }
}

impl ForJob for MemorySource {
    fn for_job(self) -> Self {
        self
    }
}

fn redis(job: &Job) -> RedisBroker {
    let broker = RedisBroker::standalone(&job.url);
    // Commands that share a connection are written together.
    if job.settings.pipeline { broker.pool(1) } else { broker }
}

fn kafka(job: &Job) -> KafkaBroker {
    let broker = KafkaBroker::new([job.scheme_and_address().1]);
    let options = job.settings.producer.iter();
    options.fold(broker, |broker, (name, value)| broker.producer_config(name, value))
}

fn memory(_: &Job) -> MemoryBroker {
    MemoryBroker::new()
}

/// Mounts a subscription, with the broker's pipelining step if it has one and the job asks for it.
macro_rules! mount {
    ($scope:ident, $subscription:expr) => {{
        $scope.include($subscription);
    }};
    ($scope:ident, $subscription:expr, $pipeline:ident) => {
        if postroad_workload::job().settings.pipeline {
            $scope.include($subscription.$pipeline());
        } else {
            $scope.include($subscription);
        }
    };
}

/// A macro, since handlers, apps and publishers all have the broker in their types.
macro_rules! contender {
    ($module:ident: $source:ident, $policy:ident => $publisher:ident $(, $pipeline:ident)?) => {
        pub(crate) mod $module {
            use super::*;

            #[subscriber($source::new(job().name.as_str()).for_job())]
            async fn single(order: &Order) -> HandlerOutcome {
                handle(order).await;
                HandlerOutcome::ack()
            }

            #[subscriber($source::new(job().name.as_str()).for_job())]
            async fn batched(orders: &[Order]) -> HandlerOutcome {
                handle_all(orders).await;
                HandlerOutcome::ack()
            }

            pub(crate) struct Service($publisher);

            impl Contender for Service {
                async fn start(job: &'static Job, role: Role) -> Result<Self> {
                    let settings = &job.settings;
                    let consumers = if role.handles() { settings.consumers.unwrap_or(1) } else { 0 };
                    let batch = settings.batch.and_then(NonZeroUsize::new);
                    let workers = settings.concurrency.and_then(NonZeroUsize::new);
                    let broker = $module(job).bindable();
                    let egress = broker.bind($policy::default());
                    let app = RustStream::new(AppInfo::new("bench", "1"));
                    let app = app.with_broker(broker, |scope| {
                        for _ in 0..consumers {
                            match (batch, workers) {
                                (None, None) => mount!(scope, single $(, $pipeline)?),
                                (None, Some(n)) => mount!(scope, single.workers(n) $(, $pipeline)?),
                                (Some(size), None) => mount!(scope, batched.batch(size) $(, $pipeline)?),
                                (Some(size), Some(n)) => {
                                    mount!(scope, batched.batch(size).workers(n) $(, $pipeline)?)
                                }
                            }
                        }
                    });
                    let running = Box::leak(Box::new(app.start().await?));
                    Ok(Self(running.publisher(egress).await?))
                }

                async fn send(&self, order: &Order) -> Result {
                    Ok(self.0.message(&Sent(order)).to(job().name.as_str()).publish().await?)
                }
            }
        }
    };
}

contender!(redis: RedisStream, RedisPublish => RedisPublisher, pipeline);
contender!(kafka: KafkaTopic, KafkaPublish => KafkaPublisher);
contender!(memory: MemorySource, MemoryPublish => MemoryPublisher);
