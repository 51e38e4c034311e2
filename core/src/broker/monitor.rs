//! Keeps in touch with the broker by reading its directory. That finds new streams, a connection
//! that has failed, and a loss of data.

use std::{sync::Arc, time::Duration};

use smol_str::{SmolStr, format_smolstr};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};

use super::connection::Connection;
use crate::{
    Counter, Result,
    cluster::{Directory, Document, Store, Stream},
};

const RECOVERY_TIME: Duration = Duration::from_secs(2);

pub(super) struct Monitor {
    connection: Arc<Connection>,
    /// Locked while it is read or written, so that an older value never replaces a newer.
    stored: Mutex<Document<Directory>>,
    latest: watch::Sender<Arc<Directory>>,
    latency: parking_lot::Mutex<Option<Duration>>,
    lost_data_at: parking_lot::Mutex<Option<Instant>>,
}

impl Monitor {
    pub async fn start(connection: &Arc<Connection>) -> Result<Arc<Self>> {
        let monitor = Arc::new(Self {
            connection: Arc::clone(connection),
            stored: Mutex::new(Document::new(Directory::KEY.into())),
            latest: watch::Sender::default(),
            latency: parking_lot::Mutex::default(),
            lost_data_at: parking_lot::Mutex::default(),
        });
        monitor.refresh().await?;
        connection.tasks.spawn("the broker's monitor", Arc::clone(&monitor).run());
        Ok(monitor)
    }

    /// The directory as it was last read.
    pub fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.latest.borrow())
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Directory>> {
        self.latest.subscribe()
    }

    /// The latest round trip to the broker.
    pub fn latency(&self) -> Option<Duration> {
        *self.latency.lock()
    }

    /// Returns once the broker has lost the data of `epoch`.
    pub async fn data_lost(&self, epoch: &str) {
        // This cannot fail, since `self` has the sender.
        let _ = self.watch().wait_for(|directory| directory.epoch != epoch).await;
    }

    /// Whether the broker lost its data so lately that other replicas may not have restored their records.
    pub fn is_recovering(&self) -> bool {
        self.lost_data_at.lock().is_some_and(|at| at.elapsed() < RECOVERY_TIME)
    }

    /// Reads the directory now.
    pub async fn refresh(&self) -> Result<Arc<Directory>> {
        self.update(|_| Ok(())).await
    }

    /// Makes sure that readers can find `stream`.
    pub async fn register(&self, stream: &Stream) -> Result<()> {
        if !self.directory().contains(stream) {
            self.update(|directory| directory.add(stream)).await?;
        }
        Ok(())
    }

    /// Reads the directory and applies `change` to it. One that is missing is made.
    pub async fn update(
        &self,
        change: impl Fn(&mut Directory) -> Result<()>,
    ) -> Result<Arc<Directory>> {
        let mut stored = self.stored.lock().await;
        let (store, known) = (&*self.connection, self.directory());
        let asked = Instant::now();
        stored.refresh(store).await?;
        *self.latency.lock() = Some(asked.elapsed());
        let restore_and_change = |directory: &mut Directory| {
            if directory.epoch.is_empty() {
                directory.epoch = new_epoch();
            }
            if directory.epoch != known.epoch {
                directory.restore(&known);
            }
            change(directory)
        };
        stored.update(store, restore_and_change).await?;
        if !known.epoch.is_empty() && stored.value().epoch != known.epoch {
            *self.lost_data_at.lock() = Some(Instant::now());
            self.report_loss("all that it held in the namespace");
        }
        if *stored.value() != *known {
            self.latest.send_replace(Arc::new(stored.value().clone()));
        }
        Ok(self.directory())
    }

    pub fn report_loss(&self, what: &str) {
        tracing::error!("the broker has lost {what}");
        self.connection.identity.counters.add(Counter::DataLosses, 1);
    }

    async fn run(self: Arc<Self>) {
        let connection = &self.connection;
        let mut vital = connection.vitals.register(format!("the {} connection", connection.name()));
        loop {
            let seen = self.stored.lock().await.version();
            connection.changed(Directory::KEY, seen).await;
            let mut answer = self.refresh().await;
            while let Err(error) = answer {
                *self.latency.lock() = None;
                sleep(vital.down(error.message())).await;
                answer = match connection.reconnect().await {
                    Ok(()) => self.refresh().await,
                    Err(error) => Err(error),
                };
            }
            vital.up();
        }
    }
}

fn new_epoch() -> SmolStr {
    format_smolstr!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1)
}
