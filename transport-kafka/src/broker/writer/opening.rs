//! Opening a topic for writes: finding or creating it, and choosing the size of its batches.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use postroad_core::{Error, ErrorKind, Result};

use super::{
    Broker, overtaken,
    producer::Producer,
    topic::{Destination, Topic},
};
use crate::{broker::RESPONDER_RETURNS, client::unavailable, names::Place};

const RETRY: Duration = Duration::from_millis(50);
const REPORTS_POLL: Duration = Duration::from_millis(5);
/// The batch size for a topic whose limit Kafka does not tell. Java's producers send batches of this size.
const CAUTIOUS_BATCH: usize = 16 << 10;
/// By how much batches shrink when the broker refuses a size that should have fitted.
const SHRINK: usize = 16;

impl Broker {
    /// Finds or creates the topic, and sends its queued records or fails them.
    pub(super) async fn open(self: Arc<Self>, topic: Arc<Topic>) {
        let started = Instant::now();
        loop {
            // A record that the producer still has may come back, and must go before the queued ones.
            while topic.in_producer.load(SeqCst) > 0 && !self.closed.is_cancelled() {
                tokio::time::sleep(REPORTS_POLL).await;
            }
            let found = self.unblock({
                let topic = Arc::clone(&topic);
                move |broker| broker.find_destination(&topic)
            });
            let found = found.await;
            if self.conclude_opening(&topic, found, started) {
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn find_destination(self: &Arc<Self>, topic: &Topic) -> Result<Destination> {
        let producer = self.producer()?;
        let partitions = match producer.partitions(&topic.name)? {
            Some(count) => count,
            None => self.create_for_writing(topic, &producer)?,
        };
        self.await_leaders(&topic.name, partitions);
        if matches!(topic.place, Place::Requests(..)) {
            self.hint_at_topics();
        }
        let batch_size = self.batch_size_for(topic);
        if let Some(size) = batch_size {
            producer.prepare_small_batches(self, size, &topic.name)?;
        }
        Ok(Destination { partitions, generation: producer.generation, batch_size })
    }

    fn create_for_writing(&self, topic: &Topic, producer: &Producer) -> Result<i32> {
        if let Place::ExistingRequests(subject, target) = &topic.place {
            if !self.is_known_to_controller(&topic.name) {
                let who = target.as_deref().unwrap_or("any service");
                let why = format_args!("{subject} is not served by {who}");
                return Err(Error::new(ErrorKind::NotFound, why));
            }
        } else {
            self.ensure(std::slice::from_ref(&topic.place))?;
        }
        producer
            .partitions(&topic.name)?
            .ok_or_else(|| unavailable("find a new topic", &topic.name))
    }

    /// A topic's size limit applies to a whole batch, and librdkafka does not split one that is refused.
    /// The namespace's own topics take the usual size, unless someone has lowered their limit.
    fn batch_size_for(&self, topic: &Topic) -> Option<usize> {
        let state = topic.state.lock();
        let (last, was_refused) = (
            state.last_destination.and_then(|destination| destination.batch_size),
            state.needs_smaller_batches,
        );
        drop(state);
        if !was_refused && !matches!(topic.place, Place::External(_)) {
            return last;
        }
        let usual = self.config.batch_size();
        let mut limit = self.size_limit(&topic.name).unwrap_or(CAUTIOUS_BATCH);
        let last = last.unwrap_or(usual);
        if was_refused && limit >= last {
            limit = last / SHRINK;
        }
        // Each size takes a client, so there are few sizes.
        (limit < usual).then(|| 1 << limit.max(1).ilog2())
    }

    /// Sends or fails the queued records, as `found` allows. Returns whether none is left.
    fn conclude_opening(
        &self,
        topic: &Topic,
        found: Result<Destination>,
        started: Instant,
    ) -> bool {
        let mut state = topic.state.lock();
        state.queued.retain(|(_, write)| write.is_awaited());
        let may_return = state.last_destination.is_some() && started.elapsed() < RESPONDER_RETURNS;
        let refusal = match found {
            Ok(destination) => {
                for write in topic.open(&mut state, destination) {
                    write.end(Err(overtaken(topic)));
                }
                self.send_queued(topic, &mut state);
                None
            }
            Err(error) => match error.kind() {
                ErrorKind::Unavailable => None,
                ErrorKind::NotFound if may_return => None,
                ErrorKind::NotFound | ErrorKind::Shutdown => Some(error),
                _ => {
                    let refusal = Error::new(ErrorKind::PublishFailed, error.message());
                    Some(refusal.with_source(error).confined())
                }
            },
        };
        if let Some(refusal) = refusal {
            state.queued.drain(..).for_each(|(_, write)| write.end(Err(refusal.clone())));
            // Otherwise every misspelt subject would keep an entry for ever.
            self.writer.topics.write().remove(&topic.place);
        }
        state.is_opening = !state.queued.is_empty();
        !state.is_opening
    }
}
