//! Reading outside a group: a topic of one partition up to a known end, or single records.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use postroad_core::{Result, SmolStr};
use rdkafka::{
    Message, Offset, consumer::Consumer as _, error::KafkaError, message::BorrowedMessage,
};

use crate::{
    broker::{Broker, offsets_at},
    client::{
        Consumer, PartitionId, Reader, ends_reader, failed_to, partition_list, poll_now,
        unavailable,
    },
    threads::Detached,
};

const FETCH_WAIT: Duration = Duration::from_millis(500);
const PEEK_WAIT: Duration = Duration::from_millis(10);
/// How long a fetch of events may take where nothing would retry it with a longer timeout.
pub(crate) const LONG_FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Its methods block, unless they say otherwise.
pub(crate) struct Scan {
    reader: Detached<Consumer>,
    id: PartitionId,
    position: i64,
    timeout: Duration,
}

impl Scan {
    /// For a topic of small records.
    pub fn new(broker: &Broker, topic: &SmolStr) -> Result<Self> {
        Self::open(broker, topic, broker.reader_settings("scan", FETCH_WAIT))
    }

    /// For a topic of dead letters, which may be large.
    pub fn of_letters(broker: &Broker, topic: &SmolStr) -> Result<Self> {
        let settings = broker.reader_settings("scan", FETCH_WAIT);
        Self::open(broker, topic, Reader { timeout: LONG_FETCH_TIMEOUT, ..settings })
    }

    fn open(broker: &Broker, topic: &SmolStr, settings: Reader<'_>) -> Result<Self> {
        let id = (topic.clone(), 0);
        let position = broker.bounds(std::slice::from_ref(&id))?.first().map_or(0, |log| log.start);
        let reader = broker.reader(settings)?;
        let assigned = reader.assign(&partition_list([(&id, Offset::Offset(position))]));
        assigned.map_err(|why| failed_to(format_args!("read {topic}"), why))?;
        Ok(Self { reader, id, position, timeout: settings.timeout })
    }

    pub fn position(&self) -> i64 {
        self.position
    }

    /// The offset after the topic's last record, as of now.
    pub fn end(&self, broker: &Broker) -> Result<i64> {
        let ends = offsets_at(&broker.lookup(), std::slice::from_ref(&self.id), Offset::End)?;
        let end = ends.first().copied().flatten();
        end.ok_or_else(|| unavailable("find the end of a topic", &self.id.0))
    }

    /// The next record, until one has been read that reaches `end`. Compaction keeps a log's last
    /// record, so there is always one.
    pub fn next_before(&mut self, end: i64) -> Result<Option<BorrowedMessage<'_>>> {
        let what = format_args!("read {}", self.id.0);
        let deadline = Instant::now() + self.timeout + FETCH_WAIT * 2;
        while self.position < end {
            match poll_now(&self.reader).or_else(|| self.reader.poll(FETCH_WAIT)) {
                Some(Ok(message)) => {
                    self.position = message.offset() + 1;
                    return Ok(Some(message));
                }
                Some(Err(error)) if ends_reader(&error) => return Err(failed_to(what, error)),
                _ if Instant::now() > deadline => {
                    return Err(unavailable(what, "Kafka sent nothing"));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Visits the records that the client has already fetched. It does not block.
    pub fn for_each_arrived(&mut self, mut visit: impl FnMut(&BorrowedMessage<'_>)) -> Result<()> {
        while let Some(polled) = poll_now(&self.reader) {
            match polled {
                Ok(record) => {
                    self.position = record.offset() + 1;
                    visit(&record);
                }
                Err(error) if ends_reader(&error) => {
                    return Err(failed_to(format_args!("read {}", self.id.0), error));
                }
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// For some partitions of one topic, what `look` makes of the first record from each offset on.
/// A partition with no such record gives `None`.
pub(crate) fn peek<T>(
    broker: &Broker,
    starts: &[(&PartitionId, i64)],
    look: impl Fn(&BorrowedMessage<'_>) -> T,
) -> Result<Vec<Option<T>>> {
    let Some(((topic, _), _)) = starts.first() else { return Ok(Vec::new()) };
    let what = format_args!("read {topic}");
    let settings = broker.reader_settings("peek", PEEK_WAIT);
    let reader =
        broker.reader(Reader { reports_end: true, timeout: LONG_FETCH_TIMEOUT, ..settings })?;
    let list = partition_list(starts.iter().map(|&(id, offset)| (id, Offset::Offset(offset))));
    reader.assign(&list).map_err(|why| failed_to(what, why))?;

    let deadline = Instant::now() + LONG_FETCH_TIMEOUT;
    let mut found = HashMap::default();
    while found.len() < starts.len() {
        let (partition, seen) = match reader.poll(FETCH_WAIT) {
            Some(Ok(record)) => (record.partition(), Some(look(&record))),
            Some(Err(KafkaError::PartitionEOF(partition))) => (partition, None),
            Some(Err(error)) => return Err(failed_to(what, error)),
            None if Instant::now() > deadline => {
                return Err(unavailable(what, "Kafka sent nothing"));
            }
            None => continue,
        };
        found.entry(partition).or_insert(seen);
        let done = partition_list([(&(topic.clone(), partition), Offset::Invalid)]);
        reader.incremental_unassign(&done).map_err(|why| failed_to(what, why))?;
    }
    Ok(starts.iter().map(|((_, partition), _)| found.remove(partition).flatten()).collect())
}
