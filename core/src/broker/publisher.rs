//! Writes to the broker: in order for each address, in batches, and again after a failure.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::{sleep, timeout},
};

use super::{
    Frame, PublishError,
    connection::{Connection, RETRY, no_answer},
    monitor::Monitor,
    trimmer::Trimmer,
};
use crate::{
    Error, ErrorKind, Result,
    cluster::{Address, Destination, Stream},
    transport::Room,
};

/// A batch is full at either of these.
const LARGEST_BATCH: Room = Room { messages: 1024, bytes: 1 << 20 };

/// Idle queues are kept for the next write, until there are this many.
const MOST_IDLE_QUEUES: usize = 4096;

pub(super) struct Publisher {
    connection: Arc<Connection>,
    monitor: Arc<Monitor>,
    trimmer: Arc<Trimmer>,
    queues: Mutex<HashMap<Destination, Queue>>,
}

struct Queue {
    address: Address,
    /// Whether a task is writing the queue out.
    has_writer: bool,
    writes: VecDeque<Write>,
    /// Why the last batch failed, for senders whose time runs out.
    failure: Option<Error>,
}

struct Write {
    frame: Frame,
    /// Closed once the sender has given up.
    sender: oneshot::Sender<Result<()>>,
}

/// The writes of one call to the broker.
#[derive(Default)]
struct Batch {
    frames: Vec<Frame>,
    senders: Vec<oneshot::Sender<Result<()>>>,
    bytes: usize,
}

impl Publisher {
    pub fn new(
        connection: &Arc<Connection>,
        monitor: &Arc<Monitor>,
        trimmer: &Arc<Trimmer>,
    ) -> Self {
        Self {
            connection: Arc::clone(connection),
            monitor: Arc::clone(monitor),
            trimmer: Arc::clone(trimmer),
            queues: Mutex::default(),
        }
    }

    /// Returns once the broker has the frame, or fails after the publish timeout. The frame takes its
    /// place in line when the future is first polled.
    pub async fn publish(self: &Arc<Self>, to: &Destination, frame: Frame) -> Result<()> {
        self.publish_within(self.connection.identity.settings.publish_timeout, to, frame).await
    }

