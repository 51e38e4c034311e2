//! What Postroad's own format and a foreign fleet's do differently.
//!
//! The transport chooses one [`Format`] when it starts. No other code knows which one that is.

use std::ops::Range;

use postroad_core::{
    Envelope, MessageId, Result, SmolStr, Subject,
    transport::{DeadLetter, Reply},
};
use rdkafka::message::BorrowedMessage;

use crate::{
    external::Externals,
    names::{Names, Place},
    record::{Content, Incoming, Record, ReplyAddress},
};

/// Which topics and groups there are, how they are read, and how messages become records and back.
pub(crate) trait Format: Send + Sync {
    /// The names of the topics and groups that only Postroad uses.
    fn names(&self) -> &Names;

    fn externals(&self) -> &Externals;

    /// The name of the topic that serves as `place`.
    fn topic(&self, place: &Place) -> SmolStr;

    /// Whether `topic` has a purpose in this format, so that it cannot be an external topic.
    fn owns(&self, topic: &str) -> bool;

    /// Where the events are that a pattern with this first segment can match. A pattern that begins
    /// with `*` has no first segment, and gets `None` if no single topic has all events.
    fn event_place(&self, first_segment: Option<&str>) -> Option<Place>;

    /// Where the dead letters of `service` are written.
    fn dead_letter_place(&self, service: &str) -> Place;

    /// The group in which `service` reads events.
    fn service_group(&self, service: &str) -> String;

    /// The error message for a group whose other members use a protocol that ours cannot join.
    fn explain_group_conflict(&self, group: &str) -> String;

    /// Whether each record of this topic waits until the one before it is settled.
    fn is_serial(&self, place: &Place, partitions: i32) -> bool;

    /// Whether every subject has a topic of calls, which each of its services reads in its own group.
    /// If not, callers find a service's topic in the [directory](crate::directory).
    fn has_topic_per_subject(&self) -> bool;

    /// Whether a new group reads the requests that were sent before its first replica started.
    fn reads_earlier_requests(&self) -> bool;

    /// Which of a reply topic's `count` partitions a caller must read, if it asks for replies on `own`.
    fn reply_partitions(&self, own: i32, count: i32) -> Range<i32>;

    /// Fails if there can be no topic for the calls to `subject`.
    fn check_request_subject(&self, subject: &Subject) -> Result<()>;

    /// The record of an event, and where it goes.
    fn event(&self, event: Envelope) -> Result<(Place, Record)>;

    /// The record of a request. `now` is the broker's time in Unix milliseconds, if it is known.
    fn request(
        &self,
        request: Envelope,
        reply_to: &ReplyAddress,
        now: Option<i64>,
    ) -> Result<Record>;

    /// The record of the reply to the request `id`.
    fn reply(&self, id: &MessageId, reply: Reply) -> Record;

    /// The record of a dead letter. Its event was read at `origin`, which is `topic:partition:offset`.
    fn dead_letter(&self, origin: &str, letter: &DeadLetter) -> Record;

    /// Reads an event or a request. A record that is neither gets a defect.
    fn read(&self, content: &Content, message: &BorrowedMessage<'_>) -> Incoming;

    /// Reads a reply, and the id of its request.
    fn read_reply(&self, message: &BorrowedMessage<'_>) -> Option<(MessageId, Reply)>;

    fn read_dead_letter(&self, message: &BorrowedMessage<'_>) -> DeadLetter;
}
