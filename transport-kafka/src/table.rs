//! A topic of small records with one partition, which a process follows into its memory.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use postroad_core::Result;
use rdkafka::message::BorrowedMessage;

use crate::{broker::Broker, client::unavailable, names::Place, record::Record, scan::Scan};

/// What a topic's records add up to.
pub(crate) trait View: Default + Send + 'static {
    /// Takes in the next record. `reader` is the id of the replica that reads it.
    fn apply(&mut self, record: &BorrowedMessage<'_>, reader: &str);
}

pub(crate) struct Table<V> {
    broker: Arc<Broker>,
    place: Place,
    /// The reader of the topic, and [`Broker::losses`] when it was made. It stays locked while the
    /// broker is asked.
    scan: Mutex<Option<(Scan, u64)>>,
    view: Mutex<V>,
}

impl<V: View> Table<V> {
    /// Nothing is created or read until the first [`catch_up`](Self::catch_up).
    pub fn new(broker: &Arc<Broker>, place: Place) -> Arc<Self> {
        let (scan, view) = (Mutex::default(), Mutex::default());
        Arc::new(Self { broker: Arc::clone(broker), place, scan, view })
    }

    /// The topic as it was last read.
    pub fn view(&self) -> MutexGuard<'_, V> {
        self.view.lock()
    }

    /// Queues `records` now, in order. The view shows them after the next read.
    pub fn write(&self, records: Vec<Record>) -> impl Future<Output = Result<()>> + use<V> {
        let write = |record| self.broker.write(self.place.clone(), record);
        let writes = futures::future::try_join_all(records.into_iter().map(write));
        async { writes.await.map(drop) }
    }

    /// Reads all that was written before this call. With nothing new, that is one small request.
    pub async fn catch_up(self: &Arc<Self>) -> Result<()> {
        let table = Arc::clone(self);
        self.broker.unblock(move |_| table.catch_up_blocking()).await
    }

    pub fn catch_up_blocking(&self) -> Result<()> {
        let (broker, mut kept) = (&self.broker, self.scan.lock());
        let (topic, losses) = (broker.format.topic(&self.place), broker.losses());
        // A scan that fails is not put back, and the next one reads the topic from its start.
        let (mut scan, mut new_view) = match kept.take().filter(|(_, then)| *then == losses) {
            Some((scan, _)) => (scan, None),
            None => {
                broker.ensure(std::slice::from_ref(&self.place))?;
                (Scan::new(broker, &topic)?, Some(V::default()))
            }
        };
        let end = scan.end(broker)?;
        if end < scan.position() {
            broker.report_loss(&format!("the topic {topic} has started again"));
            return Err(unavailable(format_args!("read {topic}"), "it was made anew"));
        }
        while let Some(record) = scan.next_before(end)? {
            match &mut new_view {
                Some(view) => view.apply(&record, &broker.identity.replica),
                None => self.view().apply(&record, &broker.identity.replica),
            }
        }
        if let Some(view) = new_view {
            *self.view() = view;
        }
        *kept = Some((scan, losses));
        Ok(())
    }

    /// Reads the records that the client has fetched by itself, which it does as soon as they are
    /// written. It does not block.
    pub fn read_arrived(&self) {
        let Some(mut kept) = self.scan.try_lock() else { return };
        let Some((scan, _)) = &mut *kept else { return };
        let apply = |record: &BorrowedMessage<'_>| {
            self.view().apply(record, &self.broker.identity.replica);
        };
        if scan.for_each_arrived(apply).is_err() {
            *kept = None;
        }
    }
}
