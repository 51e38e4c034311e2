//! A group of readers, which is a durable consumer.

use std::time::Duration;

use async_nats::{
    Subject,
    jetstream::{
        ErrorCode,
        consumer::{DeliverPolicy, Info, pull},
        response::Response,
    },
};
use postroad_core::{
    Result, async_trait,
    broker::{Address, Capacity, Outcome, Received, SubscribeOptions, Subscription, Tag, Wait},
};
use serde_json::json;

use crate::{
    failed,
    pull::pull,
    streams::{Streams, consumer_name, until_answered},
};

/// A pull cannot be called off without losing what is on its way, so a stop waits for it.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub(crate) struct Group {
    streams: Streams,
    stream: String,
    consumer: String,
}

impl Group {
    pub fn new(streams: &Streams, address: &Address, group: &str) -> Self {
        let (stream, consumer) = (streams.name_for(address), consumer_name(address, group));
        Self { streams: streams.clone(), stream, consumer }
    }

    /// Creates the consumer, or gives one that exists the hold that is wanted now.
    pub async fn join(&self, address: &Address, how: &SubscribeOptions) -> Result<()> {
        let deliver_policy = match self.info().await? {
            Some(info) if info.config.ack_wait == how.hold => return Ok(()),
            Some(info) => info.config.deliver_policy,
            None => DeliverPolicy::ByStartSequence { start_sequence: how.after + 1 },
        };
        let config = pull::Config {
            durable_name: Some(self.consumer.clone()),
            filter_subject: self.streams.subject_of(address),
            deliver_policy,
            ack_wait: how.hold,
            // The engine bounds what is in flight, and each replica has one pull open.
            max_ack_pending: -1,
            max_waiting: 10_000,
            ..Default::default()
        };
        let created = self.streams.jetstream.create_consumer_on_stream(config, &self.stream).await;
        created.map(drop).map_err(failed)
    }

    pub async fn info(&self) -> Result<Option<Info>> {
        let subject = format!("CONSUMER.INFO.{}.{}", self.stream, self.consumer);
        let nothing = json!({});
        let ask = || self.streams.jetstream.request(subject.clone(), &nothing);
        match until_answered(ask).await.map_err(failed)? {
            Response::Ok(info) => Ok(Some(info)),
            Response::Err { error } if error.error_code() == ErrorCode::CONSUMER_NOT_FOUND => {
                Ok(None)
            }
            Response::Err { error } => Err(failed(error)),
        }
    }

    pub async fn delete(&self) -> Result<()> {
        if self.info().await?.is_some() {
            let jetstream = &self.streams.jetstream;
            jetstream
                .delete_consumer_from_stream(&self.consumer, &self.stream)
                .await
                .map_err(failed)?;
        }
        Ok(())
    }

    /// The server takes a consumer's acknowledgements in order, so its answer to the last covers them all.
    async fn acknowledge(&self, mut verdicts: Vec<(&Tag, &'static str)>) -> Result<()> {
        let client = &self.streams.client;
        let subject = |tag: &Tag| Subject::from_utf8(tag.receipt.clone()).map_err(failed);
        let Some((last, last_verdict)) = verdicts.pop() else { return Ok(()) };
        for (tag, verdict) in verdicts {
            client.publish(subject(tag)?, verdict.into()).await.map_err(failed)?;
        }
        client.request(subject(last)?, last_verdict.into()).await.map(drop).map_err(failed)
    }
}

#[async_trait]
impl Subscription for Group {
    async fn fetch(&self, capacity: Capacity, wait: Wait) -> Result<Vec<Received>> {
        let wait = wait.time_left().min(LONGEST_WAIT);
        let pulled = pull(&self.streams, &self.stream, &self.consumer, capacity, wait).await?;
        Ok(pulled.into_iter().map(|pulled| pulled.received).collect())
    }

    async fn extend(&self, tags: &[Tag]) -> Result<()> {
        self.acknowledge(tags.iter().map(|tag| (tag, "+WPI")).collect()).await
    }

    async fn settle(&self, outcomes: &[(Tag, Outcome)]) -> Result<()> {
        let verdict = |outcome: &Outcome| match outcome {
            Outcome::Done => "+ACK",
            Outcome::Released => "-NAK",
        };
        self.acknowledge(outcomes.iter().map(|(tag, outcome)| (tag, verdict(outcome))).collect())
            .await
    }
}
