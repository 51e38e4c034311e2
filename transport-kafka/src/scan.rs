//! Reading a topic of one partition from its start to a known end.

use std::time::{Duration, Instant};

use postroad_core::{Result, SmolStr};
use rdkafka::{Message, Offset, consumer::Consumer as _, message::BorrowedMessage};

use crate::{
    broker::{Broker, offsets_at},
    client::{
        Consumer, LOOKUP_TIMEOUT, PartitionId, ends_reader, partition_list, poll_now, unavailable,
    },
    threads::Detached,
};

const FETCH_WAIT: Duration = Duration::from_millis(500);

/// Its methods block.
pub(crate) struct Scan {
    reader: Detached<Consumer>,
    id: PartitionId,
    position: i64,
}

impl Scan {
    pub fn new(broker: &Broker, topic: &SmolStr) -> Result<Self> {
        let id = (topic.clone(), 0);
        let position = broker.bounds(std::slice::from_ref(&id))?.first().map_or(0, |log| log.start);
        let reader = broker.reader("scan", FETCH_WAIT)?;
        let assigned = reader.assign(&partition_list([(&id, Offset::Offset(position))]));
        assigned.map_err(|why| unavailable(format_args!("read {topic}"), why))?;
        Ok(Self { reader, id, position })
    }

    pub fn position(&self) -> i64 {
        self.position
    }

    /// The offset after the topic's last record, as of now.
    pub fn end(&self, broker: &Broker) -> Result<i64> {
        let ends = offsets_at(&broker.lookup, std::slice::from_ref(&self.id), Offset::End)?;
        let end = ends.first().copied().flatten();
        end.ok_or_else(|| unavailable("find the end of a topic", &self.id.0))
    }

    /// The next record, until one has been read that reaches `end`. Compaction keeps a log's last
    /// record, so there is always one.
    pub fn next_before(&mut self, end: i64) -> Result<Option<BorrowedMessage<'_>>> {
        let failed =
            |why: &dyn std::fmt::Display| unavailable(format_args!("read {}", self.id.0), why);
        let deadline = Instant::now() + LOOKUP_TIMEOUT * 2;
        while self.position < end {
            match poll_now(&self.reader).or_else(|| self.reader.poll(FETCH_WAIT)) {
                Some(Ok(message)) => {
                    self.position = message.offset() + 1;
                    return Ok(Some(message));
                }
                Some(Err(error)) if ends_reader(&error) => return Err(failed(&error)),
                _ if Instant::now() > deadline => return Err(failed(&"Kafka sent nothing")),
                _ => {}
            }
        }
        Ok(None)
    }
}
