//! Writing and reading messages.

use std::{collections::HashMap, time::Duration};

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, Info, pull};
use parking_lot::Mutex;
use postroad_core::{
    Bytes, Error, ErrorKind, Result, async_trait,
    broker::{
        Address, AddressKind, Broker, Capacity, Frame, History, Position, PublishError, Stored,
        SubscribeOptions, Subscription, Wait,
    },
};
use tokio::time::Instant;

use crate::{
    failed,
    group::Group,
    publish::publish,
    pull::pull,
    streams::{STORE, Streams, until_answered},
};

/// Enough for Postroad's own headers, and again for those that a dead letter adds.
pub(crate) const ROOM_FOR_HEADERS: usize = 16 << 10;
/// JetStream refuses more.
const MOST_HEADER_BYTES: usize = 65_535;
/// The server deletes a cursor's consumer after this long without a pull.
const CURSOR_LIFE: Duration = Duration::from_secs(30);

pub(crate) struct NatsBroker {
    pub streams: Streams,
    history: History,
    /// Cursors that are not in use, by where each stands. Most reads go on where the last one ended.
    cursors: Mutex<HashMap<(Address, Position), Cursor>>,
}

/// A consumer that needs no acknowledgements, and that the server deletes by itself.
struct Cursor {
    consumer: String,
    deliveries: u64,
    used_at: Instant,
}

impl NatsBroker {
    pub fn new(streams: Streams, history: History) -> Self {
        Self { streams, history, cursors: Mutex::default() }
    }

    /// Creates the consumer of a cursor that stands after this position.
    pub async fn open_cursor(&self, address: &Address, after: Position) -> Result<Info> {
        let config = pull::Config {
            filter_subject: self.streams.subject_of(address),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: after + 1 },
            ack_policy: AckPolicy::None,
            inactive_threshold: CURSOR_LIFE,
            num_replicas: 1,
            ..Default::default()
        };
        let stream = self.streams.name_for(address);
        let create = || self.streams.jetstream.create_consumer_on_stream(config.clone(), &stream);
        Ok(until_answered(create).await.map_err(failed)?.cached_info().clone())
    }

    fn take_cursor(&self, address: &Address, after: Position) -> Option<Cursor> {
        let mut cursors = self.cursors.lock();
        cursors.retain(|_, cursor| cursor.used_at.elapsed() < CURSOR_LIFE / 2);
        cursors.remove(&(address.clone(), after))
    }
}

#[async_trait]
impl Broker for NatsBroker {
    async fn publish(&self, to: &Address, frames: &[Frame]) -> Result<(), PublishError> {
        publish(&self.streams, to, frames).await
    }

    fn check(&self, to: &Address, frame: &Frame) -> Result<()> {
        // Escaping makes a byte three at most, so a small frame always fits.
        if frame.size() < ROOM_FOR_HEADERS / 2 {
            return Ok(());
        }
        let mut headers = if to.kind() == AddressKind::DeadLetters { 0 } else { ROOM_FOR_HEADERS };
        let body = frame.encode(|name, value| headers += name.len() + value.len() + 4);
        let (size, limit) = if headers > MOST_HEADER_BYTES {
            (headers, MOST_HEADER_BYTES)
        } else {
            (headers + body.len(), self.streams.client.max_payload())
        };
        if size <= limit {
            return Ok(());
        }
        let why = format_args!(
            "with its headers escaped, the message is {} bytes too large for NATS",
            size - limit
        );
        Err(Error::new(ErrorKind::TooLarge, why))
    }

    async fn read(
        &self,
        from: &Address,
        after: Position,
        capacity: Capacity,
        wait: Wait,
    ) -> Result<Vec<Stored>> {
        let (consumer, mut deliveries) = match self.take_cursor(from, after) {
            Some(cursor) => (cursor.consumer, cursor.deliveries),
            None => (self.open_cursor(from, after).await?.name, 0),
        };
        let (stream, wait) = (self.streams.name_for(from), wait.time_left().min(CURSOR_LIFE / 2));
        let mut messages = Vec::new();
        for pulled in pull(&self.streams, &stream, &consumer, capacity, wait).await? {
            deliveries += 1;
            // A message was lost on the way. The next read begins before it, with a new cursor.
            if pulled.number != deliveries {
                return Ok(messages);
            }
            messages.push(pulled.received.message);
        }
        let end = messages.last().map_or(after, |message| message.position);
        let cursor = Cursor { consumer, deliveries, used_at: Instant::now() };
        self.cursors.lock().insert((from.clone(), end), cursor);
        Ok(messages)
    }

    async fn subscribe(
        &self,
        to: &Address,
        how: &SubscribeOptions,
    ) -> Result<Box<dyn Subscription>> {
        let group = Group::new(&self.streams, to, &how.group);
        group.join(to, how).await?;
        Ok(Box::new(group))
    }

    /// NATS 2.9 tells the time only as that of a stored message.
    async fn now(&self) -> Result<u64> {
        let subject = self.streams.subject(STORE, "clock");
        let written = self.streams.jetstream.publish(subject.clone(), Bytes::new()).await;
        written.map_err(failed)?.await.map_err(failed)?;
        let latest = self.streams.latest(self.streams.name(STORE), &subject).await?;
        let time = latest.ok_or_else(|| failed("the server has lost a write"))?.time;
        Ok((time.unix_timestamp_nanos() / 1_000_000) as u64)
    }

    fn history(&self) -> History {
        self.history
    }
}
