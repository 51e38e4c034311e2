//! The part of the operations that depends on the [format](crate::format).

use std::sync::Arc;

use async_trait::async_trait;
use postroad_core::{Envelope, Result, SmolStr, transport::ServiceStatus};
use rdkafka::message::BorrowedMessage;

use crate::{
    broker::{Broker, Listing},
    record::Record,
};

/// Methods that take the broker and are not `async` block.
#[async_trait]
pub(crate) trait FormatOperations: Send + Sync {
    /// Adds to `statuses` what the services' topics of routes do not tell. With `only`, the status of
    /// that service alone is wanted.
    fn complete_status(
        &self,
        broker: &Broker,
        only: Option<&str>,
        topics: &Listing,
        statuses: &mut Vec<ServiceStatus>,
    ) -> Result<()>;

    /// Whether senders have made an inbox for a service that has never listened.
    fn is_unknown_target(&self, broker: &Broker, service: &SmolStr) -> Result<bool>;

    /// The offsets of the service's dead letters that have not been deleted, in order.
    fn live_letters(&self, broker: &Broker, service: &str) -> Result<Vec<i64>>;

    /// The text by which a dead letter is later deleted.
    fn letter_position(&self, letter: &BorrowedMessage<'_>) -> String;

    /// The record that deletes a dead letter, when it is written to the service's topic of dead letters.
    fn letter_removal(&self, position: &str) -> Record;

    /// Sends a dead letter's event to its service again. Returns false if an ordinary emit does that.
    async fn replay(&self, broker: &Arc<Broker>, event: &Envelope) -> Result<bool>;
}
