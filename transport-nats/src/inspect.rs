//! Counting and removing.

use async_nats::jetstream::{ErrorCode, response::Response, stream::DeleteStatus};
use futures::future::try_join_all;
use postroad_core::{
    Result, async_trait,
    broker::{Address, Broker, Capacity, GroupState, Inspect, Position, Wait},
};
use serde_json::json;

use crate::{broker::NatsBroker, failed, group::Group, streams};

#[async_trait]
impl Inspect for NatsBroker {
    async fn count(&self, address: &Address, after: Position) -> Result<u64> {
        let cursor = self.open_cursor(address, after).await?;
        let deleted =
            self.streams.jetstream.delete_consumer_from_stream(cursor.name, cursor.stream_name);
        // If this fails, the server deletes it a little later.
        let _ = tokio::time::timeout(streams::FIRST_PATIENCE, deleted).await;
        Ok(cursor.num_pending)
    }

    async fn last(&self, address: &Address) -> Result<Position> {
        let streams = &self.streams;
        let latest =
            streams.latest(streams.name_for(address), &streams.subject_of(address)).await?;
        Ok(latest.map_or(0, |message| message.sequence))
    }

    async fn group(&self, address: &Address, group: &str) -> Result<Option<GroupState>> {
        let info = Group::new(&self.streams, address, group).info().await?;
        Ok(info.map(|info| GroupState {
            settled_to: info.ack_floor.stream_sequence,
            in_flight: info.num_ack_pending as u64,
            unread: info.num_pending,
        }))
    }

    async fn trim(&self, address: &Address, up_to: Position) -> Result<()> {
        if self.streams.client.is_server_compatible(2, 10, 0) {
            let stream = self.streams.handle(self.streams.name_for(address)).await?;
            let purge = stream.purge().filter(self.streams.subject_of(address));
            return purge.sequence(up_to.saturating_add(1)).await.map(drop).map_err(failed);
        }
        // On early versions of 2.9, purging one subject makes the consumers of all others skip messages.
        let mut after = 0;
        loop {
            let capacity = Capacity { messages: 512, bytes: 1 << 20 };
            let mut messages = self.read(address, after, capacity, Wait::none()).await?;
            messages.retain(|message| message.position <= up_to);
            let Some(last) = messages.last() else { return Ok(()) };
            after = last.position;
            try_join_all(messages.iter().map(|message| self.delete(address, message.position)))
                .await?;
        }
    }

    async fn delete(&self, address: &Address, position: Position) -> Result<()> {
        let subject = format!("STREAM.MSG.DELETE.{}", self.streams.name_for(address));
        let request = json!({ "seq": position, "no_erase": true });
        match self.streams.jetstream.request(subject, &request).await.map_err(failed)? {
            Response::<DeleteStatus>::Ok(_) => Ok(()),
            Response::Err { error } if is_absent(&error) => Ok(()),
            Response::Err { error } => Err(failed(error)),
        }
    }

    async fn delete_group(&self, address: &Address, group: &str) -> Result<()> {
        Group::new(&self.streams, address, group).delete().await
    }

    async fn delete_namespace(&self) -> Result<()> {
        for stream in streams::ALL {
            self.streams
                .jetstream
                .delete_stream(self.streams.name(stream))
                .await
                .map_err(failed)?;
        }
        Ok(())
    }
}

/// The server has one code for a message that is gone and for a fault of its disk, so the text decides.
fn is_absent(error: &async_nats::jetstream::Error) -> bool {
    let says_so = || {
        ["no message found", "not found", "EOF"].iter().any(|text| error.to_string().contains(text))
    };
    error.error_code() == ErrorCode::SEQUENCE_NOT_FOUND
        || (error.error_code() == ErrorCode::STREAM_MESSAGE_DELETE_FAILED && says_so())
}