    pub async fn publish_within(
        self: &Arc<Self>,
        limit: Duration,
        to: &Destination,
        frame: Frame,
    ) -> Result<()> {
        let (sender, mut confirmation) = oneshot::channel();
        self.enqueue(to, Write { frame, sender })?;
        // A broker within the process has answered already, and a timer would cost as much as the write.
        match confirmation.try_recv() {
            Ok(outcome) => return outcome,
            Err(TryRecvError::Closed) => return Err(closed()),
            Err(TryRecvError::Empty) => {}
        }
        match timeout(limit, confirmation).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(closed()),
            Err(_) => {
                let failure = self.queues.lock().get(to).and_then(|queue| queue.failure.clone());
                Err(publish_failed(failure.unwrap_or_else(|| no_answer(limit))))
            }
        }
    }

    /// Fails the writes that wait. Call it once the tasks are closed.
    pub fn close(&self) {
        self.queues.lock().clear();
    }

    fn enqueue(self: &Arc<Self>, to: &Destination, write: Write) -> Result<()> {
        let mut queues = self.queues.lock();
        let address = match queues.get_mut(to) {
            Some(queue) => {
                queue.writes.push_back(write);
                if std::mem::replace(&mut queue.has_writer, true) {
                    return Ok(());
                }
                queue.address.clone()
            }
            None if self.connection.tasks.closed().is_cancelled() => return Err(closed()),
            None => {
                if queues.len() >= MOST_IDLE_QUEUES {
                    queues.retain(|_, queue| queue.has_writer);
                }
                let (address, writes) = (to.address(), VecDeque::from([write]));
                let queue =
                    Queue { address: address.clone(), has_writer: true, writes, failure: None };
                queues.insert(to.clone(), queue);
                address
            }
        };
        drop(queues);
        self.connection
            .tasks
            .start_now("a writer", Arc::clone(self).write_queue(to.clone(), address));
        Ok(())
    }

    async fn write_queue(self: Arc<Self>, to: Destination, address: Address) {
        let (mut failures, mut is_first) = (0_u32, true);
        while let Some(mut batch) = self.next_batch(&to) {
            // The first batch is written on its sender's thread, which others must not keep.
            if !std::mem::take(&mut is_first) {
                tokio::task::yield_now().await;
            }
            if batch.frames.is_empty() {
                continue;
            }
            let written = self.write(&to, &address, &batch.frames).await;
            // Failed writes count too, since trimming may be what a full broker needs.
            self.trimmer.note(&to, batch.frames.len(), batch.bytes);
            match written {
                Ok(()) => {
                    failures = 0;
                    batch.answer(Ok(()));
                }
                Err(PublishError::Refused(error)) => {
                    if matches!(to, Destination::Events(Stream { shard: Some(_), .. })) {
                        // Later events of their keys must not pass those that failed.
                        batch.senders.extend(self.take_waiting(&to));
                    }
                    batch.answer(Err(publish_failed(error)));
                }
                // A call must not run twice.
                Err(PublishError::Unconfirmed(error))
                    if matches!(to, Destination::Requests(..)) =>
                {
                    batch.answer(Err(publish_failed(error)));
                }
                Err(PublishError::Unconfirmed(error) | PublishError::NotSent(error)) => {
                    self.put_back(&to, batch, error);
                    failures = failures.saturating_add(1);
                    sleep(RETRY.wait(failures)).await;
                }
            }
        }
    }

    /// Gives `None` if nothing waits, and the next write then starts a new writer.
    fn next_batch(&self, to: &Destination) -> Option<Batch> {
        let mut queues = self.queues.lock();
        let queue = queues.get_mut(to)?;
        if queue.writes.is_empty() {
            queue.writes.shrink_to(LARGEST_BATCH.messages);
            (queue.has_writer, queue.failure) = (false, None);
            return None;
        }
        let broker = self.connection.broker();
        let mut batch = Batch::default();
        while batch.frames.len() < LARGEST_BATCH.messages
            && batch.bytes < LARGEST_BATCH.bytes
            && let Some(Write { frame, sender }) = queue.writes.pop_front()
        {
            if let Err(refusal) = broker.check(&queue.address, &frame) {
                let _ = sender.send(Err(refusal));
            } else if !sender.is_closed() {
                batch.bytes += frame.size();
                batch.frames.push(frame);
                batch.senders.push(sender);
            }
        }
        Some(batch)
    }

    async fn write(
        &self,
        to: &Destination,
        address: &Address,
        frames: &[Frame],
    ) -> Result<(), PublishError> {
        if let Destination::Events(stream) = to {
            self.monitor.register(stream).await.map_err(|error| match error.kind() {
                ErrorKind::TooLarge => PublishError::Refused(error),
                _ => PublishError::NotSent(error),
            })?;
        }
        let (broker, limit) = (self.connection.broker(), self.connection.transfer_limit());
        let written = timeout(limit, broker.publish(address, frames)).await;
        written.unwrap_or_else(|_| Err(no_answer(limit).into()))
    }

    fn take_waiting(&self, to: &Destination) -> Vec<oneshot::Sender<Result<()>>> {
        let mut queues = self.queues.lock();
        let writes = queues.get_mut(to).map(|queue| std::mem::take(&mut queue.writes));
        writes.into_iter().flatten().map(|write| write.sender).collect()
    }

    fn put_back(&self, to: &Destination, batch: Batch, failure: Error) {
        let mut queues = self.queues.lock();
        let Some(queue) = queues.get_mut(to) else { return };
        for (frame, sender) in batch.frames.into_iter().zip(batch.senders).rev() {
            queue.writes.push_front(Write { frame, sender });
        }
        // In a long outage the queue would otherwise grow with the writes of senders that gave up.
        queue.writes.retain(|write| !write.sender.is_closed());
        queue.failure = Some(failure);
    }
}

impl Batch {
    /// All get the same error, which the circuit breaker then counts once.
    fn answer(self, outcome: Result<()>) {
        for sender in self.senders {
            let _ = sender.send(outcome.clone());
        }
    }
}

pub(super) fn publish_failed(cause: Error) -> Error {
    let error = Error::new(ErrorKind::PublishFailed, cause.message());
    if cause.is_confined() { error.with_source(cause).confined() } else { error.with_source(cause) }
}

fn closed() -> Error {
    Error::new(ErrorKind::Shutdown, "the transport is closed")
}
