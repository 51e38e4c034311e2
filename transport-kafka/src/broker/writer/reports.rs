//! What a producer reports of each record: it is stored, has failed, or is to be sent again.

use std::sync::{
    Arc, Weak,
    atomic::Ordering::{Relaxed, SeqCst},
};

use postroad_core::transport::Supervisor;
use rdkafka::{
    ClientContext, Message, Timestamp,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
    producer::{DeliveryResult, ProducerContext},
};

use super::{Broker, is_topic_unknown, overtaken, topic::Write};
use crate::{
    names::Place,
    record::{Record, headers},
};

/// The least that a batch takes beside the keys, values and headers of its records.
const BATCH_FRAMING: usize = 68;

pub(super) struct Reports {
    pub broker: Weak<Broker>,
    pub supervisor: Supervisor,
    /// The size up to which this client fills a batch.
    pub batch_size: usize,
}

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", "{facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", "{error}: {reason}");
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Box<Write>;

    fn delivery(&self, result: &DeliveryResult<'_>, write: Box<Write>) {
        self.supervisor.watch_blocking("the Kafka producer", || match result {
            Ok(message) => self.stored(message, *write),
            Err((error, message)) => self.failed(error, message, write),
        });
    }
}

impl Reports {
    fn stored(&self, message: &BorrowedMessage<'_>, write: Write) {
        let topic = &write.topic;
        topic.note_stored(message.key(), write.number);
        topic.in_producer.fetch_sub(1, SeqCst);
        // librdkafka takes a later batch's success as proof of this one's. But a partition that has
        // yet to hear from a producer accepts any batch, even if it refused the one before.
        if message.offset() < 0 {
            let failure = overtaken(topic);
            return write.end(Err(failure));
        }
        topic.has_confirmed.store(true, Relaxed);
        if (topic.is_for_requests() || matches!(topic.place, Place::Routes(_)))
            && let Timestamp::LogAppendTime(millis) = message.timestamp()
            && let Some(broker) = self.broker.upgrade()
        {
            broker.clock.observe(millis, write.began.elapsed());
        }
        write.end(Ok(message.offset()));
    }

    fn failed(&self, error: &KafkaError, message: &BorrowedMessage<'_>, write: Box<Write>) {
        let Some(broker) = self.broker.upgrade() else { return };
        let (topic, code) = (Arc::clone(&write.topic), error.rdkafka_error_code());
        // A purged record may have been stored, and a request is never sent twice.
        let was_purged = matches!(code, Some(Code::PurgeQueue | Code::PurgeInflight));
        // A record that fills a batch had no other in it, so that one is too large by itself.
        let was_batch_too_large =
            matches!(code, Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge))
                && size_alone(message) < self.batch_size;
        let may_repeat = is_topic_unknown(error)
            || was_batch_too_large
            || was_purged && !topic.is_for_requests();

        let mut state = topic.state.lock();
        state.needs_smaller_batches |= was_batch_too_large;
        if may_repeat && write.is_awaited() && !broker.closed.is_cancelled() {
            topic.take_back(&mut state, Record::copy_of(message), write);
        } else {
            broker.fail(&mut state, *write, error);
        }
        topic.in_producer.fetch_sub(1, SeqCst);
        broker.open_if_queued(&topic, state);
    }
}

/// About how large a batch of only this record is.
fn size_alone(message: &BorrowedMessage<'_>) -> usize {
    let headers = headers(message).map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len));
    BATCH_FRAMING + message.key_len() + message.payload_len() + headers.sum::<usize>()
}
