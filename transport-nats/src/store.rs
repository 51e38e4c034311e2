//! The store: a stream that keeps each subject's latest message, whose sequence number is the version.

use async_nats::jetstream::{context::PublishErrorKind, message::PublishMessage};
use futures::TryStreamExt;
use postroad_core::{
    Bytes, Result, async_trait,
    broker::{Entry, Store, Version},
};

use crate::{broker::NatsBroker, failed, streams::STORE};

#[async_trait]
impl Store for NatsBroker {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let streams = &self.streams;
        let latest = streams.latest(streams.name(STORE), &streams.subject(STORE, key)).await?;
        Ok(latest.map(|message| Entry { value: message.payload, version: message.sequence }))
    }

    async fn put(
        &self,
        key: &str,
        value: Bytes,
        expected: Option<Version>,
    ) -> Result<Option<Version>> {
        let message = PublishMessage::build().payload(value);
        let message = message.expected_last_subject_sequence(expected.unwrap_or(0));
        let sent =
            self.streams.jetstream.send_publish(self.streams.subject(STORE, key), message).await;
        match sent.map_err(failed)?.await {
            Ok(stored) => Ok(Some(stored.sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    async fn remove(&self, key: &str) -> Result<()> {
        let store = self.streams.handle(self.streams.name(STORE)).await?;
        store.purge().filter(self.streams.subject(STORE, key)).await.map(drop).map_err(failed)
    }

    async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        let store = self.streams.handle(self.streams.name(STORE)).await?;
        let filter = self.streams.subject(STORE, &format!("{prefix}>"));
        let subjects = store.info_with_subjects(filter).await.map_err(failed)?;
        let before_key = self.streams.subject(STORE, "");
        let key = |(subject, _): (String, usize)| subject.replacen(&before_key, "", 1);
        subjects.map_ok(key).try_collect().await.map_err(failed)
    }
}
